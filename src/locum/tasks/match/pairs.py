"""Pairs of photographs with control points: read from a table's row, or synthesised by a known warp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from locum.cohort.patients import Case, Stratum
from locum.cohort.scans import read_scans
from locum.cohort.table import Row, normalised_value, parse_number, read_sheet
from locum.errors import InputError, error_location
from locum.images.scan import Scan
from locum.tasks.match.config import Preprocessing
from locum.tasks.match.retina import field_of_view, polygon_mask, resize
from locum.tasks.match.transform import Transform, rotation, translation, warp

PHOTOGRAPHS, POINTS = ("fixed", "moving"), "points"  # The columns of a table of pairs.
MIN_SIDE, MAX_SIDE = 64, 32_000  # OpenCV warps nothing larger.
MAX_CATEGORIES = 12
# Each category of synthetic pair has a range of shifts, in radii of the field of view, and a grade of disease.
SYNTHETIC = {"similar": ((0, 0.2), 0), "shifted": ((0.5, 0.9), 0), "changed": ((0, 0.2), 1)}
SYNTHETIC_SIDE, SYNTHETIC_POINTS = 1024, 10
FIRE_WIDTH = 2750  # The width of FIRE's field of view. Synthetic errors are scaled to it, so that FIRE's limits apply.


@dataclass(frozen=True, eq=False)
class Pair:
    scans: Mapping[str, Scan]  # The fixed and the moving photograph.
    moving_points: np.ndarray | None = None
    fixed_points: np.ndarray | None = None  # Where the moving points truly lie. Only a pair that is scored has them.
    scale: float = 1  # Errors in the fixed photograph's pixels are multiplied by this.


def require_photographs(row: Row, scans: Mapping[str, Scan]) -> None:
    for column, scan in scans.items():
        if scan.kind != "photograph":
            raise InputError(f"{row.place(column)}: this is a {scan.kind}. Give one photograph of a retina.")
        if min(scan.shape[1:]) < MIN_SIDE or max(scan.shape) > MAX_SIDE:
            raise InputError(
                f"{row.place(column)}: it is {scan.shape[2]} × {scan.shape[1]} pixels. Give a photograph whose sides"
                f" are from {MIN_SIDE} to {MAX_SIDE:,}."
            )


def read_points(path: Path, prefix: str, shape: Sequence[int]) -> np.ndarray:
    """Read the columns `prefix`x and `prefix`y as count × 2. The points must lie in a picture of this shape."""
    columns = [f"{prefix}x", f"{prefix}y"]
    names, body = read_sheet(path, columns[0], f"Name the columns {' and '.join(columns)} in its first row.")
    if columns[1] not in names:
        raise InputError(f"{path} has a column '{columns[0]}' but no '{columns[1]}'. Add it.")
    points = np.empty((len(body), 2))
    for point, (number, cells) in zip(points, body, strict=True):
        if any(cells[len(names) :]):
            raise InputError(f"{path}, row {number} has more cells than the header. Write decimals with a point.")
        with error_location(f"{path}, row {number}"):
            point[:] = [parse_number(dict(zip(names, cells, strict=False)).get(column, "")) for column in columns]
        if ((point < -1) | (point > shape[1::-1])).any():
            raise InputError(
                f"{path}, row {number}: ({point[0]:g}, {point[1]:g}) is outside the photograph, which is {shape[1]} ×"
                f" {shape[0]}. Give x from the left and y from the top, in that photograph's pixels."
            )
    return points


def read_pair(row: Row, reference_column: str | None = POINTS) -> Pair:
    """Read two photographs with the control points of `reference_column` or, without it, any moving points to map."""
    require_photographs(row, scans := read_scans(row, PHOTOGRAPHS))
    column = reference_column or POINTS

    def points(name: str) -> np.ndarray:
        return read_points(row.path(column), f"{name}_", scans[name].shape[1:])

    with error_location(row.place(column)):
        if not reference_column:
            return Pair(scans, points("moving") if row[column] else None)
        fixed, moving = map(points, PHOTOGRAPHS)
        if not len(fixed):
            raise InputError(f"{row.path(column)} holds no point. Add some, or empty this cell.")
    with error_location(row.place("scale")):
        if (scale := parse_number(row["scale"] or "1")) <= 0:
            raise InputError("errors are multiplied by it, so it must be above 0.")
    return Pair(scans, moving, fixed, scale)


def category_of(row: Row) -> Stratum:
    return Stratum(0, row["category"] or "pairs")


def categories(cases: Sequence[Case]) -> dict[str, str]:
    """Map each category's normalised name to its first spelling among the cases, and refuse too many."""
    spellings: dict[str, str] = {}
    for case in cases:
        spellings.setdefault(normalised_value(case.stratum.name), case.stratum.name)
    if len(spellings) > MAX_CATEGORIES:
        raise InputError(f"{cases[0].row.table} has over {MAX_CATEGORIES} values in column 'category'. Merge some.")
    return spellings


