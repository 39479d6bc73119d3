"""Two photographs with control points, as a table's row names them."""

from dataclasses import dataclass

import numpy as np

from locum.cohort.table import Row, parse_number
from locum.errors import InputError, error_location
from locum.images.scan import Scan
from locum.tasks.match.points import read_points
from locum.tasks.match.preparation import read_photographs

PHOTOGRAPHS = ("fixed", "moving")
POINTS = "points"


@dataclass(frozen=True, eq=False)
class Pair:
    scans: dict[str, Scan]  # The fixed and the moving.
    fixed_points: np.ndarray
    moving_points: np.ndarray
    scale: float  # What an error in the fixed photograph's pixels is multiplied by.


def read_pair(row: Row, points: str = POINTS) -> Pair:
    scans = read_photographs(row, PHOTOGRAPHS)
    with error_location(row.place(points)):
        fixed, moving = (read_points(row.path(points), f"{name}_", scans[name].shape[1:]) for name in PHOTOGRAPHS)
        if not len(fixed):
            raise InputError(f"{row.path(points)} holds no point. Add some, or empty this cell.")
    with error_location(row.place("scale")):
        if (scale := parse_number(row["scale"] or "1")) <= 0:
            raise InputError("errors are multiplied by it, so it must be above 0.")
    return Pair(scans, fixed, moving, scale)
