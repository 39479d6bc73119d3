"""Converts between closed contours and pixels. A pixel belongs to a contour if its centre lies inside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

NESTED = 0.9  # The share of a contour that must lie within larger ones for it to be a hole.


@dataclass(frozen=True, eq=False)
class Contours:
    """One structure's contours on one plane, each as points × 3 in RAS mm, the largest first."""

    loops: Sequence[np.ndarray]
    is_xor: bool  # Whether every overlap is a hole. Otherwise contours that merely cross are united.

    @property
    def bounds(self) -> np.ndarray:
        return np.concatenate(self.loops)

    def draw(self, to_pixel: np.ndarray, size: Sequence[int]) -> np.ndarray:
        picture, covered = np.zeros(size, bool, order="F"), np.zeros(size, bool, order="F")
        for loop in self.loops:
            box, inside = fill(loop @ to_pixel[:, :3].T + to_pixel[:, 3], size)
            if self.is_xor or np.count_nonzero(covered[box] & inside) >= NESTED * np.count_nonzero(inside):
                picture[box] ^= inside
            else:
                picture[box] |= inside
            covered[box] |= inside
        return picture


def fill(points: np.ndarray, size: Sequence[int]) -> tuple[tuple[slice, ...], np.ndarray]:
    """Fill a polygon (points × 2, in indices) by the even-odd rule, and give a box of the picture with its pixels.

    OpenCV also fills every pixel that the outline touches, which swells a small lesion by a tenth or more, and
    scikit-image tests each pixel against each edge, which takes minutes for a body.
    """
    points = points.round(3)  # A vertex on a pixel's centre must not fall to either side by chance.
    low, high = (np.ceil(each).clip(0, size).astype(int) for each in (points.min(axis=0), points.max(axis=0)))
    (x, y), (next_x, next_y) = points.T, np.roll(points, -1, axis=0).T
    first, last = (np.ceil(each(y, next_y)).clip(low[1], high[1]).astype(int) for each in (np.minimum, np.maximum))
    edge = np.repeat(np.arange(len(points)), counts := last - first)
    line = np.arange(len(edge)) - (np.cumsum(counts) - counts - first)[edge]
    crossing = x[edge] + (line - y[edge]) * (next_x - x)[edge] / (next_y - y)[edge]
    flips = np.zeros((high[1] - low[1], high[0] - low[0] + 1), bool)
    place = np.ceil(crossing.round(6)).clip(low[0], high[0]).astype(int)
    np.logical_xor.at(flips, (line - low[1], place - low[0]), True)
    return tuple(map(slice, low, high)), np.logical_xor.accumulate(flips, axis=1)[:, :-1].T


def trace(picture: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a polygon (points × 2, in indices) around each component, halfway between its pixels and the others.

    Holes are joined to the outline by keyholes, which give the same pixels whether a reader unites contours or not.
    """
    from skimage.measure import find_contours

    components, _ = ndimage.label(picture)
    for number, box in enumerate(ndimage.find_objects(components), 1):
        loops = [_corners(loop[:-1]) for loop in find_contours(np.pad(components[box] == number, 1), 0.5)]
        outline, *holes = sorted(loops, key=lambda loop: loop[:, 0].min())
        for hole in holes:
            hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
            nearest = np.square(outline - hole[0]).sum(axis=1).argmin()
            outline = np.concatenate([outline[: nearest + 1], hole, hole[:1], outline[nearest:]])
        yield outline + [side.start - 1 for side in box]


def _corners(loop: np.ndarray) -> np.ndarray:
    """Drop the points that lie on a straight line between their neighbours."""
    before, after = loop - np.roll(loop, 1, axis=0), np.roll(loop, -1, axis=0) - loop
    return loop[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]
