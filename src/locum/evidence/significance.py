"""DeLong's test, and Holm's correction."""

import numpy as np
import scipy


def delong_p(truth: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return DeLong's p-value for two AUCs on the same independent cases. Each array has one value per case."""
    positive, negative = np.sum(truth), np.sum(~truth)

    def placements(score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rank = scipy.stats.rankdata(score)
        return (
            (rank[truth] - scipy.stats.rankdata(score[truth])) / negative,
            1 - (rank[~truth] - scipy.stats.rankdata(score[~truth])) / positive,
        )

    of_positives, of_negatives = (one - other for one, other in zip(placements(first), placements(second), strict=True))
    variance = of_positives.var(ddof=1) / positive + of_negatives.var(ddof=1) / negative
    if (difference := abs(of_positives.mean())) < 1e-12:
        return 1.0
    return float(2 * scipy.stats.norm.sf(difference / np.sqrt(variance))) if variance > 0 else 0.0


def holm(p_values: list[float]) -> list[float]:
    """Adjust p-values by Holm's step-down method, and return them in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
