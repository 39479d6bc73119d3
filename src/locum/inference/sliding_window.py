"""Runs segmentation networks over a whole scan in overlapping windows, with flip test-time augmentation."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from locum.images.geometry import crop_or_pad
from locum.images.patches import round_up_side
from locum.inference.config import SlidingWindow

Network = Callable[..., Sequence[np.ndarray]]  # Arrays in, arrays out: PyTorch or ONNX Runtime is behind it.
BATCH_VOXELS = 2**17
CERTAIN = 255  # Probabilities are stored as bytes, and this stands for 1.


def sliding_window(
    networks: Sequence[Network],
    scans: np.ndarray,
    plan: SlidingWindow,
    *,
    classes: int,
    patch: Sequence[int],
    context: int,
    is_3d: bool,
) -> np.ndarray:
    """Give the networks' mean probabilities. One slab of sums is held at a time, so a large scan fits in memory.

    Args:
        networks: Each maps batch × channels × slices × rows × columns to probabilities of the same layout.
        scans: Channels × slices × rows × columns.
        classes: The number of foreground classes.
        patch: The slices, rows and columns of a training patch.
        context: The neighbours that a 2D network sees on each side of a slice.

    Returns:
        Foreground classes × slices × rows × columns, from 0 to `CERTAIN`.
    """
    shape = scans.shape[1:]
    largest = patch if is_3d else (1, plan.window_patches * patch[1], plan.window_patches * patch[2])
    window = np.minimum(largest, (largest[0], *map(round_up_side, shape[1:])))
    weight = math.prod(np.ix_(*(np.hanning(side + 2)[1:-1].astype(np.float32) + 1e-3 for side in window)))
    result = np.empty((classes, *shape), np.uint8)
    slab, top = np.zeros((classes + 1, window[0], *np.maximum(shape, window)[1:]), np.float32), 0

    def finish_slices_above(bottom: int) -> None:
        for index in range(top, bottom):
            sums = slab[:, index % window[0]]
            result[:, index] = quantise(sums[1:] / sums.sum(axis=0))[:, : shape[1], : shape[2]]
            sums[:] = 0

    for (first, row, column), probabilities in _predict_windows(networks, scans, window, context, plan):
        finish_slices_above(first)
        top, weighted = first, weight * probabilities
        in_plane = slice(row, row + window[1]), slice(column, column + window[2])
        for depth in range(window[0]):
            slab[:, (first + depth) % window[0], *in_plane] += weighted[:, depth]
    finish_slices_above(shape[0])
    return result


def quantise(probabilities: np.ndarray) -> np.ndarray:
    return np.rint(CERTAIN * probabilities).astype(np.uint8)


def _predict_windows(
    networks: Sequence[Network], scans: np.ndarray, window: np.ndarray, context: int, plan: SlidingWindow
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield each window's corner and the sum of the networks' probabilities, from the first slice to the last."""
    spare = np.maximum(scans.shape[1:] - window, 0)
    counts = np.ceil(spare / np.maximum(1, plan.stride * window)).astype(int) + 1
    starts = (np.linspace(0, end, count).round().astype(int).tolist() for end, count in zip(spare, counts, strict=True))
    corners, beyond = list(product(*starts)), np.array([context, 0, 0])
    batch_size = max(1, BATCH_VOXELS // math.prod(window))
    for batch in (corners[start : start + batch_size] for start in range(0, len(corners), batch_size)):
        windows = np.stack([crop_or_pad(scans, corner - beyond, window + 2 * beyond) for corner in batch])
        flips = zip(networks, np.resize(plan.flip_tta, len(networks)), strict=True)
        yield from zip(batch, np.sum([tta(each, windows, flip) for each, flip in flips], axis=0), strict=True)


def tta(network: Network, windows: np.ndarray, flip: bool) -> np.ndarray:
    """Predict a batch of windows. With `flip`, average that with the prediction for their left-right mirror image."""
    probabilities = network(windows)[0]
    return (probabilities + network(windows[..., ::-1].copy())[0][..., ::-1]) / 2 if flip else probabilities
