"""Crops a photograph to its retina, scales it to the working size, and enhances its vessels."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage

from locum.tasks.match.config import Preprocessing
from locum.tasks.match.transform import PointMap, apply_affine, translation, warp


def resize(pixels: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Scale a picture, and give it with the 3 × 3 affine from its old pixels to its new ones."""
    before = np.array(pixels.shape[1::-1])
    after = np.maximum(np.rint(before * factor), 1).astype(int)
    x, y = after / before
    scaled = cv2.resize(pixels, after.tolist(), interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)
    return scaled, np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def field_of_view(pixels: np.ndarray, plan: Preprocessing) -> np.ndarray:
    """Give the vertices (x, y) of the convex hull of what differs from the corners, or else those of the picture."""
    step = max(1, max(pixels.shape[:2]) // plan.outline_side)
    small = np.atleast_3d(cv2.medianBlur(pixels[step // 2 :: step, step // 2 :: step].astype(np.float32), 3))
    surround = np.median(small[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0)
    contrast = np.maximum.reduce([np.abs(small[..., each] - shade) for each, shade in enumerate(surround)])
    differs = contrast > plan.outline_threshold * np.percentile(contrast, plan.outline_percentile)
    solid = cv2.morphologyEx(differs.astype(np.uint8), cv2.MORPH_OPEN, np.ones((plan.outline_opening,) * 2, np.uint8))
    contours = cv2.findContours(solid, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    hull = max((cv2.convexHull(each) for each in contours), key=cv2.contourArea, default=None)
    if hull is None or contrast[~polygon_mask(hull[:, 0], solid.shape)].sum() > plan.max_outside * contrast.sum():
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (np.array(pixels.shape[1::-1]) - 1)
    return hull[:, 0] * step + step // 2


def polygon_mask(vertices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return cv2.fillConvexPoly(np.zeros(shape[:2], np.uint8), np.rint(vertices).astype(np.int32), 1).astype(bool)


class Retina:
    """A green channel at the working size, the `mask` of its field of view, and the `affine` from its source."""

    def __init__(self, green: np.ndarray, mask: np.ndarray, affine: np.ndarray, plan: Preprocessing) -> None:
        self.green, self.mask, self.affine, self._plan = green, mask, affine, plan
        self.centre = (np.array(green.shape[::-1]) - 1) / 2
        self.normalised = _normalise_contrast(green, mask, plan)

    @classmethod
    def of(cls, pixels: np.ndarray, plan: Preprocessing) -> "Retina":
        """Scale a photograph so that its field of view is `plan.side` wide, whatever its size and border."""
        vertices = field_of_view(pixels, plan)
        (left, top), (right, bottom) = vertices.min(axis=0), vertices.max(axis=0) + 1
        box = (pixels[..., 1] if pixels.ndim == 3 else pixels)[top:bottom, left:right]
        green, scaling = resize(box.astype(np.float32), plan.side / max(box.shape))
        affine = scaling @ translation(-left, -top)
        mask = polygon_mask(apply_affine(vertices, affine), green.shape)
        mask = ndimage.minimum_filter(mask, 2 * plan.rim + 1, mode="constant")
        return cls(green - min(green.min(), 0), mask, affine, plan)

    def warped(self, source_of: PointMap, shape: Sequence[int]) -> "Retina":
        """Resample the retina. The result is its own source, so its `affine` is the identity."""
        mask = warp(self.mask.view(np.uint8), source_of, shape, cv2.INTER_NEAREST).astype(bool)
        return Retina(warp(self.green, source_of, shape), mask, np.eye(3), self._plan)

    def network_input(self) -> np.ndarray:
        """Give what a network sees, which is of the order of 1, and 0 outside the field of view."""
        mean, deviation = self._plan.clahe_scale
        return (self.clahe().astype(np.float32) - mean) / deviation * self.mask if self._plan.clahe else self.normalised

    def clahe(self) -> np.ndarray:
        """Enhance as the paper does, in 8 bits: stretch to the full range, which subsumes its z-score; CLAHE; gamma."""
        stretched = np.rint(255 * (self.green - self.green.min()) / max(np.ptp(self.green), 1e-12)).astype(np.uint8)
        curve = (255 * np.linspace(0, 1, 256) ** (1 / self._plan.gamma)).astype(np.uint8)
        return curve[cv2.createCLAHE(self._plan.clahe_clip_limit, (self._plan.clahe_tiles,) * 2).apply(stretched)]


def _normalise_contrast(green: np.ndarray, mask: np.ndarray, plan: Preprocessing) -> np.ndarray:
    """Give each pixel's contrast to its local background, divided by the mean absolute contrast around it."""
    weights = mask.astype(np.float32)

    def local_mean(values: np.ndarray, width: int) -> np.ndarray:
        total, weight = (cv2.blur(cv2.blur(each, (width,) * 2), (width,) * 2) for each in (values * weights, weights))
        return total / (weight + 1e-3)

    green = green / max(float(cv2.mean(green, mask.view(np.uint8))[0]), 1e-12)
    smooth, background = cv2.GaussianBlur(green, (0, 0), plan.smoothing), local_mean(green, plan.background_window)
    contrast = weights * (smooth - background) / (background + plan.background_floor)
    floor = plan.contrast_floor * float(np.abs(contrast).sum() / (weights.sum() + 1))
    spread = local_mean(np.abs(contrast), plan.contrast_window) + floor + 1e-6
    return (contrast / spread).clip(-plan.max_value, plan.max_value)
