"""Keypoints with descriptors, from a network or from RootSIFT, and the matches between two sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import cv2
import numpy as np
from scipy.special import expit

from locum.tasks.contract import Network
from locum.tasks.match.description import Description
from locum.tasks.match.preparation import Retina
from locum.tasks.match.settings import SIDE_MULTIPLE

MOST_KEYPOINTS = 1500
REMEMBERED = 16  # Photographs.
SIFT_KEYPOINTS, SIFT_CONTRAST = 8000, 0.01  # OpenCV's own threshold finds too few on a retina.


@dataclass(frozen=True, eq=False)
class Features:
    points: np.ndarray
    descriptors: np.ndarray  # Of unit length.


Finder = Callable[[Retina], Features]


def finder(network: Network, described: Description) -> Finder:
    learned = partial(learned_features, network=network, described=described)
    return lru_cache(REMEMBERED)(root_sift if described.architecture.network == "rootsift" else learned)


def tile_side(described: Description) -> int | None:
    """The transformer always gets squares of the working size, since its ONNX graph can take only one shape."""
    side = described.method.side
    return side + -side % SIDE_MULTIPLE if described.architecture.network == "transformer" else None


def learned_features(retina: Retina, network: Network, described: Description) -> Features:
    (rows, columns), method, tile = retina.field.shape, described.method, tile_side(described)
    padded = np.pad(
        retina.enhanced(method.enhancement), [(0, -side % (tile or SIDE_MULTIPLE)) for side in (rows, columns)]
    )
    down, across = (side // tile if tile else 1 for side in padded.shape)
    found = [[network(part[None, None]) for part in np.hsplit(band, across)] for band in np.vsplit(padded, down)]
    logits, descriptors = (np.block([[part[output] for part in band] for band in found]) for output in range(2))
    heat = expit(logits[0, 0, :rows, :columns]) * retina.field
    strongest = cv2.dilate(heat, np.ones((2 * method.radius + 1,) * 2, np.uint8))
    y, x = np.nonzero((heat == strongest) & (heat > method.threshold))
    points = np.stack([x, y], axis=1)[np.argsort(-heat[y, x], kind="stable")[:MOST_KEYPOINTS]].astype(float)
    sampled = _bilinear(descriptors[0], (points + 0.5) * descriptors.shape[2] / len(padded) - 0.5)
    return Features(points, sampled / (np.linalg.norm(sampled, axis=1, keepdims=True) + 1e-12))


def _bilinear(maps: np.ndarray, points: np.ndarray) -> np.ndarray:
    """All channels at once, which SciPy and OpenCV cannot do for so many."""
    last = np.array(maps.shape[:0:-1]) - 1
    corner = points.clip(0, last - 1).astype(int)
    (x, y), (across, down) = corner.T, (points.clip(0, last) - corner).T.astype(np.float32)
    upper, lower = (maps[:, row, x] * (1 - across) + maps[:, row, x + 1] * across for row in (y, y + 1))
    return (upper * (1 - down) + lower * down).T


def root_sift(retina: Retina) -> Features:
    sift = cv2.SIFT.create(SIFT_KEYPOINTS, contrastThreshold=SIFT_CONTRAST)
    keypoints, descriptors = sift.detectAndCompute(retina.equalised, retina.field.view(np.uint8))
    if not keypoints:
        return Features(np.empty((0, 2)), np.empty((0, 128), np.float32))
    shares = descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-12)
    return Features(np.array([each.pt for each in keypoints]), np.sqrt(shares))


def match(moving: Features, fixed: Features, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """The moving and the fixed points that are each other's nearest, and clearly nearer than the runner-up."""
    if min(len(moving.points), len(fixed.points)) < 2:
        return np.empty((0, 2)), np.empty((0, 2))
    likeness = moving.descriptors @ fixed.descriptors.T
    each, nearest = np.arange(len(likeness)), likeness.argmax(axis=1)
    best = likeness[each, nearest]
    is_mutual = best == likeness.max(axis=0)[nearest]
    likeness[each, nearest] = -1
    kept = is_mutual & (1 - best < ratio**2 * (1 - likeness.max(axis=1)))  # A squared distance is 2 − 2 × likeness.
    return moving.points[kept], fixed.points[nearest[kept]]
