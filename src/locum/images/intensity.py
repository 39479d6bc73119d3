"""Puts intensities on a common scale, from each scan's own values alone."""

import numpy as np

from locum.errors import InputError

CLIPPED_PERCENTILES = (0.5, 99.5)
CLAHE_TILES = 4
CLAHE_TILE_LEAST = 8  # Voxels a side: smaller tiles have too few values for a histogram.
CLAHE_CLIP_LIMIT = 0.01


def normalise(channels: np.ndarray, *, clahe: bool) -> np.ndarray:
    """Clips outliers, optionally equalises in 3D, and z-scores. NaN marks padding, which becomes the darkest value."""
    inside = ~np.isnan(channels)
    values = channels[inside]
    if values.size == 0 or np.ptp(values) == 0:
        raise InputError("the region to crop is blank in this scan. Check the mask, the centre and the box.")
    low, high = np.percentile(values, CLIPPED_PERCENTILES)
    if low == high:  # A small object on a flat background.
        low, high = values.min(), values.max()
    scaled = np.nan_to_num((channels - low) / (high - low)).clip(0, 1)
    if clahe:
        from skimage.exposure import equalize_adapthist

        tile = [min(side, max(side // CLAHE_TILES, CLAHE_TILE_LEAST)) for side in scaled.shape[1:]]
        scaled = np.stack([equalize_adapthist(channel, tile, CLAHE_CLIP_LIMIT) for channel in scaled]) * inside
    return (scaled - scaled[inside].mean()) / scaled[inside].std()
