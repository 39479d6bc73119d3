"""Confidence intervals of one arm's metric, which stay honest with few patients and near the metric's limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, stdtrit

ALPHA = 0.05
# With no limit to go by, the next patient may lie further out than any so far: twice as far with this many patients.
FEW = 10


@dataclass(frozen=True)
class MetricRange:
    """The values that a metric can take, which its interval must know.

    Attributes:
        step: For a metric that counts events, how much one event changes a patient's own value. Otherwise 0.
        count: Takes the results and each case's patient, and gives the number of patients that the metric rests on.
            Only a metric that no single patient has a value of, such as an AUC, needs it.
        reach: How far towards a limit one more patient is taken to lie, as a share of the way. Few patients add to it.
    """

    low: float = -np.inf
    high: float = np.inf
    step: float = 0
    count: Callable[[Mapping[str, np.ndarray], np.ndarray], float] | None = None
    reach: float = 1

    @property
    def width(self) -> float:
        return self.high - self.low


PROPORTION = MetricRange(0, 1, step=1)  # A share of events, such as a sensitivity.
SCORE = MetricRange(0, 1)  # A mean of values from 0 to 1, such as Dice.
COUNT = MetricRange(0, step=1)  # A mean number of events, such as false positives.
AMOUNT = MetricRange(0)  # A mean distance, volume or error.
CORRELATION = MetricRange(-1, 1)
UNBOUNDED = MetricRange()


def smallest_group(groups: np.ndarray, patients: np.ndarray) -> int:
    """Count the patients of the group that has fewest. Both arrays have a value for each case."""
    return min(len(set(patients[groups == group])) for group in np.unique(groups))


def auc_range(labels: Callable[[Mapping[str, np.ndarray]], np.ndarray]) -> MetricRange:
    """Give the range of an AUC, from a function that takes the cases' classes out of the results.

    A patient whom the model fails on is ranked by chance, and so lies halfway to the limit.
    """
    return MetricRange(0, 1, count=lambda results, patients: smallest_group(labels(results), patients), reach=0.5)


def interval(
    value: float, variance: float, size: float, extremes: tuple[float, float], limits: MetricRange
) -> tuple[float, float]:
    """Give a metric's 95% interval. Each end allows for one more patient, who lies as far out as is possible.

    Between two limits, an end is a quantile of the beta distribution with the mean and variance that the Bayesian
    bootstrap has once that patient is added (Gaffke's bound, by moments). For a proportion of independent cases this
    is exactly Clopper and Pearson's interval. With no limit it is a t interval, and the patient lies beyond the
    furthest so far.

    Args:
        variance: The variance of `value` over samples of patients.
        size: The number of patients that the metric rests on.
        extremes: How far the lowest and the highest patient lie from `value`.
    """
    if size < 2 and not np.isfinite(limits.width):
        return limits.low, limits.high

    def end(limit: float, extreme: float, level: float) -> float:
        if np.isfinite(limits.width):
            limit = value + min(1, limits.reach + 1 / size) * (limit - value)
        else:
            reach = np.copysign(max((1 + FEW / size) * abs(extreme), limits.step), level - 0.5)
            limit = np.clip(value + reach, limits.low, limits.high)
        mean = (size * value + limit) / (size + 1)
        spread = size / (size + 1) * (variance * (size - 1) + (value - limit) ** 2 / (size + 1))
        if not np.isfinite(limits.width):
            return float(np.clip(mean + stdtrit(size - 1, level) * np.sqrt(spread / size), limits.low, limits.high))
        share = (mean - limits.low) / limits.width
        if not 1e-12 < share < 1 - 1e-12:
            return limit
        total = max(share * (1 - share) * limits.width**2 * (size + 2) / spread - 1, 1)
        return limits.low + limits.width * float(betaincinv(share * total, (1 - share) * total, level))

    low, high = end(limits.low, extremes[0], ALPHA / 2), end(limits.high, extremes[1], 1 - ALPHA / 2)
    return min(low, value), max(high, value)
