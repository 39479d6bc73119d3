"""Finds the inside of the body, for scans that come with no region of interest."""

import numpy as np
from scipy import ndimage

ABOVE_AIR = -1.4  # On the scale of `intensity.relative_to_tissue`.
GAP = 0.05  # Of a slice's side. Dark bone and the like, up to this wide, does not part inside from outside.
RIM = 0.14  # Of the body's greatest depth. Skin and the fat under it are bright, and vary.
BLANK = 0.2  # A sequence that shows less of a slice's body than this was not acquired there.


def inner_body(channels: np.ndarray) -> np.ndarray:
    """Takes sequences × slices × rows × columns, and works slice by slice."""
    tissue = (channels > ABOVE_AIR).any(axis=0)
    gap = 2 * round(GAP * max(tissue.shape[1:]) / 2) + 1
    padded = np.pad(tissue, ((0, 0), (gap, gap), (gap, gap)))
    closed = ndimage.minimum_filter(ndimage.maximum_filter(padded, gap, axes=(1, 2)), gap, axes=(1, 2))
    depth = np.stack([ndimage.distance_transform_edt(ndimage.binary_fill_holes(each)) for each in closed])
    return depth[:, gap:-gap, gap:-gap] > RIM * depth.max()


def blank_slices(channels: np.ndarray) -> np.ndarray:
    """Whether each slice is missing from some sequence, as at the ends of a scan that was resampled onto another."""
    shown = np.count_nonzero(channels > ABOVE_AIR, axis=(2, 3))
    return shown.min(axis=0) < BLANK * shown.max(axis=0)
