import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from locum.cohort.table import Row
from locum.images.writing import write_volume
from locum.preprocessing.loading import LoadedCase
from locum.preprocessing.plan import FixedShape, Input, Preprocessing, Registration, Sector
from locum.progress import Progress
from locum.study.run import open_study
from locum.tasks import find_task

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not in ../shared/data")
QUICK = {"inputs": "mri", "positive": "reduced", "weights": "none", "width": 4, "steps": 2, "folds": 2}
PATH_COLUMNS = ("mri", "ultrasound")


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def movable_rows(table):
    """A phantom table's rows, with absolute paths."""
    return [
        row | {column: str(table.parent / row[column]) for column in PATH_COLUMNS if column in row}
        for row in read_rows(table)
    ]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def row_of(**cells):
    return Row(Path(), 2, {"case": "one"} | {name: str(value) for name, value in cells.items()})


def saved(path, array, affine=None):
    write_volume(path, array, np.diag([4.0, 4, 10, 1]) if affine is None else affine)
    return path


def opened(task, config=None, **settings):
    """A study with its plan and folds, before anything is trained."""
    return open_study(task, find_task(task).settings.gather(settings, config), Progress())


def input_plan(normalisation="zscore", **changes):
    return Input(**{"kind": "volume", "modality": "mr", "channels": 1, "normalisation": normalisation} | changes)


def fixed_shape(columns=("mri",), shape=(8, 32, 32), box=None, **changes):
    inputs, grid = dict.fromkeys(columns, input_plan(**changes)), FixedShape(shape=shape, box=box)
    return Preprocessing(inputs=inputs, grid=grid, sector=Sector(), registration=Registration())


def in_memory(scan):
    return LoadedCase(row_of(), {"mri": scan}, "mri")


def blob(radius):
    """Made from a formula and kept here, so that the stored answers do not depend on the demo's phantoms."""
    x, y, z = np.indices((48, 48, 8))
    lesion = np.sqrt((x - 15) ** 2 + (y - 25) ** 2 + (2 * z - 7) ** 2) < radius
    return ((np.hypot(x - 24, y - 24) < 19) * (400 + 350 * lesion) + 15 + 15 * np.sin(x * y + z)).astype("f4")


def cli(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "locum", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
