"""Compares the arms, reaches the verdict, and chooses the arm that becomes the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from locum.errors import InputError
from locum.evidence.estimates import Figures, Outcomes, jackknife, ratio, subtract
from locum.evidence.intervals import ALPHA, UNBOUNDED
from locum.evidence.significance import holm
from locum.evidence.verdict import (
    Verdict,
    describe_difference,
    describe_margin,
    direction,
    figure_verdict,
    is_within,
    judge,
)
from locum.study.study import Study
from locum.tasks.contract import Json, Scorer
from locum.tasks.stages import Arm

# The verdict needs both of these to be significant, so they need no correction for being two.
OVER_BASELINE = "student - baseline"
OVER_CONTROL = "student - control"
UNDER_TEACHER = "student - teacher"  # It is a question of its own, which only a margin asks.
ONE_TRAINING = (
    " Each arm was trained once, so this holds for these networks, and another seed may give another result."
    " --repeats 3 would test the method."
)


def require_usable_margin(scorer: Scorer, margin: float | None) -> None:
    if margin is None:
        return
    if not margin > 0:
        raise InputError(f"--margin {margin:g}: give the acceptable loss as a positive number, such as 0.05.")
    limits, name = scorer.ranges().get(scorer.main_metric, UNBOUNDED), scorer.metric_names[scorer.main_metric]
    if margin >= limits.width:
        raise InputError(
            f"--margin {margin:g}: {name} runs from {limits.low:g} to {limits.high:g}, so any loss would"
            " be acceptable. Give the margin on that scale, such as 0.05 for five points."
        )


def compare_arms(study: Study, outcomes: Mapping[Arm, Outcomes]) -> dict[str, Json]:
    """Compare the student with the control, and each arm with its base arm or the baseline, on their shared cases."""
    margin, pairs = study.settings.margin, [("student", "baseline"), ("student", "control")]
    pairs += [("student", "teacher")] if margin else []
    for arm in outcomes:
        if arm.name not in ("student", "baseline"):
            pairs.append((arm.name, arm.variant_of.name if arm.variant_of else arm.ablation_of or "baseline"))
    shared = {" - ".join(names): each for names in pairs if (each := _on_shared_cases(study, outcomes, names))}
    return compare_pairs(shared, study.scorer(), (OVER_BASELINE, OVER_CONTROL, UNDER_TEACHER), margin)


def compare_pairs(
    pairs: Mapping[str, Sequence[Outcomes]], scorer: Scorer, unadjusted: Collection[str], margin: float | None = None
) -> dict[str, Json]:
    """Test each named pair of outcomes on the same cases. All but the `unadjusted` pairs get Holm's correction."""
    differences = {name: subtract(one, other, scorer.metrics, scorer.ranges()) for name, (one, other) in pairs.items()}
    comparisons = {name: {key: each.tested() for key, each in metrics.items()} for name, metrics in differences.items()}
    family = [name for name in pairs if name not in unadjusted]
    for metric in scorer.metric_names if family else []:
        raw = [comparisons[name][metric]["p"] for name in family]
        for name, p, adjusted in zip(family, raw, holm(raw), strict=True):
            # At this level the interval leaves out zero exactly when the adjusted p is significant.
            level = ALPHA * p / adjusted
            figures = differences[name][metric].tested(level)
            comparisons[name][metric] = figures | {"p": adjusted, "p_unadjusted": p, "confidence": 1 - level}

    for name, (first, second) in pairs.items():
        figures = comparisons[name][scorer.main_metric]
        if len(first.repeats) == 1 and len(set(first.patients)) == len(first.patients):
            figures |= scorer.independent_tests(first.repeats[0], second.repeats[0])
        if name in unadjusted and figures["value"] is not None:
            difference = differences[name][scorer.main_metric]
            test, base = difference.test(), jackknife(second, scorer.metrics, scorer.ranges())[scorer.main_metric]
            is_possible = base.value + test.detectable() < base.limits.high
            figures["detectable"] = test.detectable() if is_possible else None
            threshold = -margin if margin and test.value > -margin and not is_within(figures, margin) else 0
            figures["repeats_needed"] = test.repeats_needed(threshold)
    return comparisons


def lead_recovered(study: Study, outcomes: Mapping[Arm, Outcomes], comparisons: Mapping[str, Json]) -> Json | None:
    """Estimate (student − baseline) / (teacher − baseline), if the teacher has been shown to lead."""
    scorer = study.scorer()
    shared = _on_shared_cases(study, outcomes, ("student", "teacher", "baseline"))
    if not shared or direction(comparisons["teacher - baseline"][scorer.main_metric]) <= 0:
        return None
    student, teacher, base = (jackknife(each, scorer.metrics, scorer.ranges())[scorer.main_metric] for each in shared)
    return ratio(student.minus(base), teacher.minus(base))


def _on_shared_cases(study: Study, outcomes: Mapping[Arm, Outcomes], names: Sequence[str]) -> list[Outcomes]:
    """Give these arms' outcomes on the rows that all were tested on, or nothing if one of them was not trained."""
    arms = [arm for name in names for arm in outcomes if arm.name == name]
    places = [{case.row: index for index, case in enumerate(study.cohorts[arm.cohort])} for arm in arms]
    if len(arms) < len(names) or not (rows := [row for row in places[0] if all(row in each for each in places)]):
        return []
    return [outcomes[arm].take(np.array([each[row] for row in rows])) for arm, each in zip(arms, places, strict=True)]


def reach_verdict(study: Study, comparisons: Mapping[str, Json], arms: Mapping[str, Json] | None = None) -> Verdict:
    """Say whether the teacher helped. If that was not tested, give the saved arm's figure, from those of the `arms`."""
    scorer, offered = study.scorer(), [arm.name for arm in study.experiment.arms]
    main: dict[str, Figures] = {name: figures[scorer.main_metric] for name, figures in comparisons.items()}
    name, helper, margin = scorer.metric_names[scorer.main_metric], study.task.helper, study.settings.margin
    if OVER_BASELINE in main and main[OVER_BASELINE]["value"] is None:
        why = f"{name} cannot be measured on these cases. Test the model with locum evaluate, on cases with answers."
        return Verdict("not tested", f"The {helper} was not tested", why)
    if OVER_BASELINE in main:
        gains = main[OVER_BASELINE], main.get(OVER_CONTROL)
        verdict = judge(name, *gains, needs_control="control" in offered, helper=helper, margin=margin)
        headline, text = verdict.headline, verdict.explanation
        if (gap := main.get(UNDER_TEACHER)) and gap["value"] is not None:
            text += (
                f" The student differs from the teacher by {describe_difference(gap)}.{describe_margin(gap, margin)}"
            )
        if len(study.splits.all) == 1:
            headline += "" if verdict.outcome == "no difference shown" else ", in this one training"
            text += ONE_TRAINING
        return replace(verdict, headline=headline, explanation=text)
    if not arms:
        why = "Every case was trained on, so there is no cross-validated figure. Test the model with locum evaluate."
        return Verdict("not tested", "Nothing was tested", why)
    why = f"The {helper} was not tested: that needs both the student and the baseline arm."
    why = why if "student" in offered else f"The study had no {helper} to test."
    arm = choose_model(study, comparisons)[0]
    named, cases = arm.name if len(arms) > 1 else "", len(study.cohorts[arm.cohort])
    return figure_verdict(name, named, arms[arm.name][scorer.main_metric], cases, why)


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
