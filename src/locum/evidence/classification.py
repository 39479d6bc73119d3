"""Binary classification metrics.

`truth` and `score` have one value per case, and `weights` is bootstrap resamples × cases. Each metric returns one value
per resample, so that a whole bootstrap is one call. A resample that lacks a class gives NaN.
"""

import numpy as np


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return safe_divide(weights @ values, weights.sum(axis=1))


def auc(truth: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the area under the ROC curve: the probability that a positive outscores a negative. Ties count half."""
    positives, negatives = _weight_by_score(truth, score, weights)
    above = positives.cumsum(axis=1) - positives / 2
    return safe_divide((above * negatives).sum(axis=1), positives.sum(axis=1) * negatives.sum(axis=1))


def average_precision(truth: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    positives, negatives = _weight_by_score(truth, score, weights)
    precision = np.nan_to_num(safe_divide(positives.cumsum(axis=1), (positives + negatives).cumsum(axis=1)))
    return safe_divide((precision * positives).sum(axis=1), positives.sum(axis=1))


def _weight_by_score(truth: np.ndarray, score: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the weights of positives and of negatives at each distinct score: resamples × scores, highest first."""
    order = np.argsort(-score, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(score[order]) != 0])
    ordered = weights[:, order]
    positives = np.add.reduceat(ordered * truth[order], starts, axis=1)
    return positives, np.add.reduceat(ordered, starts, axis=1) - positives


def youden_threshold(truth: np.ndarray, score: np.ndarray) -> float:
    """Return the threshold that maximises sensitivity plus specificity, midway between the two nearest scores."""
    scores = np.unique(score)[::-1]
    if len(scores) == 1:
        return float(scores[0])
    positives, negatives = (weight[0].cumsum() for weight in _weight_by_score(truth, score, np.ones((1, len(score)))))
    youden = (positives / positives[-1] - negatives / negatives[-1])[:-1]
    best = np.flatnonzero(np.isclose(youden, youden.max()))
    index = best[len(best) // 2]
    return float((scores[index] + scores[index + 1]) / 2)
