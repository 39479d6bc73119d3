"""Puts intensities on a common scale. Arrays are channels × slices × rows × columns, with NaN outside the scan."""

import numpy as np

from locum.errors import InputError
from locum.preprocessing.plan import Input

LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601.
AIR = -2.0  # The scales of CT and of median tissue both put air here, and tissue at 0.
AIR_ON_CT_CURVE = -3.04  # This is arcsinh((−1000 − 40) / 100).


def with_channels(channels: np.ndarray, count: int) -> np.ndarray:
    """Convert colour to grey or grey to colour, so that there are `count` channels."""
    if len(channels) == count:
        return channels
    return np.tensordot(LUMINANCE, channels, 1)[None] if count == 1 else channels[[0] * 3]


def normalise(channels: np.ndarray, plan: Input) -> np.ndarray:
    """Normalise one scan as its plan says. What lies outside the scan becomes the darkest value."""
    if plan.normalisation == "ct":
        return _ct_curve(channels, plan)
    values = channels[~np.isnan(channels)]
    if np.ptp(values) == 0:
        raise InputError("this scan is blank where it is used. Check that it is this case's, and check any crop.")
    return (_zscore if plan.normalisation == "zscore" else _median_tissue)(channels, values, plan)


def _ct_curve(channels: np.ndarray, plan: Input) -> np.ndarray:
    """Apply one curve to every CT. It is steep in soft tissue and flatter in lung and bone, so it needs no window."""
    units = np.nan_to_num(channels, nan=plan.ct_range[0]).clip(*plan.ct_range)
    return np.arcsinh((units - plan.ct_centre) / plan.ct_half_width) * AIR / AIR_ON_CT_CURVE


def _median_tissue(channels: np.ndarray, values: np.ndarray, plan: Input) -> np.ndarray:
    """Put the median tissue at 0. Unlike a z-score, this does not depend on how much air the scan includes."""
    low = np.percentile(values, plan.percentiles[0])
    tissue = np.median(values[values > max(low, values.mean())] if low < values.max() else values)
    scaled = (channels - tissue) / max(tissue - low, values.std()) * -AIR
    return np.nan_to_num(scaled, nan=AIR).clip(AIR, plan.max_value)


def _zscore(channels: np.ndarray, values: np.ndarray, plan: Input) -> np.ndarray:
    """Clip outliers, equalise a volume with 3D CLAHE if the plan says so, and z-score."""
    inside, (low, high) = ~np.isnan(channels), np.percentile(values, plan.percentiles)
    if low == high:  # A small object on a flat background would be clipped away.
        low, high = values.min(), values.max()
    scaled = np.nan_to_num((channels - low) / (high - low)).clip(0, 1)
    if plan.clahe and plan.kind == "volume":
        from skimage.exposure import equalize_adapthist

        tile = [min(side, max(side // plan.clahe_tiles, plan.clahe_min_tile)) for side in scaled.shape[1:]]
        scaled = np.stack([equalize_adapthist(channel, tile, plan.clahe_clip_limit) for channel in scaled]) * inside
    return (scaled - scaled[inside].mean()) / scaled[inside].std()
