"""Synthetic knees for the demo. Oedema shows in one sequence, and is no brighter there than healthy joint fluid."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from locum.cohort.output import write_csv
from locum.images.writing import write_volume
from locum.tasks.contract import Json

SHAPE = (8, 64, 64)  # Sagittal slices.
VOXEL_MM = (6.0, 2.2, 2.2)
MOVEMENT_MM = 2.0  # Between the two sequences.
TISSUES = {  # The signal of muscle, marrow, cartilage and fluid, and what oedema adds.
    "dess": (1.0, 0.55, 1.7, 2.2, 0.05),
    "tse": (1.0, 0.7, 1.5, 2.1, 0.9),
}


def knee(random: np.random.Generator, lesions: int) -> dict[str, np.ndarray]:
    """Make one knee's two sequences, the mask of its bones, and the mask of so many lesions."""

    def texture(grain: float) -> np.ndarray:
        field = ndimage.gaussian_filter(random.normal(size=SHAPE), (1, grain, grain))
        return field / field.std()

    def distance(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        return np.linalg.norm((np.indices(SHAPE).T - centre) / radii, axis=-1).T

    middle, joint = random.uniform(29, 34, 2)
    leg = distance((3.5, 31.5, 31.5), (12, random.uniform(26, 29), 90)) + 0.02 * texture(5) < 1
    femur = distance((3.5, middle, joint + 22), (9, random.uniform(14, 17), 20)) + 0.03 * texture(4)
    tibia = distance((3.5, middle, joint - 26), (9, random.uniform(15, 18), 24)) + 0.03 * texture(4)
    bone = np.minimum(femur, tibia) < 1
    cartilage = (np.minimum(femur, tibia) < 1.12) & (np.abs(np.arange(64) - joint) < 8)
    fluid = np.zeros(SHAPE, bool)
    for side in random.choice([-1, 1], 6):
        centre = (random.uniform(0, 7), middle + side * random.uniform(15, 19), joint + random.uniform(-22, 22))
        fluid |= distance(centre, (1.3, 4.5, 5)) < 1
    mask = np.zeros(SHAPE, bool)
    for side in random.permutation([-1, 1])[:lesions]:
        centre = (random.uniform(2, 5), middle + random.uniform(-5, 5), joint + side * random.uniform(10, 16))
        radius = random.uniform(4.5, 7)
        mask |= bone & (distance(centre, (radius / 2.7, radius, radius)) + 0.1 * texture(2) < 1)

    scans = {}
    for name, (*shades, oedema) in TISSUES.items():
        tissue = np.select([bone, fluid, cartilage], [shades[1], shades[3], shades[2]], shades[0]) + oedema * mask
        blurred = ndimage.gaussian_filter(leg * tissue * (1 + 0.04 * texture(2)), (0, 0.6, 0.6))
        scans[name] = (random.uniform(200, 400) * np.abs(blurred + random.normal(0, 0.05, SHAPE))).astype(np.int16)
    return scans | {"bones": bone.astype(np.uint8), "mask": mask.astype(np.uint8)}


def write_cases(table: Path, healthy: int, injured: int, random: np.random.Generator, prefix: str = "knee") -> None:
    """Write a table of knees. As in a real cohort, the healthy ones are marked and have no mask."""
    rows = []
    for number in range(healthy + injured):
        name, is_healthy = f"{prefix}{number:03}", number < healthy
        (table.parent / name).mkdir(parents=True, exist_ok=True)
        row = {"case": name, "patient": name, "healthy": "yes" if is_healthy else "no"}
        for column, array in knee(random, 0 if is_healthy else int(random.integers(1, 3))).items():
            if column != "mask" or not is_healthy:
                row[column] = f"{name}/{column}.nii.gz"
                shift = random.uniform(-MOVEMENT_MM, MOVEMENT_MM, 3) * (0, 1, 1) * (column == "dess")
                write_volume(table.parent / row[column], array, from_matvec(np.diag(VOXEL_MM), shift))
        rows.append(row)
    write_csv(table, rows, ["case", "patient", "healthy", *TISSUES, "bones", "mask"])


def write_demo(folder: Path) -> tuple[Json, Path]:
    random = np.random.default_rng(0)
    write_cases(folder / "cases.csv", 20, 20, random)
    write_cases(folder / "new-cases.csv", 2, 8, random, prefix="new")
    settings = {
        "table": folder / "cases.csv",
        "inputs": "dess",
        "target": "tse",
        "healthy": "healthy",
        "mask": "mask",
        # A narrow network from random weights is quick, and needs no download.
        "weights": "none",
        "width": 16,
        "learning_rate": 0.01,
        "steps": 300,
    }
    return settings, folder / "new-cases.csv"
