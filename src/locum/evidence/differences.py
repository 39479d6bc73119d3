"""The test of a difference between two arms: a paired t-test that counts both patients and trainings as chance.

It asks whether one arm does better than the other when both are trained on this cohort, on average over new patients
like these and over the randomness of training. The variance is Obuchowski and Rockette's for reader studies, with
trainings in the place of readers. With one repeat of equal folds it is that of the paired t-test over folds.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy.special import stdtrit

from locum.evidence.intervals import ALPHA, MetricRange

POWER = 0.8
MAX_REPEATS = 20  # More than this is not worth advising.
LEAST_TRAINING_SHARE = 0.15  # The least variance of a training, as a share of a patient's, in weighting folds.
MIN_P = 1e-12
TINY = 1e-10  # A smaller difference is a rounding error.


@dataclass(frozen=True)
class Difference:
    """A difference between two arms, with the parts of its variance. Its p-value is the inverse of its interval."""

    value: float
    limit: float  # The largest difference that the metric allows.
    size: float  # The number of patients that it rests on.
    of_patients: float  # The variance if the networks were fixed.
    of_trainings: float = 0  # The variance that the spread between trainings shows.
    training_df: float = 0  # Its degrees of freedom. With none, each arm was trained once.
    shared: float = 0  # The variance that all repeats share, because they test the same patients.
    unseen: float = 0  # The part of `shared` that the spread between trainings does not show.
    repeats: int = 1
    folds: float = 1

    @classmethod
    def of(
        cls, pseudovalues: np.ndarray, folds: np.ndarray, size: float, limits: MetricRange, least_variance: float = 0
    ) -> "Difference":
        """Split the variance of the mean of jackknife `pseudovalues`. They and their `folds` are repeats × patients."""
        repeats, count = pseudovalues.shape
        value = float(pseudovalues.mean())
        value = value if abs(value) > TINY else 0.0
        if min(size, count) < 2:
            return cls(value, limits.width, 1, np.inf)
        centred = pseudovalues - pseudovalues.mean(axis=1, keepdims=True)
        covariance = centred @ centred.T / (count * (count - 1))
        # A few patients can agree by chance, and then show no variance. So two more are imagined, who differ in
        # opposite ways: by one event as in Bonett and Price's interval, or else by as much as the mean does.
        apart = limits.step or abs(value)
        if not apart and covariance.mean() < TINY**2 and np.isfinite(limits.width):
            apart = limits.width
        of_patients = max(float(covariance.mean()), least_variance) + 2 * (apart / size) ** 2
        difference = cls(value, limits.width, size, of_patients, repeats=repeats)

        trainings = np.unique(folds + (folds.max() + 1) * np.arange(repeats)[:, None], return_inverse=True)[1].ravel()
        if (total := int(trainings.max()) + 1) == 1:
            return difference
        shared = of_patients
        if repeats > 1:
            shared = max(0.0, float(covariance.sum() - covariance.trace()) / (repeats * (repeats - 1)))
        if repeats > 1 and (folds == folds[0]).all():
            variance, df, unseen = *_between_repeats(pseudovalues.ravel(), trainings, repeats), shared
        else:
            variance, df = _between_folds(pseudovalues.ravel(), trainings), total - 1
            unseen = shared * (1 - (total / repeats - 1) / df)
        return replace(
            difference, of_trainings=variance, training_df=df, shared=shared, unseen=unseen, folds=total / repeats
        )

    def half_width(self, alpha: float = ALPHA) -> float:
        """Give half the interval's width, which is never less than the patients alone would give.

        Each part of the variance has its own t quantile (Banerjee 1961). Satterthwaite's pooled degrees of freedom
        raise too many false alarms with two or three trainings.
        """
        if self.size < 2:
            return np.inf
        by_patients = stdtrit(self.size - 1, alpha / 2) ** 2
        by_trainings = stdtrit(self.training_df, alpha / 2) ** 2 if self.training_df else 0
        both = by_trainings * self.of_trainings + by_patients * self.unseen
        return float(np.sqrt(max(both, by_patients * self.of_patients)))

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        half = self.half_width(alpha)
        return max(self.value - half, -self.limit), min(self.value + half, self.limit)

    def p(self) -> float:
        """Give the two-sided p-value: the level at which the interval just reaches zero."""
        if not self.value or self.size < 2:
            return 1.0

        def excess(log_p: float) -> float:
            return self.half_width(np.exp(log_p)) - abs(self.value)

        if excess(np.log(MIN_P)) <= 0:
            return MIN_P
        return float(np.exp(scipy.optimize.brentq(excess, np.log(MIN_P), 0, xtol=1e-10)))

    def detectable(self) -> float:
        """Give roughly the smallest gain that a study like this one would show with `POWER`."""
        return self.half_width() + self.half_width(2 * (1 - POWER))

    def repeats_needed(self, threshold: float = 0) -> int | None:
        """Give the number of repeats that would probably move the interval clear of `threshold`, if any would."""
        gap = abs(self.value - threshold)
        if not self.training_df or gap > self.half_width():
            return None
        # One repeat cannot tell how much of the patients' variance would average out, so none is assumed to.
        noise = max(0.0, self.of_trainings + self.unseen - self.shared) * self.repeats
        widths = {
            repeats: replace(
                self, of_trainings=noise / repeats, training_df=self.folds * (repeats - 1), unseen=self.shared
            ).half_width()
            for repeats in range(self.repeats + 1, MAX_REPEATS + 1)
        }
        if not widths or widths[MAX_REPEATS] >= gap:
            return None
        # The difference will drift as repeats are added, so half of the room that they can make is kept in hand.
        return next(repeats for repeats, width in widths.items() if width <= (gap + widths[MAX_REPEATS]) / 2)


def _between_repeats(values: np.ndarray, trainings: np.ndarray, repeats: int) -> tuple[float, float]:
    """Give the variance and its degrees of freedom where every repeat has the same folds, or the same test set."""
    sizes = np.bincount(trainings).reshape(repeats, -1)
    means = np.bincount(trainings, values).reshape(repeats, -1) / sizes
    weights = (sizes[0] / sizes[0].sum()) ** 2
    variance = weights @ means.var(axis=0, ddof=1) / repeats
    return float(variance), (repeats - 1) * float(weights.sum() ** 2 / (weights**2).sum())


def _between_folds(values: np.ndarray, trainings: np.ndarray) -> float:
    """Give the variance of the pooled mean from the spread of the folds' means, which is s²/K for K equal folds.

    Unequal folds are weighted as in Hartung and Knapp's meta-analysis, so that a tiny one cannot drown the rest.
    """
    sizes = np.bincount(trainings)
    means = np.bincount(trainings, values) / sizes
    shares, df = sizes / sizes.sum(), len(sizes) - 1
    within = ((values - means[trainings]) ** 2).sum() / max(len(values) - len(sizes), 1)
    between = (shares @ (means - values.mean()) ** 2 - df * within / len(values)) / (1 - shares @ shares)
    # So few folds often hide the noise of training, and the largest one would then be trusted too far.
    expected = max(between, LEAST_TRAINING_SHARE * within, TINY**2) + within / sizes
    scatter = ((means - np.average(means, weights=1 / expected)) ** 2 / expected).sum() / df
    return float(scatter * (shares**2 @ expected))
