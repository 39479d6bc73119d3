"""Synthetic heads for the demo, with a lesion that is faint in one sequence and bright in another."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
from scipy import ndimage

from locum.cohort.output import write_csv
from locum.images.writing import write_volume
from locum.tasks.contract import Json
from locum.tasks.segment.data import kept_patients

SHAPE = (48, 48, 8)
VOXEL_MM = (4.0, 4.0, 8.0)
CASES, KEPT_MASKS = 50, 0.08


def head(random: np.random.Generator, *, dark: bool = False) -> dict[str, np.ndarray]:
    """Make one head's T1, FLAIR and mask. In T1 the lesion is dark or bright."""

    def texture(grain: float) -> np.ndarray:
        field = ndimage.gaussian_filter(random.normal(size=SHAPE), (grain, grain, 0.8))
        return field / field.std()

    def distance(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        return np.linalg.norm((np.indices(SHAPE).T - centre) / radii, axis=-1).T

    outline = distance((23.5, 23.5, 3.5), (random.uniform(18, 20), random.uniform(20, 22), 11)) + 0.02 * texture(4)
    brain, scalp = outline < 0.88, (outline > 0.93) & (outline < 1.03)
    fluid = sum(distance((23.5 + side, 24, 3.5), (1.8, random.uniform(5, 8), 2.2)) < 1 for side in (-3, 3)) > 0
    radius = random.uniform(4, 7)
    centre = (23.5 + random.choice([-1, 1]) * random.uniform(7, 11), random.uniform(15, 33), random.uniform(2, 5))
    mask = brain & ~fluid & (distance(centre, (radius, radius, radius / 2.4)) + 0.15 * texture(2.5) < 1)
    lesion = ndimage.gaussian_filter(mask.astype(float), (0.6, 0.6, 0))
    is_bright = random.random() < 0.55 and not dark
    shade = (1 if is_bright else -1) * random.uniform(0.22, 0.4)
    tissue = 1 + 0.06 * texture(random.uniform(0.7, 2))
    sequences = {
        "t1": np.where(fluid, 0.3, tissue + shade * lesion) * brain + 1.3 * scalp,
        "flair": np.where(fluid, 0.15, tissue + 0.9 * lesion) * brain + 0.9 * scalp,
    }
    noisy = {name: 400 * np.abs(each + random.normal(0, 0.04, SHAPE)) for name, each in sequences.items()}
    return {name: each.astype(np.int16) for name, each in noisy.items()} | {"mask": mask.astype(np.uint8)}


def write_cases(
    table: Path, count: int, random: np.random.Generator, prefix: str = "head", dark: Collection[int] = ()
) -> None:
    rows = []
    for number in range(count):
        name = f"{prefix}{number:03}"
        (table.parent / name).mkdir(parents=True, exist_ok=True)
        row = {"case": name, "patient": name}
        for column, array in head(random, dark=number in dark).items():
            row[column] = f"{name}/{column}.nii.gz"
            write_volume(table.parent / row[column], array, np.diag([*VOXEL_MM, 1]))
        rows.append(row | {"site": "north" if random.random() < 0.5 else "south"})
    write_csv(table, rows, list(rows[0]))


def write_demo(folder: Path) -> tuple[Json, Path]:
    """Write a study in which the teacher can help: the few masks that are kept show only dark lesions."""
    random = np.random.default_rng(0)
    write_cases(folder / "cases.csv", CASES, random, dark=kept_patients(CASES, KEPT_MASKS, seed=0))
    write_cases(folder / "new-cases.csv", 10, random, prefix="new")
    settings = {
        "table": folder / "cases.csv",
        "inputs": "t1",
        "teacher_inputs": "flair",
        "keep_masks": KEPT_MASKS,
        "subgroups": "site",
        # Narrow networks from random weights are quick, and need no download.
        "weights": "none",
        "width": 16,
        "learning_rate": 0.02,
        "steps": 180,
    }
    return settings, folder / "new-cases.csv"
