"""Puts intensities on a common scale, from each scan's own values alone."""

import numpy as np

from locum.errors import InputError
from locum.images.scan import Scan

CLIPPED_PERCENTILES = (0.5, 99.5)
CLAHE_TILES = 4
CLAHE_TILE_LEAST = 8  # Voxels a side: smaller tiles have too few values for a histogram.
CLAHE_CLIP_LIMIT = 0.01
LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
AIR = -2.0  # Where `relative_to_tissue` and `from_hounsfield` both put it.
SOFT_TISSUE_HU, SOFT_TISSUE_HALF_WINDOW_HU = 40, 100


def with_channels(channels: np.ndarray, count: int) -> np.ndarray:
    """Turns colour to grey, or grey to colour, if need be."""
    if len(channels) == count:
        return channels
    return np.tensordot(LUMINANCE, channels, 1)[None] if count == 1 else channels[[0] * 3]


def is_ct(scan: Scan) -> bool:
    """Where no header says: CT has air or lung far below 0, beside plenty of soft tissue just above it."""
    if scan.modality:
        return scan.modality == "CT"
    values = scan.array.ravel(order="K")[:: scan.array.size // 10**6 + 1]
    low, high = np.percentile(values, (1, 99))
    return bool(low < -500 and high < 4000 and ((values > 15) & (values < 150)).mean() > 0.02)


def from_hounsfield(channels: np.ndarray) -> np.ndarray:
    """One curve for every CT: steep in soft tissue, and flatter in lung and bone, so no window has to be fitted."""
    units = np.nan_to_num(channels, nan=-1000).clip(-1000, 3000)
    return np.arcsinh((units - SOFT_TISSUE_HU) / SOFT_TISSUE_HALF_WINDOW_HU) * AIR / -3.04


def relative_to_tissue(channels: np.ndarray) -> np.ndarray:
    """Puts the median tissue at 0. Unlike a z-score, this does not depend on how much air or fat the scan takes in."""
    values = channels[~np.isnan(channels)]
    if values.size == 0 or np.ptp(values) == 0:
        raise InputError("this scan is blank where it overlaps the first. Check that it is this case's.")
    low = np.percentile(values, CLIPPED_PERCENTILES[0])
    tissue = np.median(values[values > max(low, values.mean())] if low < values.max() else values)
    scaled = (channels - tissue) / max(tissue - low, values.std()) * -AIR
    return np.nan_to_num(scaled, nan=AIR).clip(AIR, -3 * AIR)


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
