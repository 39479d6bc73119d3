"""Two-sided tests of a difference between two arms."""

import numpy as np
import scipy


def bootstrap_p(differences: np.ndarray) -> float:
    """Return the bootstrap p-value: twice the fraction of resampled differences on the rarer side of zero."""
    rarer = min((differences <= 0).sum(), (differences >= 0).sum())
    return min(1.0, 2 * float(rarer + 1) / (len(differences) + 1))


def corrected_standard_error(differences: np.ndarray, folds: int) -> float:
    """Return Nadeau and Bengio's standard error for J overlapping training sets: s · √(1/J + n_test/n_train).

    With one fold, the differences come from repeats on a separate test set, and need no correction.
    """
    return float(differences.std(ddof=1) * np.sqrt(1 / len(differences) + (1 / (folds - 1) if folds > 1 else 0)))


def corrected_t_p(differences: np.ndarray, folds: int) -> float:
    """Return the p-value of the corrected resampled t-test, given one difference for each fold of each repeat."""
    if len(differences) < 2:
        return 1.0
    error = corrected_standard_error(differences, folds)
    return _two_sided_p(float(differences.mean()), error, scipy.stats.t(len(differences) - 1))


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
    return _two_sided_p(float(of_positives.mean()), float(np.sqrt(variance)), scipy.stats.norm())


def holm(p_values: list[float]) -> list[float]:
    """Adjust p-values by Holm's step-down method, and return them in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def _two_sided_p(difference: float, error: float, distribution: "scipy.stats.rv_continuous") -> float:
    if abs(difference) < 1e-12:
        return 1.0
    return float(2 * distribution.sf(abs(difference) / error)) if error > 0 else 0.0
