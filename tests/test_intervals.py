"""The intervals and the test of a difference, against independent answers and in simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from locum.evidence import estimates
from locum.evidence.classification import auc, weighted_mean
from locum.evidence.estimates import Outcomes, compare, estimate, jackknife, ratio, subtract
from locum.evidence.intervals import AMOUNT, COUNT, PROPORTION, SCORE, UNBOUNDED, auc_range

seeds = st.integers(0, 10_000)


def mean(results, weights):
    return {"m": weighted_mean(np.nan_to_num(results["x"]), weights * np.isfinite(results["x"]))}


def arm(values, folds=0):
    """`values` and `folds` are repeats × patients."""
    values = np.atleast_2d(values).astype(float)
    return Outcomes(np.arange(values.shape[1]), [{"x": x} for x in values], list(np.broadcast_to(folds, values.shape)))


def ends(figure):
    return figure["low"], figure["high"]


def gain(values, folds=0, limits=UNBOUNDED):
    return subtract(arm(values, folds), arm(0 * np.array(values), folds), mean, {"m": limits})["m"]


@pytest.mark.parametrize(("hits", "count"), [(10, 10), (0, 7), (18, 19), (30, 75), (1, 1)])
@pytest.mark.parametrize("ranges", [{"m": PROPORTION}, None])
def test_a_proportion_has_clopper_and_pearsons_interval_over_the_patients_who_count(hits, count, ranges):
    values = np.r_[np.arange(count) < hits, np.full(40, np.nan)]
    figure = estimate(arm(values), mean, ranges)["m"]
    assert ends(figure) == pytest.approx(proportion_confint(hits, count, method="beta"))


def test_no_interval_collapses():
    truth = np.arange(88) < 19
    ranges = {"m": auc_range(lambda results: truth)}

    def area(results, weights):
        return {"m": auc(truth, results["x"], weights)}

    assert 0.85 < estimate(arm(truth), area, ranges)["m"]["low"] < 0.95
    assert compare(arm(truth), arm(truth), area, ranges)["m"]["low"] < -0.05
    assert estimate(arm(np.zeros(20)), mean, {"m": COUNT})["m"]["high"] == pytest.approx(3 / 20, rel=0.1)
    assert compare(arm(np.ones(10)), arm(np.ones(10)), mean, {"m": PROPORTION})["m"]["low"] < -0.25
    assert estimate(arm([3.5]), mean, {"m": AMOUNT})["m"] == {"value": 3.5, "low": 0, "high": None}


@pytest.mark.parametrize(
    ("limits", "truth", "draw"),
    [
        (SCORE, 0.855, lambda random: random.beta(45, 5, 19) * (random.random(19) > 0.05)),
        (AMOUNT, np.exp(0.5), lambda random: random.lognormal(size=19)),
    ],
)
def test_skewed_means_are_covered(limits, truth, draw):
    random = np.random.default_rng(0)
    low, high = np.array([ends(estimate(arm(draw(random)), mean, {"m": limits})["m"]) for _ in range(1000)]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93


def test_a_median_of_another_packages_task_is_covered():
    def median(results, weights):
        order = np.argsort(results["x"])
        below = weights[:, order].cumsum(axis=1)
        return {"m": results["x"][order][(below >= below[:, -1:] / 2).argmax(axis=1)]}

    random = np.random.default_rng(0)
    low, high = np.array([ends(estimate(arm(random.normal(size=41)), median)["m"]) for _ in range(200)]).T
    assert np.mean((low <= 0) & (high >= 0)) >= 0.93


def test_a_large_cohort_is_taken_in_blocks_with_the_same_answer(monkeypatch):
    outcomes = arm(np.random.default_rng(0).random(50), np.arange(50) % 3)
    whole = estimate(outcomes, mean)["m"]
    monkeypatch.setattr(estimates, "BLOCK", 7)
    assert estimate(outcomes, mean)["m"] == pytest.approx(whole)


@given(seeds, st.integers(2, 10))
def test_one_repeat_of_equal_folds_has_the_paired_t_test_over_folds(seed, count):
    random, folds = np.random.default_rng(seed), np.arange(40 * count) % count
    values = 0.3 + np.linspace(-0.5, 0.5, count)[folds] + random.normal(0, 0.1, len(folds))
    expected, figure = stats.ttest_1samp(values.reshape(-1, count).mean(axis=0), 0), gain(values, folds).tested()
    assert (figure["p"], *ends(figure)) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_folds_that_agree_by_chance_cannot_beat_the_patients_own_test():
    values = 0.02 + np.repeat(np.random.default_rng(0).normal(0, 0.2, 40), 5)
    assert gain(values, np.arange(200) % 5).tested()["p"] == pytest.approx(
        stats.ttest_1samp(values, 0).pvalue, rel=0.05
    )


def test_repeats_on_a_test_set_have_the_variance_of_a_two_way_anova():
    random = np.random.default_rng(0)
    values = random.normal(size=(4, 1)) + random.normal(size=30) + random.normal(size=(4, 30))
    residual = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    squares = 30 * values.mean(axis=1).var(ddof=1), 4 * values.mean(axis=0).var(ddof=1), (residual**2).sum() / (3 * 29)
    test = gain(values).test()
    assert test.of_trainings + test.unseen == pytest.approx((squares[0] + squares[1] - squares[2]) / 120)
    assert test.training_df == 3


@given(seeds, st.integers(1, 30), st.integers(1, 4), st.integers(1, 3), st.sampled_from([UNBOUNDED, PROPORTION]))
def test_the_interval_leaves_out_zero_exactly_when_p_is_significant(seed, patients, folds, repeats, limits):
    random, shape = np.random.default_rng(seed), (repeats, patients)
    values = random.normal(0.5, 1, shape) if limits is UNBOUNDED else random.random(shape) < 0.5
    test = gain(values, random.integers(folds, size=shape), limits).test()
    low, high = test.interval()
    assert (test.p() < 0.05) != (low <= 0 <= high)
    assert high - low <= 2 * limits.width


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("patients", [2, 3, 4])
def test_so_few_patients_show_nothing_however_well_they_agree(patients, repeats):
    assert gain(np.full((repeats, patients), 0.4)).tested()["p"] > 0.05


@pytest.mark.parametrize(
    ("sizes", "repeats", "training_sd"),
    [((6,), 1, 0), ((6,), 3, 0.1), ((40, 20, 10, 4, 1), 1, 0.1), ((60, 15), 3, 0.05)],
)
def test_false_alarms_stay_near_one_in_twenty(sizes, repeats, training_sd):
    random, folds = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)

    def alarms():
        trainings = random.normal(0, training_sd, (repeats, len(sizes)))[:, folds]
        test = gain(random.normal(0, 0.19, len(folds)) + trainings, folds).test()
        return abs(test.value) > test.half_width()

    assert stats.binomtest(sum(alarms() for _ in range(500)), 500, 0.05, "greater").pvalue > 0.01


def test_repeats_are_advised_only_where_training_is_in_the_way():
    folds, patients = np.arange(75) % 5, np.repeat(np.linspace(-0.2, 0.2, 15), 5)
    trainings = np.linspace(-0.15, 0.15, 5)[folds]
    assert 2 <= gain(0.08 + patients + trainings, folds).test().repeats_needed() <= 8
    assert gain(0.01 + patients + trainings, folds).test().repeats_needed() is None
    assert gain(0.5 + patients + trainings, folds).test().repeats_needed() is None


def test_a_ratio_has_fiellers_interval():
    random = np.random.default_rng(0)
    below = random.normal(0.3, 0.3, 60)
    above = 0.4 * below + random.normal(0, 0.1, 60)
    figure = ratio(*(jackknife(arm(each), mean, {"m": UNBOUNDED})["m"] for each in (above, below)))
    assert [stats.ttest_1samp(above - end * below, 0).pvalue for end in ends(figure)] == pytest.approx(
        [0.05] * 2, abs=0.002
    )
    assert ratio(gain(above), gain(below - 0.99 * below.mean())) is None
