"""Which lesions a mask finds, and which of its pieces are false."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.classification import average_precision
from locum.evidence.segmentation import connected_components

MIN_PRECISION = 0.25  # Of a piece, inside lesions. A giant blob is false, however many lesions it covers.
MIN_COVERAGE = 0.1  # Of a lesion, by true pieces. A speck does not find it.
SCORE_BINS = 2**14


def number_lesions(reference: np.ndarray) -> np.ndarray:
    """Numbers a mask's lesions from 1. Pieces with at most two voxels between them are one lesion."""
    return connected_components(ndimage.maximum_filter(reference, 3))[0] * reference


@dataclass(frozen=True, eq=False)
class LesionMatches:
    found: np.ndarray  # For each lesion.
    is_false: np.ndarray  # For each piece.
    piece: np.ndarray  # For each predicted voxel, its piece's index.
    shared: int  # Voxels that are predicted and in a lesion.


def match_lesions(predicted: np.ndarray, lesions: np.ndarray, sizes: np.ndarray) -> LesionMatches:
    """`lesions` are numbered from 1, and `sizes` are theirs in voxels."""
    pieces, count = connected_components(predicted)
    piece, lesion = pieces[predicted] - 1, lesions[predicted]
    is_true = np.bincount(piece, lesion > 0, count) >= MIN_PRECISION * np.bincount(piece, minlength=count)
    covered = np.bincount(lesion, is_true[piece], len(sizes) + 1)[1:]
    return LesionMatches(covered >= MIN_COVERAGE * sizes, ~is_true, piece, int(np.count_nonzero(lesion)))


def voxel_average_precision(score: np.ndarray, reference: np.ndarray) -> float:
    """Of scores from 0 to 1. NaN if the reference is empty."""
    bins = (score * (SCORE_BINS - 1)).astype(int)
    counts = np.concatenate([np.bincount(bins[side], minlength=SCORE_BINS) for side in (~reference, reference)])
    truth, level = np.divmod(np.arange(2 * SCORE_BINS), SCORE_BINS)
    return float(average_precision(truth, level, counts[None])[0])
