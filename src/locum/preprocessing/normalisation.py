"""Puts intensities on a common scale. Arrays are channels × slices × rows × columns, with NaN outside the scan."""

import math

import numpy as np

from locum.errors import InputError
from locum.preprocessing.plan import Input

LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601.
AIR = -2.0  # Every scale but the z-score puts air here, and tissue at 0.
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
    scale = {"zscore": _zscore, "median_tissue": _median_tissue, "quantitative": _quantitative}[plan.normalisation]
    return scale(channels, values, plan)


def median_tissue(values: np.ndarray, low: float) -> float:
    """Give the median of the values above their mean, and above the level of air."""
    brighter = values[values > max(low, values.mean())]
    return float(np.median(brighter if len(brighter) else values))


def _quantitative(channels: np.ndarray, values: np.ndarray, plan: Input) -> np.ndarray:
    """Apply one curve to every scan: linear up to the cohort's tissue, logarithmic above it, and never flat."""
    tissue = median_tissue(values, plan.floor_value) if plan.tissue_value is None else plan.tissue_value
    relative = np.nan_to_num(channels - plan.floor_value) / (tissue - plan.floor_value)
    return AIR - AIR * np.arcsinh(relative) / math.asinh(1)


def _limited(values: np.ndarray, low: float, high: float, plan: Input) -> np.ndarray:
    """Clip what lies outside the limits, or compress it logarithmically so that it keeps its order."""
    inside = values.clip(low, high)
    beyond = values - inside
    return inside if plan.outliers == "clipped" else inside + np.sign(beyond) * np.log1p(np.abs(beyond))


def _ct_curve(channels: np.ndarray, plan: Input) -> np.ndarray:
    """Apply one curve to every CT. It is steep in soft tissue and flatter in lung and bone, so it needs no window."""
    units = np.nan_to_num(channels, nan=plan.ct_range[0]).clip(*plan.ct_range)
    return np.arcsinh((units - plan.ct_centre) / plan.ct_half_width) * AIR / AIR_ON_CT_CURVE


def _median_tissue(channels: np.ndarray, values: np.ndarray, plan: Input) -> np.ndarray:
    """Put the median tissue at 0. Unlike a z-score, this does not depend on how much air the scan includes."""
    low = np.percentile(values, plan.percentiles[0])
    tissue = median_tissue(values, low)
    scaled = (channels - tissue) / max(tissue - low, values.std()) * -AIR
    return _limited(np.nan_to_num(scaled, nan=AIR).clip(AIR), AIR, plan.max_value, plan)


def _zscore(channels: np.ndarray, values: np.ndarray, plan: Input) -> np.ndarray:
    """Limit outliers, equalise a volume with 3D CLAHE if the plan says so, and z-score."""
    inside, (low, high) = ~np.isnan(channels), np.percentile(values, plan.percentiles)
    if low == high:  # A small object on a flat background would be clipped away.
        low, high = values.min(), values.max()
    scaled = _limited(np.nan_to_num((channels - low) / (high - low)), 0, 1, plan)
    if plan.clahe and plan.kind == "volume":
        from skimage.exposure import equalize_adapthist

        tile = [min(side, max(side // plan.clahe_tiles, plan.clahe_min_tile)) for side in scaled.shape[1:]]
        scaled = inside * [equalize_adapthist(each.clip(0, 1), tile, plan.clahe_clip_limit) for each in scaled]
    return (scaled - scaled[inside].mean()) / scaled[inside].std()
