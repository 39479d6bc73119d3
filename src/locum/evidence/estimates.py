"""Estimates and bootstrap confidence intervals of any metric, for one arm or for the difference between two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # `scipy.stats` then loads lazily, so prediction never pays for importing it.

from locum.evidence.classification import safe_divide
from locum.evidence.significance import bootstrap_p, corrected_standard_error, corrected_t_p

ALPHA = 0.05
POWER = 0.8
RESAMPLES = 2000

Results = Mapping[str, np.ndarray]  # Named columns, with a value for each case.
Metrics = Callable[[Results, np.ndarray], Mapping[str, np.ndarray]]  # Takes weights of resamples × cases.
Figures = dict[str, Any]  # An estimate as JSON: "value", the interval's "low" and "high", and any p-values.


@dataclass(frozen=True)
class Outcomes:
    """One arm's results on held-out patients, for each repeat of the cross-validation."""

    patients: np.ndarray  # Each case's patient.
    repeats: list[Results]
    folds: list[np.ndarray]  # For each repeat, each case's fold.

    def take(self, index: np.ndarray) -> "Outcomes":
        repeats: list[Results] = [{name: values[index] for name, values in each.items()} for each in self.repeats]
        return Outcomes(self.patients[index], repeats, [fold[index] for fold in self.folds])


@dataclass(frozen=True)
class Samples:
    """A metric's value on all cases, on each bootstrap resample of patients, and on each fold."""

    value: float
    resampled: np.ndarray
    by_fold: np.ndarray

    def __sub__(self, other: "Samples") -> "Samples":
        return Samples(self.value - other.value, self.resampled - other.resampled, self.by_fold - other.by_fold)

    def __truediv__(self, other: "Samples") -> "Samples":
        """Divide two metrics. Per-fold ratios are dropped, because they are too unstable to mean anything."""
        return Samples(self.value / other.value, safe_divide(self.resampled, other.resampled), np.array([]))

    def figures(self) -> Figures:
        """Return the value and its percentile interval, or Nones if undefined, as for an AUC with one class."""
        resampled, by_fold = _finite(self.resampled), _finite(self.by_fold)
        if not np.isfinite(self.value) or not resampled.size:
            return {"value": None, "low": None, "high": None}
        low, high = np.quantile(resampled, [ALPHA / 2, 1 - ALPHA / 2])
        figures = {"value": self.value, "low": float(low), "high": float(high)}
        if len(by_fold) > 1:
            figures |= {"fold_mean": float(by_fold.mean()), "fold_sd": float(by_fold.std(ddof=1))}
        return figures


def bootstrap(outcomes: Outcomes, metrics: Metrics) -> dict[str, Samples]:
    """Bootstrap the metrics by patient. The resamples depend only on the patients, so arms on them are paired."""
    patients, patient_index = np.unique(outcomes.patients, return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(patients), np.full(len(patients), 1 / len(patients)), RESAMPLES)
    weights = np.vstack([np.ones(len(patient_index)), draws[:, patient_index]])
    pooled = [metrics(results, weights) for results in outcomes.repeats]
    per_fold = [
        metrics(results, (fold == np.unique(fold)[:, None]).astype(float))
        for results, fold in zip(outcomes.repeats, outcomes.folds, strict=True)
    ]
    samples = {}
    for name in pooled[0]:
        mean = np.mean([repeat[name] for repeat in pooled], axis=0)
        samples[name] = Samples(float(mean[0]), mean[1:], np.concatenate([repeat[name] for repeat in per_fold]))
    return samples


def estimate(outcomes: Outcomes, metrics: Metrics) -> dict[str, Figures]:
    return {name: samples.figures() for name, samples in bootstrap(outcomes, metrics).items()}


def compare(first: Outcomes, second: Outcomes, metrics: Metrics, folds: int) -> dict[str, Figures]:
    """Test `first` minus `second` on the same cases. `p` is the larger of the bootstrap and corrected t-test values.

    So both tests must agree. `folds=1` means a separate test set, where a single training run has only the bootstrap.
    """
    one, other = bootstrap(first, metrics), bootstrap(second, metrics)
    return {name: _test_difference(one[name] - other[name], folds, len(set(first.patients))) for name in one}


def _test_difference(difference: Samples, folds: int, patients: int) -> Figures:
    """Return a difference's estimate, its p-values, and the smallest effect that is "detectable" at `POWER`."""
    resampled, by_fold = _finite(difference.resampled), _finite(difference.by_fold)
    is_single_run = len(difference.by_fold) == folds == 1
    if not np.isfinite(difference.value) or (len(by_fold) < 2 and not is_single_run):
        return difference.figures() | {"p": 1.0}
    quantiles, p_bootstrap = [1 - ALPHA / 2, POWER], bootstrap_p(resampled)
    detectable = float(scipy.stats.norm.ppf(quantiles).sum() * resampled.std())
    if is_single_run:
        # A bootstrap misses that all n patients favour the same arm by chance with probability 2 / 2ⁿ (the sign test).
        p = max(p_bootstrap, 2 * 0.5**patients)
        return difference.figures() | {"p": p, "p_bootstrap": p_bootstrap, "detectable": detectable}
    p_folds = corrected_t_p(by_fold, folds)
    same_direction = difference.value * by_fold.mean() > 0
    fold_error = corrected_standard_error(by_fold, folds)
    detectable = max(detectable, scipy.stats.t.ppf(quantiles, len(by_fold) - 1).sum() * fold_error)
    return difference.figures() | {
        "p": max(p_bootstrap, p_folds) if same_direction else 1.0,
        "p_bootstrap": p_bootstrap,
        "p_folds": p_folds,
        "detectable": float(detectable),
    }


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]
