"""Reads point files, and finds the junctions of a vessel mask."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from locum.cohort.table import parse_number, read_sheet
from locum.errors import InputError, error_location

SPUR = 4  # A twig of the skeleton that is no longer than this is a bump on a vessel.
RING = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


def read_points(path: Path, prefix: str, within: Sequence[int] | None = None) -> np.ndarray:
    """The columns x and y, after their `prefix`. They must lie `within` a picture of so many rows and columns."""
    columns = [f"{prefix}x", f"{prefix}y"]
    names, body = read_sheet(path, columns[0], f"Name the columns {' and '.join(columns)} in its first row.")
    if columns[1] not in names:
        raise InputError(f"{path} has a column '{columns[0]}' but no '{columns[1]}'. Add it.")
    points = np.empty((len(body), 2))
    for point, (number, cells) in zip(points, body, strict=True):
        if any(cells[len(names) :]):
            raise InputError(f"{path}, row {number} has more cells than the header. Write decimals with a point.")
        named = dict(zip(names, cells, strict=False))
        with error_location(f"{path}, row {number}"):
            point[:] = [parse_number(named.get(column, "")) for column in columns]
        if within and ((point < -1) | (point > within[1::-1])).any():
            raise InputError(
                f"{path}, row {number}: ({point[0]:g}, {point[1]:g}) is outside the photograph, which is {within[1]} ×"
                f" {within[0]}. Give x from the left and y from the top, in that photograph's pixels."
            )
    return points


def junctions(vessels: np.ndarray) -> np.ndarray:
    """Where the skeleton forks or crosses. A crossing often thins to two forks, so near ones count as one."""
    from skimage.morphology import skeletonize

    skeleton = np.pad(skeletonize(vessels), 1)
    for _ in range(SPUR):
        skeleton &= _branches(skeleton) > 1
    forks = skeleton & (_branches(skeleton) > 2)
    groups, count = ndimage.label(ndimage.binary_dilation(forks, iterations=2))
    return np.reshape(ndimage.center_of_mass(forks, groups, range(1, count + 1)), (-1, 2))[:, ::-1] - 1


def _branches(skeleton: np.ndarray) -> np.ndarray:
    around = np.array([np.roll(skeleton, step, (0, 1)) for step in RING])
    return (around & ~np.roll(around, 1, axis=0)).sum(axis=0)
