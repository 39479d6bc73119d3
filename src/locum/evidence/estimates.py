"""Estimates any metric from a jackknife over patients, for one arm or for the difference between two."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Its submodules then load lazily, so prediction never pays for importing them.

from locum.evidence.differences import TINY, Difference
from locum.evidence.intervals import ALPHA, PROPORTION, UNBOUNDED, MetricRange, interval

RESAMPLES = 500
BLOCK = 500  # Rows of weights in one call, which bounds the memory that a large cohort takes.

Results = Mapping[str, np.ndarray]  # Named columns, with a value for each case.
Metrics = Callable[[Results, np.ndarray], Mapping[str, np.ndarray]]  # Takes weights of resamples × cases.
Ranges = Mapping[str, MetricRange]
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

    def pooled(self) -> Results:
        """Give the results of all repeats, one after the other."""
        return {name: np.concatenate([each[name] for each in self.repeats]) for name in self.repeats[0]}


@dataclass(frozen=True)
class Samples:
    """A metric's value in each repeat and on each fold, and how much each patient moves it."""

    values: np.ndarray  # For each repeat.
    influence: np.ndarray  # Repeats × patients: the value, less the value without that patient.
    folds: np.ndarray  # Repeats × patients.
    members: np.ndarray  # Whether each patient counts in the metric, as only positives do in a sensitivity.
    size: float  # The number of patients that the metric rests on.
    limits: MetricRange
    by_fold: np.ndarray
    resampled: np.ndarray  # Bootstrap values, if nothing is known of the metric. The jackknife fails for a median.

    @property
    def value(self) -> float:
        return float(self.values.mean())

    def minus(self, other: "Samples", times: float = 1) -> "Samples":
        """Subtract a multiple of another arm's metric on the same patients."""
        return Samples(
            self.values - times * other.values,
            self.influence - times * other.influence,
            self.folds,
            self.members | other.members,
            min(self.size, other.size),
            self.limits if self.limits.step <= other.limits.step else other.limits,
            self.by_fold - times * other.by_fold,
            self.resampled - times * other.resampled,
        )

    def figures(self) -> Figures:
        """Give one arm's value and its interval, or Nones if undefined, as for an AUC with one class."""
        if not np.isfinite(self.value):
            return {"value": None, "low": None, "high": None}
        deviations = self._pseudovalues().mean(axis=0) - self.value
        variance = max(deviations.var() / max(len(deviations) - 1, 1), self._bootstrap_variance())
        return self._describe(
            interval(self.value, variance, self.size, (deviations.min(), deviations.max()), self.limits)
        )

    def test(self) -> Difference:
        """Test a difference that `minus` gave."""
        folds = self.folds[:, self.members]
        return Difference.of(self._pseudovalues(), folds, self.size, self.limits, self._bootstrap_variance())

    def tested(self, alpha: float = ALPHA) -> Figures:
        """Give a difference's value and p-value, and its interval at the level `alpha`."""
        if not np.isfinite(self.value):
            return self.figures() | {"p": 1.0}
        test = self.test()
        return self._describe(test.interval(alpha)) | {"value": test.value, "p": test.p()}

    def _describe(self, ends: tuple[float, float]) -> Figures:
        low, high = (float(end) if np.isfinite(end) else None for end in ends)
        figures, by_fold = {"value": self.value, "low": low, "high": high}, _finite(self.by_fold)
        if len(by_fold) > 1:
            figures |= {"fold_mean": float(by_fold.mean()), "fold_sd": float(by_fold.std(ddof=1))}
        return figures

    def _pseudovalues(self) -> np.ndarray:
        """Give repeats × members values whose mean is the metric. For a plain mean they are the patients' own."""
        influence = self.influence[:, self.members]
        return self.values[:, None] + (influence.shape[1] - 1) * (influence - influence.mean(axis=1, keepdims=True))

    def _bootstrap_variance(self) -> float:
        resampled = _finite(self.resampled)
        return float(resampled.var()) if resampled.size else 0.0


