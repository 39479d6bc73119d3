"""Compares the arms, reaches the verdict, and chooses the arm that becomes the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from locum.evidence.estimates import Outcomes, bootstrap, compare
from locum.evidence.significance import holm
from locum.evidence.verdict import Verdict, direction, judge
from locum.study.study import Study
from locum.tasks.contract import Json
from locum.tasks.stages import Arm

# The verdict needs both of these to be significant, so they need no correction for being two.
OVER_BASELINE = "student - baseline"
OVER_CONTROL = "student - control"
ONE_TRAINING = " Each arm was trained once, so the test does not see the randomness of training. --repeats 3 would."


def compare_arms(study: Study, outcomes: Mapping[Arm, Outcomes]) -> dict[str, Json]:
    """Compare the student with the control, and each arm with its base arm or the baseline, on their shared cases."""
    arms, scorer = {arm.name: arm for arm in outcomes}, study.scorer()
    pairs = [("student", "baseline"), ("student", "control")]
    for name, arm in arms.items():
        if name not in ("student", "baseline"):
            pairs.append((name, arm.variant_of.name if arm.variant_of else arm.ablation_of or "baseline"))
    comparisons = {}
    for names in pairs:
        if not (shared := _on_shared_cases(study, outcomes, names)):
            continue
        first, second = shared
        figures = compare(first, second, scorer.metrics, study.splits.folds)
        if len(first.repeats) == 1 and len(set(first.patients)) == len(first.patients):
            figures[scorer.main_metric] |= scorer.independent_tests(first.repeats[0], second.repeats[0])
        comparisons[" - ".join(names)] = figures

    ablations = [figures for name, figures in comparisons.items() if name not in (OVER_BASELINE, OVER_CONTROL)]
    for metric in scorer.metric_names if ablations else []:
        for figures, adjusted in zip(ablations, holm([each[metric]["p"] for each in ablations]), strict=True):
            figures[metric] |= {"p_unadjusted": figures[metric]["p"], "p": adjusted}
    return comparisons


def lead_recovered(study: Study, outcomes: Mapping[Arm, Outcomes], comparisons: Mapping[str, Json]) -> Json | None:
    """Estimate (student − baseline) / (teacher − baseline), if the teacher has been shown to lead."""
    scorer = study.scorer()
    shared = _on_shared_cases(study, outcomes, ("student", "teacher", "baseline"))
    if not shared or direction(comparisons["teacher - baseline"][scorer.main_metric]) <= 0:
        return None
    student, teacher, baseline = (bootstrap(each, scorer.metrics)[scorer.main_metric] for each in shared)
    return ((student - baseline) / (teacher - baseline)).figures()


def _on_shared_cases(study: Study, outcomes: Mapping[Arm, Outcomes], names: Sequence[str]) -> list[Outcomes]:
    """Give these arms' outcomes on the rows that all were tested on, or nothing if one of them was not trained."""
    arms = [arm for name in names for arm in outcomes if arm.name == name]
    places = [{case.row: index for index, case in enumerate(study.cohorts[arm.cohort])} for arm in arms]
    if len(arms) < len(names) or not (rows := [row for row in places[0] if all(row in each for each in places)]):
        return []
    return [outcomes[arm].take(np.array([each[row] for row in rows])) for arm, each in zip(arms, places, strict=True)]


def reach_verdict(study: Study, comparisons: Mapping[str, Json]) -> Verdict:
    """Say whether the teacher helped, or why that was not tested."""
    scorer, offered = study.scorer(), [arm.name for arm in study.experiment.arms]
    main = {name: figures[scorer.main_metric] for name, figures in comparisons.items()}
    name, helper = scorer.metric_names[scorer.main_metric], study.task.helper
    if OVER_BASELINE in main and main[OVER_BASELINE]["value"] is None:
        why = f"{name} cannot be measured on these cases. Test the model with locum evaluate, on cases with answers."
        return Verdict("not tested", f"The {helper} was not tested", why)
    if OVER_BASELINE in main:
        needs_control = "control" in offered
        verdict = judge(name, main[OVER_BASELINE], main.get(OVER_CONTROL), needs_control=needs_control, helper=helper)
        caveat = ONE_TRAINING if len(study.splits.all) == 1 else ""
        return replace(verdict, explanation=verdict.explanation + caveat)
    if not study.splits.tests:
        why = "Every case was trained on, so there is no cross-validated figure. Test the model with locum evaluate."
        return Verdict("not tested", "Nothing was tested", why)
    if "student" not in offered:
        return Verdict("not tested", "No teacher to test", "The study had no teacher. Its figures are cross-validated.")
    return Verdict("not tested", f"The {helper} was not tested", "That needs both the student and the baseline arm.")


def choose_model(study: Study, comparisons: Mapping[str, Json]) -> tuple[Arm, str]:
    """Give the arm to save, and the reason. Of the student and the baseline, it is the one with the better figure."""
    candidates = [arm for name in ("student", "baseline") for arm in study.arms if arm.name == name]
    candidates += sorted(study.arms, key=lambda arm: arm.name == "teacher")
    difference = comparisons.get(OVER_BASELINE, {}).get(study.scorer().main_metric, {}).get("value")
    if difference is None:
        return candidates[0], ""
    better, other = candidates[:2] if difference >= 0 else candidates[1::-1]
    how = "better than" if difference else "as well as"
    return better, f"It did {how} the {other.name} on the test cases. That choice flatters its figures slightly."
