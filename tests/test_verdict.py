"""The verdict finds real differences, and seldom any other."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from helpers import QUICK

from locum.evidence.classification import auc
from locum.evidence.estimates import Outcomes, compare
from locum.evidence.intervals import auc_range
from locum.evidence.verdict import judge
from locum.progress import Progress
from locum.study.budget import make_budget
from locum.study.comparisons import choose_model
from locum.study.crossvalidation import collect, cross_fit, train_arms
from locum.study.run import open_study, prepare_study
from locum.tasks.classify.config import ClassifySettings

TRUTH = np.arange(88) < 19
FOLD = np.arange(88) % 5
RANGES = {"auc": auc_range(lambda results: TRUTH)}


def only_auc(results, weights):
    return {"auc": auc(TRUTH, results["score"], weights)}


def simulated_verdict(random, student=1.5, baseline=1.5, control=1.5):
    """The arms share each patient's difficulty, and each fold's network is a little better or worse by chance."""
    difficulty = random.normal(size=len(TRUTH))

    def arm(skill):
        score = TRUTH * (skill + random.normal(0, 0.3, 5))[FOLD] + difficulty + random.normal(0, 0.6, len(TRUTH))
        return Outcomes(np.arange(len(TRUTH)), [{"score": score}], [FOLD])

    ours = arm(student)
    return judge("AUC", *(compare(ours, arm(skill), only_auc, RANGES)["auc"] for skill in (baseline, control)))


def test_equal_arms_are_told_apart_at_most_one_time_in_twenty():
    random = np.random.default_rng(0)
    outcomes = [simulated_verdict(random).outcome for _ in range(400)]
    assert np.isin(outcomes, ["helped", "hurt"]).mean() <= 0.05


@pytest.mark.parametrize(
    ("skills", "outcome"),
    [((5, -0.5, -0.5), "helped"), ((-0.5, 5, 5), "hurt"), ((5, -0.5, 5), "no difference shown")],
)
def test_large_differences_are_found_and_the_control_must_be_beaten(skills, outcome):
    random = np.random.default_rng(0)
    assert np.mean([simulated_verdict(random, *skills).outcome == outcome for _ in range(20)]) >= 0.8


def test_nothing_is_credited_to_the_teacher_without_a_control():
    gain = {"value": 0.2, "low": 0.1, "high": 0.3, "p": 0.001, "detectable": 0.1}
    verdict = judge("AUC", gain, None)
    assert verdict.outcome == "no difference shown"
    assert "no control was trained" in verdict.explanation


def test_arms_that_differ_only_in_seed_are_told_apart_at_most_one_time_in_twenty(phantoms, tmp_path):
    given = QUICK | {"table": phantoms / "mri.csv", "out": tmp_path / "run", "folds": 5, "steps": 15}
    study = open_study("classify", ClassifySettings.gather(given), Progress())
    prepare_study(study, 0, Progress())
    arms = []
    for seed in range(12):
        reseeded = replace(
            study, settings=study.settings.model_copy(update={"seed": seed, "out": tmp_path / str(seed)})
        )
        reseeded.work.mkdir(parents=True)
        train_arms(reseeded, make_budget(reseeded, 0, Progress()), Progress())
        trained, _ = collect(reseeded)
        arms.append(cross_fit(reseeded, study.arms[0], trained))
    differences = [
        compare(*pair, study.scorer().metrics, study.scorer().ranges())["auc"] for pair in combinations(arms, 2)
    ]
    assert np.std([each["value"] for each in differences]) > 0.01
    # The baseline doubles as the control, which makes "helped" as easy to reach as it can be.
    assert np.mean([judge("AUC", each, each).outcome != "no difference shown" for each in differences]) <= 0.05


@pytest.mark.parametrize(
    ("value", "p", "saved"), [(-0.2, 0.01, "baseline"), (-0.2, 0.2, "baseline"), (0.2, 0.01, "student")]
)
def test_the_better_arm_is_saved_whether_or_not_the_gap_is_significant(taught, tmp_path, value, p, saved):
    study = open_study("classify", ClassifySettings.gather(taught | {"out": tmp_path}), Progress())
    assert choose_model(study, {"student - baseline": {"auc": {"value": value, "p": p}}})[0].name == saved
