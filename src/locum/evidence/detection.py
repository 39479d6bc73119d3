"""Lesion detection: which reference lesions are found, and which predicted components are false positives."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.classification import average_precision
from locum.evidence.segmentation import connected_components

# The fraction of a component that must lie in lesions. A giant blob is a false positive, however many it covers.
MIN_PRECISION = 0.25
MIN_COVERAGE = 0.1  # The fraction of a lesion that true positives must cover, so that a speck does not detect it.
SCORE_BINS = 2**14


def label_lesions(reference: np.ndarray) -> np.ndarray:
    """Label a mask's lesions from 1. Connected components with at most two voxels between them are one lesion."""
    return connected_components(ndimage.maximum_filter(reference, 3))[0] * reference


@dataclass(frozen=True, eq=False)
class LesionMatches:
    found: np.ndarray  # For each reference lesion, whether it was detected.
    is_false: np.ndarray  # For each predicted component, whether it is a false positive.
    component: np.ndarray  # For each predicted voxel, the index of its connected component.
    shared: int  # The number of predicted voxels inside a lesion.


def match_lesions(predicted: np.ndarray, lesions: np.ndarray, sizes: np.ndarray) -> LesionMatches:
    """Match a boolean prediction to a same-shaped map of `lesions`, labelled from 1, with `sizes` in voxels."""
    components, count = connected_components(predicted)
    component, lesion = components[predicted] - 1, lesions[predicted]
    is_true = np.bincount(component, lesion > 0, count) >= MIN_PRECISION * np.bincount(component, minlength=count)
    covered = np.bincount(lesion, is_true[component], len(sizes) + 1)[1:]
    return LesionMatches(covered >= MIN_COVERAGE * sizes, ~is_true, component, int(np.count_nonzero(lesion)))


def voxel_average_precision(score: np.ndarray, reference: np.ndarray) -> float:
    """Return the average precision of voxel scores from 0 to 1, or NaN if the boolean reference is empty."""
    bins = (score * (SCORE_BINS - 1)).astype(int)
    counts = np.concatenate([np.bincount(bins[side], minlength=SCORE_BINS) for side in (~reference, reference)])
    truth, level = np.divmod(np.arange(2 * SCORE_BINS), SCORE_BINS)
    return float(average_precision(truth, level, counts[None])[0])