def synthetic_pair(pixels: np.ndarray, category: str, random: np.random.Generator) -> Pair:
    """Pair a photograph with a copy under a known warp, which has other light and perhaps disease."""
    fixed = resize(pixels.astype(np.float32), min(1, SYNTHETIC_SIDE / max(pixels.shape)))[0]
    vertices, shape, (shifts, grade) = field_of_view(fixed, Preprocessing()), fixed.shape[:2], SYNTHETIC[category]
    mask, width = polygon_mask(vertices, shape).astype(np.float32), float(np.ptp(vertices, axis=0).max())
    transform = _random_warp(vertices, shifts, random)

    # What the fixed photograph does not show is filled in from a flipped copy.
    seen = (2 * cv2.GaussianBlur(warp(mask, transform.to_fixed, shape), (0, 0), 0.01 * width) - 1).clip(0)
    warped, flipped = np.atleast_3d(warp(fixed, transform.to_fixed, shape)), np.atleast_3d(fixed[::-1])
    moving = (flipped + seen[..., None] * (warped - flipped)) * mask[..., None]
    scans = {"fixed": Scan("photograph", fixed)}
    scans["moving"] = Scan("photograph", degrade(moving.reshape(fixed.shape), grade, random))
    overlap = np.argwhere(seen * mask > 0.5)
    points = random.choice(overlap if len(overlap) else np.argwhere(mask), SYNTHETIC_POINTS)[:, ::-1].astype(float)
    return Pair(scans, points, transform.to_fixed(points), FIRE_WIDTH / width)


def degrade(pixels: np.ndarray, grade: int, random: np.random.Generator) -> np.ndarray:
    """Change the light. Each `grade` above 0 adds blur, noise, exudates and bleeds, none made as in training."""
    shape = pixels.shape[:2]

    def noise(knots: int) -> np.ndarray:
        return cv2.resize(random.standard_normal((knots, knots), np.float32), shape[::-1], None, 0, 0, cv2.INTER_CUBIC)

    light = np.exp(0.15 * noise(4)) + 0.01 * max(grade, 1) * noise(min(shape))
    if grade:
        exudates = (noise(150) + noise(8) - 3 + 0.4 * grade).clip(0, 1)
        light *= 1 + 0.5 * exudates - 0.4 * (2 * noise(30) - 4 + 0.4 * grade).clip(0, 1)
    blurred = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), max(shape) * max(0.0015 * grade, 0.0007))
    return (np.atleast_3d(blurred) * light[..., None]).reshape(pixels.shape)


def _random_warp(vertices: np.ndarray, shifts: Sequence[float], random: np.random.Generator) -> Transform:
    centre, radii = (vertices.min(axis=0) + vertices.max(axis=0)) / 2, np.ptp(vertices, axis=0) / 2
    angle, distance, matrix = random.uniform(0, 2 * np.pi), random.uniform(shifts[0], shifts[1]), np.eye(3, 6)
    matrix[:, :3] = rotation(random.uniform(-10, 10), random.uniform(0.95, 1.05))
    matrix[:2, 2] = distance * np.array([np.cos(angle), np.sin(angle)]) * radii / radii.max()
    matrix[:2, 3:] = random.normal(0, 0.005 + 0.02 * distance, (2, 3))  # A retina's curve shows as the gaze moves.
    to_pixels = translation(*centre) @ np.diag([radii.max(), radii.max(), 1])
    return Transform(matrix, np.zeros(2)).compose(np.linalg.inv(to_pixels), to_pixels)
