"""Aligns two previews of scans, and measures whether they show the same speckle, noise and fine detail."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

KEYPOINTS = 120
MIN_SIDE = 48  # In a smaller preview, some transform makes different patients agree by chance.
MIN_INLIERS = 6
MAX_SCALE = 2
WINDOW = (7, 7)
MIN_TEXTURED, MIN_PIXELS = 0.15, 800  # The share, and the number, of pixels that must have texture in both.


@dataclass(frozen=True, eq=False)
class Keypoints:
    points: np.ndarray  # count × 2, as x and y.
    descriptors: np.ndarray  # count × 32 bytes.

    @classmethod
    def of(cls, preview: np.ndarray) -> "Keypoints":
        """Find ORB keypoints. Contrast is evened out first, or burned-in text would take them all."""
        detail = preview - _blur(preview, 3)
        even = (128 + 40 * detail / np.sqrt(_blur(detail**2, 4) + 1)).clip(0, 255).astype(np.uint8)
        orb = cv2.ORB.create(KEYPOINTS, nlevels=3, edgeThreshold=10, patchSize=21, fastThreshold=10)
        found = orb.detect(even) if min(even.shape) >= MIN_SIDE else ()
        for each in found:
            each.angle = 0  # Copies are upright, and upright descriptors tell more apart.
        found, descriptors = orb.compute(even, found) if found else ((), None)
        if descriptors is None:
            return cls(np.empty((0, 2), np.float32), np.empty((0, 32), np.uint8))
        return cls(np.array([each.pt for each in found], np.float32), descriptors)

    def transform_to(self, other: "Keypoints") -> np.ndarray | None:
        """Give the similarity transform (2 × 3) that takes these points to the other's, if enough agree on one."""
        if min(len(self.points), len(other.points)) < MIN_INLIERS:
            return None
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(self.descriptors, other.descriptors)
        if len(matches) < MIN_INLIERS:
            return None
        own, its = np.array([(each.queryIdx, each.trainIdx) for each in matches]).T
        matrix, inliers = cv2.estimateAffinePartial2D(
            self.points[own], other.points[its], ransacReprojThreshold=1.5, maxIters=200
        )
        is_plausible = matrix is not None and 1 / MAX_SCALE < matrix[0, 0] < MAX_SCALE
        return matrix if is_plausible and inliers.sum() >= MIN_INLIERS else None


class Likeness(NamedTuple):
    correlation: float  # The median local correlation of the texture, or NaN if there is too little of it.
    differs_locally: bool  # Whether one has something, such as a lesion or a caliper, that the other lacks.


def compare(one: np.ndarray, other: np.ndarray, transform: np.ndarray | None = None) -> Likeness:
    """Compare two previews where they overlap. With no transform, the first is stretched over the second."""
    size = other.shape[::-1]
    if transform is None:
        one, overlap = cv2.resize(one, size, interpolation=cv2.INTER_CUBIC), np.ones(other.shape, bool)
    else:
        overlap = cv2.warpAffine(np.ones_like(one), transform, size, flags=cv2.INTER_NEAREST) > 0
        one = cv2.warpAffine(one, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    if not overlap.any():
        return Likeness(np.nan, differs_locally=True)
    x, y = (each - each.mean() for each in (_blur(one, 1.5)[overlap], _blur(other, 1.5)[overlap]))
    error = np.abs(y - x * (x @ y) / max(x @ x, 1e-6))
    return Likeness(_texture_correlation(one, other, overlap), bool(error.max() > min(12, 3 + 8 * np.median(error))))


def _texture_correlation(one: np.ndarray, other: np.ndarray, overlap: np.ndarray) -> float:
    # A median filter keeps edges, so what it removes is free of the outlines that all scans of a kind share.
    # Only the sign is kept, so that text and corners do not outweigh the rest.
    signs = [np.sign(each.astype(np.float32) - cv2.medianBlur(each, 5)) for each in (one, other)]
    textured = overlap & np.all([cv2.blur(np.abs(each), WINDOW) > 0.4 for each in signs], axis=0)
    if textured.sum() < max(MIN_TEXTURED * textured.size, MIN_PIXELS):
        return np.nan
    x, y = (_blur(each, 0.7) for each in signs)
    xy, xx, yy = (cv2.blur(product, WINDOW)[textured] for product in (x * y, x * x, y * y))
    return float(np.median(xy / np.sqrt(np.maximum(xx * yy, 1e-6))))


def _blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), sigma)
