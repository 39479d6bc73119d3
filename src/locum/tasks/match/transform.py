"""The map from a moving photograph to a fixed one. Points are rows of x and y, with 0 at the first pixel's centre."""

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
NEWTON_STEPS, CONVERGED, MAX_INVERSE_ERROR = 8, 1e-5, 0.01
UNIT_STEPS = np.eye(2)[:, None]  # One pixel in x, and one in y.
WARP_KNOTS = 64  # A warp is computed at this many points along a side, and is linear between them.
FAR_OUTSIDE = 1e6

PointMap = Callable[[np.ndarray], np.ndarray]


def translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def rotation(degrees: float, scale: float) -> np.ndarray:
    return np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, scale), (0, 0, 1)])


def apply_affine(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return points @ affine[:2, :2].T + affine[:2, 2]


def monomials(points: np.ndarray) -> np.ndarray:
    x, y = points.T
    return np.stack([x, y, np.ones_like(x), x * x, x * y, y * y], axis=-1)


def gaussian_weights(points: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """Weight a grid's rows (points × rows) and columns (points × columns) by their distance from points on it."""
    return [np.exp(-0.5 * (points[:, 1 - axis, None] - np.arange(shape[axis])) ** 2) for axis in (0, 1)]


@dataclass(frozen=True, eq=False)
class Transform:
    """A ratio of quadratics, which can hold a homography or a quadratic, plus smooth local shifts."""

    matrix: np.ndarray  # 3 × 6.
    centre: np.ndarray  # The moving image's. Of a quadratic's two inverses, the one on this side is meant.
    to_grid: np.ndarray = field(default_factory=lambda: np.eye(3))
    shifts: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 2)))  # Grid rows × grid columns × (x, y).

    @classmethod
    def projective(cls, homography: np.ndarray, centre: np.ndarray) -> "Transform":
        return cls(np.hstack([homography, np.zeros((3, 3))]), centre)

    def to_fixed(self, points: ArrayLike) -> np.ndarray:
        """Map N × 2 `points` (x, y) of the moving photograph to N × 2 points of the fixed one, all in pixels.

        (x, y) goes to (u/w, v/w) + Σ shifts[i][j] exp(−((a − j)² + (b − i)²) / 2), where
        (u, v, w) = matrix · (x, y, 1, x², xy, y²) and (a, b, 1) = to_grid · (x, y, 1).
        """
        given = np.asarray(points, float).reshape(-1, 2)
        mapped = monomials(given) @ self.matrix.T
        down, across = gaussian_weights(apply_affine(given, self.to_grid), self.shifts.shape)
        local = np.einsum("pj,pjc->pc", across, np.tensordot(down, self.shifts, 1))
        with np.errstate(all="ignore"):
            return mapped[:, :2] / mapped[:, 2:] + local

    def to_moving(self, points: ArrayLike) -> np.ndarray:
        """Map N × 2 `points` (x, y) of the fixed photograph to N × 2 points of the moving one, all in pixels.

        This solves to_fixed(result) = points by Newton's method. A point that has no inverse gives NaN.
        """
        targets = np.asarray(points, float).reshape(-1, 2)
        found = np.tile(self.centre, (len(targets), 1))
        with np.errstate(all="ignore"):
            for _ in range(NEWTON_STEPS):
                if not (np.abs(residuals := targets - self.to_fixed(found)) > CONVERGED).any():
                    break
                ((a, c), (b, d)), (x, y) = self.jacobian(found).T, residuals.T
                found = found + np.stack([d * x - b * y, a * y - c * x], axis=1) / (a * d - b * c)[:, None]
            errors = np.abs(self.to_fixed(found) - targets).max(axis=1, keepdims=True)
            return np.where(errors < MAX_INVERSE_ERROR, found, np.nan)

    def jacobian(self, points: np.ndarray) -> np.ndarray:
        """Give the Jacobian at each point (points × 2 × 2), by forward differences of one pixel."""
        here = self.to_fixed(points)
        return np.stack([self.to_fixed(each) - here for each in points + UNIT_STEPS], axis=2)

    def compose(self, before: np.ndarray, after: np.ndarray) -> "Transform":
        """Chain the 3 × 3 affine `before`, this transform, and `after`. With no shifts, `after` may be a homography."""

        def product(u: np.ndarray, v: np.ndarray) -> list[float]:
            terms = np.outer(u, v)
            both = terms + terms.T
            return [both[0, 2], both[1, 2], terms[2, 2], terms[0, 0], both[0, 1], terms[1, 1]]

        x, y, one = before
        lifted = np.array([product(*pair) for pair in ((x, one), (y, one), (one, one), (x, x), (x, y), (y, y))])
        centre = apply_affine(self.centre, np.linalg.inv(before))
        return Transform(after @ self.matrix @ lifted, centre, self.to_grid @ before, self.shifts @ after[:2, :2].T)

    def save(self, path: Path) -> None:
        content = {name: values.tolist() for name, values in vars(self).items()}
        write_json(path, {"format": FORMAT, "formula": FORMULA} | content)


def load_transform(path: str | PathLike[str]) -> Transform:
    """Read a transform, whose `to_fixed` and `to_moving` map N × 2 points (x, y) between the two photographs.

    Args:
        path: A JSON file from the column `transform` of the predictions.csv that `register` or `predict` wrote.
    """
    hint = "Name a file from the column 'transform' of predictions.csv."
    content = read_versioned(Path(path), FORMAT, hint)
    try:
        transform = Transform(*(np.array(content[each.name], float) for each in fields(Transform)))
        transform.to_fixed(transform.centre)  # This fails if the shapes do not fit.
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a transform. {hint}") from error
    return transform


def warp(pixels: np.ndarray, source_of: PointMap, shape: Sequence[int], order: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Resample a picture to `shape`, taking each pixel from the point that `source_of` maps it to. Outside is black."""
    step = math.ceil(max(shape[:2]) / WARP_KNOTS)
    ys, xs = ((np.arange(-1, side // step + 2) + 0.5) * step - 0.5 for side in shape[:2])
    knots = np.stack(np.meshgrid(xs, ys), axis=-1)
    sources = np.nan_to_num(source_of(knots.reshape(-1, 2)), nan=-FAR_OUTSIDE).clip(-FAR_OUTSIDE, FAR_OUTSIDE)
    dense = cv2.resize(sources.reshape(knots.shape).astype(np.float32), None, fx=step, fy=step)
    return cv2.remap(pixels, dense[step:, step:][: shape[0], : shape[1]], None, order)
