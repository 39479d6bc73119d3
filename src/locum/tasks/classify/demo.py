"""Synthetic hearts for the demo: MRI-like volumes of some patients, and echo-like clips of others."""

from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

from locum.cohort.output import write_csv
from locum.images.writing import write_volume
from locum.tasks.contract import Json

SIDE = 32
SLICES = 6
FRAMES = 4
VOXEL_MM = (4.0, 4.0, 10.0)


def heart_volume(weak: bool, random: np.random.Generator) -> np.ndarray:
    """Make a volume. A weak heart has a wider cavity and a thinner wall, though the two kinds overlap."""
    cavity = random.normal(7.0 if weak else 5.2, 0.8)
    wall = random.normal(2.3 if weak else 2.8, 0.4)
    distance = _distance(random)
    taper = np.linspace(1, 0.55, SLICES)
    heart = np.stack([_ring(distance, cavity * scale, wall, inside=1.0, on=0.15) for scale in taper], axis=-1)
    tissue = ndimage.gaussian_filter(random.normal(0, 0.9, heart.shape), (2, 2, 1))
    return (400 * (heart + tissue + random.normal(0, 0.06, heart.shape)).clip(0)).astype(np.int16)


def heart_clip(weak: bool, random: np.random.Generator) -> np.ndarray:
    """Make a clip, in which a weak heart hardly contracts."""
    cavity, contraction = random.normal(9, 0.8), random.normal(0.15 if weak else 0.4, 0.07)
    distance = _distance(random)
    radii = cavity * (1 - contraction * np.linspace(0, 1, FRAMES))
    frames = np.stack([_ring(distance, radius, 3, inside=0.05, on=0.8) for radius in radii])
    return (255 * (frames * random.gamma(12, 1 / 12, frames.shape)).clip(0, 1)).astype(np.uint8)


def write_mri_cases(table: Path, count: int, random: np.random.Generator, prefix: str = "mri") -> None:
    (table.parent / "volumes").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        name, weak = f"{prefix}{number:03}", number % 5 < 2
        path = f"volumes/{name}.nii.gz"
        write_volume(table.parent / path, heart_volume(weak, random), np.diag([*VOXEL_MM, 1]))
        site = "north" if random.random() < 0.5 else "south"
        rows.append({"case": name, "patient": name, "mri": path, "label": _label(weak), "site": site})
    write_csv(table, rows, list(rows[0]))


def write_echo_cases(table: Path, count: int, random: np.random.Generator) -> None:
    (table.parent / "clips").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        name, weak = f"echo{number:03}", number % 2 == 0
        path = f"clips/{name}.avi"
        video = cv2.VideoWriter(str(table.parent / path), cv2.VideoWriter.fourcc(*"FFV1"), 10, (SIDE, SIDE), False)
        for frame in heart_clip(weak, random):
            video.write(frame)
        video.release()
        rows.append({"case": name, "patient": name, "ultrasound": path, "label": _label(weak)})
    write_csv(table, rows, list(rows[0]))


def write_demo(folder: Path) -> tuple[Json, Path]:
    random = np.random.default_rng(0)
    write_mri_cases(folder / "cases.csv", 80, random)
    write_echo_cases(folder / "teacher-cases.csv", 120, random)
    write_mri_cases(folder / "new-cases.csv", 20, random, prefix="new")
    settings = {
        "table": folder / "cases.csv",
        "inputs": "mri",
        "label": "label",
        "positive": "reduced",
        "teacher_cases": folder / "teacher-cases.csv",
        "teacher_inputs": "ultrasound",
        "teacher_positive": "reduced",
        "subgroups": "site",
        # Narrow networks from random weights are quick, and need no download.
        "weights": "none",
        "width": 8,
        "teacher_weights": "none",
        "teacher_width": 8,
        "steps": 80,
    }
    return settings, folder / "new-cases.csv"


def _label(weak: bool) -> str:
    return "reduced" if weak else "preserved"


def _distance(random: np.random.Generator) -> np.ndarray:
    rows, columns = np.indices((SIDE, SIDE)) - random.normal(SIDE / 2, 1.5, (2, 1, 1))
    return np.hypot(rows * random.uniform(0.9, 1.1), columns)


def _ring(distance: np.ndarray, radius: float, wall: float, inside: float, on: float) -> np.ndarray:
    return np.interp(distance, np.array([-0.5, 0.5, wall, wall + 1]) + radius, [inside, on, on, 0.4])
