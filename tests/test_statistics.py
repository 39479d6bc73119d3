"""Metrics and tests against independent implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from statsmodels.stats.multitest import multipletests

from locum.evidence.calibration import fit_calibration
from locum.evidence.classification import auc, average_precision, youden_threshold
from locum.evidence.estimates import Outcomes, estimate
from locum.evidence.significance import delong_p, holm

seeds = st.integers(0, 10_000)


def scored_cases(seed, count=40):
    random = np.random.default_rng(seed)
    truth = random.permutation(count) < random.integers(3, count - 3)
    return truth, *(np.round(truth * gain + random.normal(size=count), 1) for gain in (1, 0.5))


@given(seeds)
def test_weighted_ranking_metrics_match_scikit_learn(seed):
    truth, score, _ = scored_cases(seed)
    weights = np.random.default_rng(seed).integers(0, 4, (3, len(truth))).astype(float)
    weights[:, [truth.argmax(), truth.argmin()]] = 1
    for ours, theirs in ((auc, metrics.roc_auc_score), (average_precision, metrics.average_precision_score)):
        expected = [theirs(truth, score, sample_weight=row) for row in weights]
        assert ours(truth, score, weights) == pytest.approx(expected)


@given(seeds)
def test_the_threshold_has_the_best_youden_index(seed):
    truth, score, _ = scored_cases(seed)
    called = score >= youden_threshold(truth, score)
    false, true, _ = metrics.roc_curve(truth, score, drop_intermediate=False)
    assert called[truth].mean() - called[~truth].mean() == pytest.approx((true - false)[1:-1].max())


@given(seeds)
def test_delong_matches_the_definition_over_all_pairs(seed):
    truth, first, second = scored_cases(seed)
    wins = np.array([(np.sign(s[truth][:, None] - s[~truth][None]) + 1) / 2 for s in (first, second)])
    covariance = np.cov(wins.mean(axis=2)) / truth.sum() + np.cov(wins.mean(axis=1)) / (~truth).sum()
    contrast = np.array([1, -1])
    chi_square = (contrast @ wins.mean(axis=(1, 2))) ** 2 / (contrast @ covariance @ contrast)
    assert delong_p(truth, first, second) == pytest.approx(stats.chi2.sf(chi_square, 1))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_matches_statsmodels(p_values):
    assert holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_calibration_recovers_the_true_probabilities():
    random = np.random.default_rng(0)
    margin = random.normal(0, 4, 20_000)
    labels = (random.random(len(margin)) < expit(0.4 * margin - 1)).astype(int)
    scale, bias = fit_calibration(np.c_[np.zeros_like(margin), margin], labels)
    assert (scale, bias[1] - bias[0]) == pytest.approx((0.4, -1), abs=0.05)


def test_calibration_stays_modest_on_few_separated_cases_and_never_reverses():
    logits = np.c_[np.zeros(6), [-9, -8, -7, 7, 8, 9]]
    scale, bias = fit_calibration(logits, np.array([0, 0, 0, 1, 1, 1]))
    assert 0.7 < expit(9 * scale + bias[1] - bias[0]) < 0.9
    assert fit_calibration(logits, np.array([1, 1, 1, 0, 0, 0]))[0] > 0


def test_intervals_resample_patients_so_repeated_cases_do_not_narrow_them():
    truth, score, _ = scored_cases(0)

    def interval(copies):
        results = {"truth": np.tile(truth, copies), "score": np.tile(score, copies)}
        outcomes = Outcomes(np.tile(np.arange(40), copies), [results], [np.zeros(40 * copies)])
        return estimate(outcomes, lambda each, weights: {"auc": auc(each["truth"], each["score"], weights)})["auc"]

    assert interval(5) == pytest.approx(interval(1))
    assert interval(1)["low"] < metrics.roc_auc_score(truth, score) < interval(1)["high"]
