"""Runs networks over a whole scan, in sliding windows where it is too large for one."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from locum.images.geometry import crop_or_pad
from locum.images.patches import round_up_side
from locum.tasks.contract import Network
from locum.tasks.segment.description import Architecture

FLAT_WINDOW = 3  # In patches. A 2D network is convolutional, so it can take more than it was trained on at once.
STRIDE = 0.5  # Of a window.
VOXELS_GATHERED = 2**17
CERTAIN = 255


def probabilities(networks: Sequence[Network], scans: np.ndarray, plan: Architecture) -> np.ndarray:
    """The networks' mean for each foreground class, as classes × slices × rows × columns, in parts of `CERTAIN`.

    Bytes, and one slab of sums at a time, keep a large scan with many classes within a laptop's memory.
    """
    shape = scans.shape[1:]
    reach = plan.patch if plan.volumetric else (1, FLAT_WINDOW * plan.patch[1], FLAT_WINDOW * plan.patch[2])
    rounded = (reach[0], *map(round_up_side, shape[1:]))
    window = np.minimum(reach, rounded)
    # A window counts most at its centre.
    weight = math.prod(np.ix_(*(np.hanning(side + 2)[1:-1].astype(np.float32) + 1e-3 for side in window)))

    result = np.empty((plan.outputs - 1, *shape), np.uint8)
    slab, top = np.zeros((plan.outputs, window[0], *np.maximum(shape, window)[1:]), np.float32), 0

    def move_down_to(bottom: int) -> None:
        """No later window reaches above it, so the slices there are final."""
        for number in range(top, bottom):
            sums = slab[:, number % window[0]]
            result[:, number] = as_parts(sums[1:] / sums.sum(axis=0))[:, : shape[1], : shape[2]]
            sums[:] = 0

    for (first, row, column), found in _in_windows(networks, scans, window, plan):
        move_down_to(first)
        top, weighted = first, weight * found
        for depth in range(window[0]):
            slab[:, (first + depth) % window[0], row : row + window[1], column : column + window[2]] += weighted[
                :, depth
            ]
    move_down_to(shape[0])
    return result


def as_parts(chances: np.ndarray) -> np.ndarray:
    return np.rint(CERTAIN * chances).astype(np.uint8)


def _in_windows(
    networks: Sequence[Network], scans: np.ndarray, window: np.ndarray, plan: Architecture
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each window's corner and the networks' sum there, from the first slice to the last."""
    corners, beyond = list(product(*map(_starts, scans.shape[1:], window))), np.array([plan.context, 0, 0])
    at_once = max(1, VOXELS_GATHERED // math.prod(window))
    for batch in (corners[start : start + at_once] for start in range(0, len(corners), at_once)):
        windows = np.stack([crop_or_pad(scans, corner - beyond, window + 2 * beyond) for corner in batch])
        total = _with_flips(networks[0], windows)
        for network in networks[1:]:
            total += _with_flips(network, windows)
        yield from zip(batch, total, strict=True)


def _with_flips(network: Network, windows: np.ndarray) -> np.ndarray:
    found, was_trained_on_flips = network(windows)
    return (found + network(windows[..., ::-1].copy())[0][..., ::-1]) / 2 if was_trained_on_flips else found


def _starts(side: int, window: int) -> list[int]:
    spare = max(side - window, 0)
    return np.linspace(0, spare, math.ceil(spare / max(1, STRIDE * window)) + 1).round().astype(int).tolist()
