"""Runs networks over a whole scan, in sliding windows where it is too large for one."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from locum.images.geometry import cut
from locum.tasks.contract import Network
from locum.tasks.segment.description import Architecture
from locum.tasks.segment.settings import SIDE_MULTIPLE

FLAT_WINDOW = 3  # In patches. A 2D network is convolutional, so it can take more than it was trained on at once.
STRIDE = 0.5  # Of a window.
VOXELS_AT_ONCE = 2**17


def probabilities(networks: Sequence[Network], scans: np.ndarray, plan: Architecture) -> np.ndarray:
    """The networks' mean, as classes × slices × rows × columns. A window counts most at its centre."""
    shape = scans.shape[1:]
    reach = plan.patch if plan.volumetric else (1, FLAT_WINDOW * plan.patch[1], FLAT_WINDOW * plan.patch[2])
    rounded = (reach[0], *(SIDE_MULTIPLE * math.ceil(side / SIDE_MULTIPLE) for side in shape[1:]))
    window = np.minimum(reach, rounded)
    corners = list(product(*map(_starts, shape, window)))
    weight = math.prod(np.ix_(*(np.hanning(side + 2)[1:-1].astype(np.float32) + 1e-3 for side in window)))
    beyond = np.array([plan.context, 0, 0])

    total = np.zeros((plan.outputs, *np.maximum(shape, window)), np.float32)
    at_once = max(1, VOXELS_AT_ONCE // math.prod(window))
    for batch in (corners[start : start + at_once] for start in range(0, len(corners), at_once)):
        windows = np.stack([cut(scans, corner - beyond, window + 2 * beyond) for corner in batch])
        for corner, found in zip(batch, np.sum([network(windows)[0] for network in networks], axis=0), strict=True):
            total[:, *map(slice, corner, corner + window)] += weight * found
    total = total[:, *map(slice, shape)]
    total /= total.sum(axis=0)
    return total


def _starts(side: int, window: int) -> list[int]:
    spare = max(side - window, 0)
    return np.linspace(0, spare, math.ceil(spare / max(1, STRIDE * window)) + 1).round().astype(int).tolist()
