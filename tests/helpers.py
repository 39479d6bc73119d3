import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from locum.cohort.table import Row
from locum.images.writing import write_volume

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


def cli(*arguments, cwd=None, **environment):
    command = [sys.executable, "-m", "locum", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
