"""The map from a moving photograph to a fixed one. Points are rows of x and y, with 0 at a pixel's centre."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from locum.cohort.output import read_versioned, write_json
from locum.errors import InputError

FORMAT = 1
FORMULA = (
    "The moving image's pixel (x, y) goes to the fixed's (u/w, v/w) + Σ shifts[i][j] exp(−((a − j)² + (b − i)²) / 2),"
    " where (u, v, w) = matrix · (x, y, 1, x², xy, y²) and (a, b, 1) = to_grid · (x, y, 1)."
)
NEWTON_STEPS, CONVERGED = 8, 1e-5
STEPS = np.eye(2)[:, None]  # Of a pixel across, and down.
KNOTS = 64  # To a side. A warp is linear between them.
NOWHERE = -1e6

PointMap = Callable[[np.ndarray], np.ndarray]


def monomials(points: np.ndarray) -> np.ndarray:
    x, y = points.T
    return np.stack([x, y, np.ones_like(x), x * x, x * y, y * y], axis=-1)


def moved(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:2, :2].T + affine[:2, 2]


def bells(places: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """How much each row, and each column, of a grid counts at these places on it."""
    return [np.exp(-0.5 * (places[:, 1 - axis, None] - np.arange(shape[axis])) ** 2) for axis in (0, 1)]


@dataclass(frozen=True, eq=False)
class Transform:
    """A ratio of quadratics, which holds a homography and a quadratic alike, plus smooth local shifts: `FORMULA`."""

    matrix: np.ndarray  # 3 × 6.
    centre: np.ndarray  # Of the moving image. Of a quadratic's two inverses, the one on this side is meant.
    to_grid: np.ndarray = field(default_factory=lambda: np.eye(3))
    shifts: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 2)))

    @classmethod
    def projective(cls, homography: np.ndarray, centre: np.ndarray) -> "Transform":
        return cls(np.hstack([homography, np.zeros((3, 3))]), centre)

    def to_fixed(self, points: ArrayLike) -> np.ndarray:
        """Where the moving photograph's points, as rows of x and y, lie in the fixed one."""
        given = np.asarray(points, float).reshape(-1, 2)
        mapped = monomials(given) @ self.matrix.T
        down, across = bells(moved(given, self.to_grid), self.shifts.shape)
        local = np.einsum("pj,pjc->pc", across, np.tensordot(down, self.shifts, 1))
        with np.errstate(all="ignore"):
            return mapped[:, :2] / mapped[:, 2:] + local

    def to_moving(self, points: ArrayLike) -> np.ndarray:
        """The inverse, by Newton's method. It is NaN where there is none."""
        targets = np.asarray(points, float).reshape(-1, 2)
        found = np.tile(self.centre, (len(targets), 1))
        with np.errstate(all="ignore"):
            for _ in range(NEWTON_STEPS):
                here = self.to_fixed(found)
                if not (np.abs(targets - here) > CONVERGED).any():
                    break
                (a, c), (b, d), (x, y) = ((each - here).T for each in (*map(self.to_fixed, found + STEPS), targets))
                found = found + np.stack([d * x - b * y, a * y - c * x], axis=1) / (a * d - b * c)[:, None]
            return np.where(np.abs(self.to_fixed(found) - targets).max(axis=1, keepdims=True) < 0.01, found, np.nan)

    def slopes(self, points: np.ndarray) -> np.ndarray:
        """The Jacobian at each point."""
        return np.stack([self.to_fixed(each) - self.to_fixed(points) for each in points + STEPS], axis=2)

    def between(self, before: np.ndarray, after: np.ndarray) -> "Transform":
        """The affine map `before`, then this, then `after`. With no shifts, that may be a homography."""

        def product(u: np.ndarray, v: np.ndarray) -> list[float]:
            terms = np.outer(u, v)
            both = terms + terms.T
            return [both[0, 2], both[1, 2], terms[2, 2], terms[0, 0], both[0, 1], terms[1, 1]]

        x, y, one = before
        lifted = np.array([product(*pair) for pair in ((x, one), (y, one), (one, one), (x, x), (x, y), (y, y))])
        centre = moved(self.centre, np.linalg.inv(before))
        return Transform(after @ self.matrix @ lifted, centre, self.to_grid @ before, self.shifts @ after[:2, :2].T)

    def save(self, path: Path) -> None:
        content = {name: values.tolist() for name, values in vars(self).items()}
        write_json(path, {"format": FORMAT, "formula": FORMULA} | content)


def load_transform(path: str | PathLike[str]) -> Transform:
    """Opens a transform that `register` or `predict` wrote. It has `to_fixed(points)` and `to_moving(points)`."""
    hint = "Name a file from the column 'transform' of predictions.csv."
    content = read_versioned(Path(path), FORMAT, hint)
    try:
        transform = Transform(*(np.array(content[each.name], float) for each in fields(Transform)))
        transform.to_fixed(transform.centre)  # Fails if the shapes do not fit.
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a transform. {hint}") from error
    return transform


def warp(pixels: np.ndarray, source_of: PointMap, shape: Sequence[int], order: int = cv2.INTER_LINEAR) -> np.ndarray:
    """A picture of `shape`, each of whose pixels is taken from `source_of` it. Outside is black."""
    step = math.ceil(max(shape[:2]) / KNOTS)
    ys, xs = ((np.arange(-1, side // step + 2) + 0.5) * step - 0.5 for side in shape[:2])
    knots = np.stack(np.meshgrid(xs, ys), axis=-1)
    sources = np.nan_to_num(source_of(knots.reshape(-1, 2)), nan=NOWHERE).clip(NOWHERE, -NOWHERE)
    dense = cv2.resize(sources.reshape(knots.shape).astype(np.float32), None, fx=step, fy=step)
    dense = dense[step:, step:][: shape[0], : shape[1]]
    return cv2.remap(pixels, dense, None, order)
