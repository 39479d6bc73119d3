"""A photograph's retina, cropped and scaled to the working size, with its vessels brought out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy import ndimage

from locum.cohort.scans import read_scans
from locum.cohort.table import Row
from locum.errors import InputError
from locum.images.scan import Scan
from locum.tasks.match.description import Enhancement
from locum.tasks.match.transform import PointMap, moved, warp

LEAST_SIDE, LONGEST_SIDE = 64, 32_000  # OpenCV warps nothing larger.
OUTLINE_SIDE = 384
SURROUND_TOLERANCE = 0.15  # Of the retina's usual difference from the surround.
RIM = 5  # Working pixels that are given up at the field's edge.
BACKGROUND, NEIGHBOURHOOD = 31, 97  # The widths over which light, and contrast, are made even.
CLAHE_CLIP, CLAHE_TILES, GAMMA = 2.0, (8, 8), 1.2


def read_photographs(row: Row, columns: Sequence[str]) -> dict[str, Scan]:
    scans = read_scans(row, columns)
    for column, scan in scans.items():
        if scan.kind != "photograph":
            raise InputError(f"{row.place(column)}: this is a {scan.kind}. Give one photograph of a retina.")
        if min(scan.shape[1:]) < LEAST_SIDE or max(scan.shape) > LONGEST_SIDE:
            raise InputError(
                f"{row.place(column)}: it is {scan.shape[2]} × {scan.shape[1]} pixels. Give a photograph whose sides"
                f" are from {LEAST_SIDE} to {LONGEST_SIDE:,}."
            )
    return scans


def resized(pixels: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """The picture, and the affine map to it."""
    before = np.array(pixels.shape[1::-1])
    after = np.maximum(np.rint(before * factor), 1).astype(int)
    x, y = after / before
    small = cv2.resize(pixels, after.tolist(), interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)
    return small, np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def outline(pixels: np.ndarray) -> np.ndarray:
    """The corners of the camera's field of view: the convex hull of what differs from the picture's corners."""
    step = max(1, max(pixels.shape[:2]) // OUTLINE_SIDE)
    small = np.atleast_3d(cv2.medianBlur(pixels[step // 2 :: step, step // 2 :: step].astype(np.float32), 3))
    surround = np.median(small[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0)
    difference = np.maximum.reduce([np.abs(small[..., each] - shade) for each, shade in enumerate(surround)])
    differs = difference > SURROUND_TOLERANCE * np.percentile(difference, 90)
    solid = cv2.morphologyEx(differs.astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    contours = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    hull = max((cv2.convexHull(each) for each in contours), key=cv2.contourArea, default=None)
    if hull is None or difference[~filled(hull[:, 0], solid.shape)].sum() > difference.sum() / 4:  # No plain surround.
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (np.array(pixels.shape[1::-1]) - 1)
    return hull[:, 0] * step + step // 2


def filled(corners: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return cv2.fillConvexPoly(np.zeros(shape[:2], np.uint8), np.rint(corners).astype(np.int32), 1).astype(bool)


@dataclass(frozen=True, eq=False)
class Retina:
    """Two are equal if their pixels are, so that a photograph in several pairs is searched for keypoints once."""

    green: np.ndarray
    field: np.ndarray  # Where there is retina.
    affine: np.ndarray  # From the photograph's pixels to these.

    @classmethod
    def of(cls, pixels: np.ndarray, side: int) -> "Retina":
        """Scaled so that the field of view is `side` wide, whatever the photograph's size and border."""
        corners = outline(pixels)
        (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0) + 1
        box = pixels[top:bottom, left:right]
        green, scaling = resized((box[..., 1] if box.ndim == 3 else box).astype(np.float32), side / max(box.shape[:2]))
        affine = scaling @ shift(-left, -top)
        field = ndimage.minimum_filter(filled(moved(corners, affine), green.shape), 2 * RIM + 1, mode="constant")
        return cls(green - min(green.min(), 0), field, affine)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Retina) and np.array_equal(self.green, other.green)

    def __hash__(self) -> int:
        return hash(self.green[::16, ::16].tobytes())

    @property
    def centre(self) -> np.ndarray:
        return (np.array(self.green.shape[::-1]) - 1) / 2

    def warped(self, source_of: PointMap, shape: Sequence[int]) -> "Retina":
        """Its `affine` no longer leads from the photograph."""
        field = warp(self.field.view(np.uint8), source_of, shape, cv2.INTER_NEAREST).astype(bool)
        return Retina(warp(self.green, source_of, shape), field, np.eye(3))

    def enhanced(self, enhancement: Enhancement) -> np.ndarray:
        """What a network sees: about 0 ± 1, and 0 outside the field."""
        if enhancement == "flattened":
            return self.flattened
        return (self.equalised.astype(np.float32) - 128) / 48 * self.field

    @cached_property
    def flattened(self) -> np.ndarray:
        """Each pixel's departure from its background, in units of the departures around it."""
        field = self.field.astype(np.float32)

        def local_mean(values: np.ndarray, width: int) -> np.ndarray:
            total, weight = (cv2.blur(cv2.blur(each, (width,) * 2), (width,) * 2) for each in (values * field, field))
            return total / (weight + 1e-3)

        green = self.green / max(float(cv2.mean(self.green, self.field.view(np.uint8))[0]), 1e-12)
        background = local_mean(green, BACKGROUND)
        departure = field * (cv2.GaussianBlur(green, (0, 0), 0.6) - background) / (background + 0.2)
        size = np.abs(departure)
        spread = local_mean(size, NEIGHBOURHOOD) + 0.5 * float(size.sum() / (field.sum() + 1)) + 1e-6
        return (departure / spread).clip(-5, 5)

    @cached_property
    def equalised(self) -> np.ndarray:
        """The paper's, in 8 bits: stretched to the full range, which subsumes its z-score, then CLAHE and a gamma."""
        stretched = np.rint(255 * (self.green - self.green.min()) / max(np.ptp(self.green), 1e-12)).astype(np.uint8)
        curve = (255 * np.linspace(0, 1, 256) ** (1 / GAMMA)).astype(np.uint8)
        return curve[cv2.createCLAHE(CLAHE_CLIP, CLAHE_TILES).apply(stretched)]