def jackknife(outcomes: Outcomes, metrics: Metrics, ranges: Ranges | None = None) -> dict[str, Samples]:
    """Compute the metrics on everyone, without each patient, on each patient alone, and on each fold."""
    _, first_cases, patient_of = np.unique(outcomes.patients, return_index=True, return_inverse=True)
    count, ranges = len(first_cases), ranges or {}

    def weights(fold: np.ndarray) -> Iterator[np.ndarray]:
        # Row 0 has everyone. Then come the rows without each patient, of each patient alone, and of each fold.
        folds = np.unique(fold)
        for rows in np.array_split(np.arange(1 + 2 * count + len(folds)), 1 + 2 * count // BLOCK):
            block = np.where(rows[:, None] <= count, patient_of != rows[:, None] - 1, False)
            block |= patient_of == rows[:, None] - 1 - count
            yield (block | (np.searchsorted(folds, fold) == rows[:, None] - 1 - 2 * count)).astype(float)

    repeats = [_in_blocks(metrics, *each) for each in zip(outcomes.repeats, map(weights, outcomes.folds), strict=True)]
    resampled = _bootstrap(outcomes, metrics, patient_of) if repeats[0].keys() - ranges.keys() else {}
    folds = np.array([fold[first_cases] for fold in outcomes.folds], int)
    samples = {}
    for name in repeats[0]:
        rows = np.array([repeat[name][: 1 + 2 * count] for repeat in repeats], float)
        influence, alone = rows[:, :1] - rows[:, 1 : 1 + count], rows[:, 1 + count :]
        members = np.isfinite(alone) | (np.abs(influence) > TINY)
        members |= ~members.any(axis=1, keepdims=True)
        limits = ranges.get(name) or _guess_range(rows)
        size = limits.count(outcomes.repeats[0], outcomes.patients) if limits.count else members.sum(axis=1).mean()
        if not limits.count and not np.isfinite(influence).all():  # The metric hangs on a single patient.
            size = 1
        samples[name] = Samples(
            rows[:, 0],
            np.where(np.isfinite(influence), influence, 0),
            folds,
            members.any(axis=0),
            float(size),
            limits,
            np.concatenate([repeat[name][1 + 2 * count :] for repeat in repeats]),
            np.array([]) if name in ranges else resampled[name],
        )
    return samples


def estimate(outcomes: Outcomes, metrics: Metrics, ranges: Ranges | None = None) -> dict[str, Figures]:
    return {name: samples.figures() for name, samples in jackknife(outcomes, metrics, ranges).items()}


def subtract(first: Outcomes, second: Outcomes, metrics: Metrics, ranges: Ranges | None = None) -> dict[str, Samples]:
    """Give `first` minus `second` in each metric. Both have the same cases, folds and repeats."""
    one, other = jackknife(first, metrics, ranges), jackknife(second, metrics, ranges)
    return {name: one[name].minus(other[name]) for name in one}


def compare(first: Outcomes, second: Outcomes, metrics: Metrics, ranges: Ranges | None = None) -> dict[str, Figures]:
    """Test `first` minus `second`. A difference's interval leaves out zero exactly when its `p` is under `ALPHA`."""
    return {name: difference.tested() for name, difference in subtract(first, second, metrics, ranges).items()}


def ratio(numerator: Samples, denominator: Samples) -> Figures | None:
    """Divide two differences, with Fieller's interval: the ratios that the test allows. None if that has no end."""
    value = numerator.value / denominator.value

    def excess(times: float) -> float:
        test = numerator.minus(denominator, times).test()
        return abs(test.value) - test.half_width()

    far = 100 * (1 + abs(value))
    if not (excess(value - far) > 0 and excess(value + far) > 0):
        return None
    low, high = (scipy.optimize.brentq(excess, value, value + side * far) for side in (-1, 1))
    return {"value": value, "low": low, "high": high}


def _in_blocks(metrics: Metrics, results: Results, blocks: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    with np.errstate(divide="ignore", invalid="ignore"):  # Many metrics have no value for one patient alone.
        parts = [metrics(results, block) for block in blocks]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _bootstrap(outcomes: Outcomes, metrics: Metrics, patient_of: np.ndarray) -> dict[str, np.ndarray]:
    """Resample the patients. The resamples depend only on their number, so arms on the same patients are paired."""
    count = patient_of.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    repeats = [_in_blocks(metrics, results, [draws[:, patient_of].astype(float)]) for results in outcomes.repeats]
    return {name: np.mean([repeat[name] for repeat in repeats], axis=0) for name in repeats[0]}


def _guess_range(rows: np.ndarray) -> MetricRange:
    """Take a metric of unknown range for a proportion if every patient's own value is 0 or 1."""
    alone = _finite(rows[:, 1 + rows.shape[1] // 2 :])
    return PROPORTION if np.isin(alone if alone.size else _finite(rows), (0, 1)).all() else UNBOUNDED


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]
