"""Builds a study's metrics.json, which holds everything that its report says."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from locum import __version__
from locum.cohort.patients import describe_ids
from locum.cohort.table import LeftOut, Row
from locum.evidence.estimates import Outcomes
from locum.study.budget import Budget, describe_cut
from locum.study.comparisons import lead_recovered, reach_verdict
from locum.study.crossvalidation import Trained
from locum.study.figures import INTERVALS, describe_cases, describe_chart, describe_scores
from locum.study.shortcuts import find_shortcuts
from locum.study.study import Study
from locum.study.subgroups import describe_characteristics, describe_subgroups
from locum.study.training_scans import misplaced_scans
from locum.tasks.contract import Chart, Json
from locum.tasks.stages import Arm, SavedNetwork, Stage
from locum.training.processes import describe_hardware

CURVE_POINTS = 25  # For each stage.
LEARNING = Chart(
    "Learning curves",
    "Step",
    "Training loss",
    "Each arm's stages in turn, averaged over any folds. Stages have different losses, so a curve jumps between them.",
)


def describe_study(
    study: Study, budget: Budget, trained: Trained, outcomes: Mapping[Arm, Outcomes], comparisons: Mapping[str, Json]
) -> Json:
    """Build metrics.json, apart from the saved model and the plan."""
    data, scorer, main = study.experiment.data, study.scorer(), study.experiment.main_arm
    title, cases = study.task.predictor(main.config).title, data.cohorts[main.cohort]
    findings = describe_scores(study.task_name, title, scorer, {arm.name: each for arm, each in outcomes.items()})
    if curves := {arm.name: _learning_curve(arm, trained) for arm in study.arms if _chain(arm.stage)}:
        findings["charts"].append(describe_chart(LEARNING, curves))
    on_main_cohort = {arm.name: each for arm, each in outcomes.items() if arm.cohort == main.cohort}
    notes = [*data.summary, *data.notes, *filter(None, [describe_cut(study, budget)])]
    if copies := len(study.splits.patients.copies):
        notes.append(f"{copies} case(s) show the same image as a case of another patient id, and share its fold.")
    if noticed := len(reading_notices(study)):
        notes.append(f"Reading gave {noticed} notice(s), which cases.html lists.")
    used = study.splits.used(study.stages)
    tested = {main.cohort: cases} if data.has_test_set or not used else {}
    settings, people = study.settings, np.array([study.splits.patients.of[case] for case in cases])
    return findings | {
        "shortcuts": None if cases[0].label is None else find_shortcuts(cases, study.splits.patients.of),
        "design": _design(study),
        "spread_over": _spread_over(study),
        "verdict": asdict(reach_verdict(study, comparisons, findings["arms"])),
        "question": _question(study),
        "margin": settings.margin,
        "comparisons": comparisons,
        "lead_recovered": lead_recovered(study, outcomes, comparisons),
        "arm_details": {
            arm.name: {
                "description": arm.description,
                "cases": len(data.cohorts[arm.cohort]),
                "steps": [budget.steps[stage] for stage in _chain(arm.stage)],
                "training_seconds": round(sum(trained.records[stage][0].seconds for stage in _chain(arm.stage))),
            }
            for arm in study.arms
        },
        "subgroups": describe_subgroups(settings.subgroups, cases, on_main_cohort, scorer, settings.split_by),
        "characteristics": describe_characteristics(settings.subgroups, cases, people, settings.split_by),
        **describe_cases({**used, **tested}, study.splits.patients, left_out(study)),
        "notes": notes,
        "methods": _methods(study, budget, trained, bool(comparisons)),
    }


def left_out(study: Study) -> list[LeftOut]:
    """List the rows that the task left out, those that no fold could train on, and those that no arm has a use for."""
    data, used = study.experiment.data, {case for cases in study.splits.used(study.stages).values() for case in cases}
    offered = dict.fromkeys(case for stage in study.stages for name in stage.cohorts for case in data.cohorts[name])
    reason = ("the unlabelled cases", "the patient is also a labelled one")
    reason = ("training", "the patient is also in the test set") if data.has_test_set else reason
    scored = {case.row for arm in study.experiment.arms for case in data.cohorts[arm.cohort]}
    in_use = scored | {case.row for case in offered}
    rows = dict.fromkeys(case.row for cases in data.cohorts.values() for case in cases)
    return [
        *data.left_out,
        *(LeftOut(case.row, *reason) for case in offered if case not in used),
        *(LeftOut(row, "the cases", "no arm of this run uses it") for row in rows if row not in in_use),
    ]


def reading_notices(study: Study) -> list[tuple[Row, str, str]]:
    """List what had to be decided in reading each scan, and scans in the wrong column, with the row and column."""
    cases = [case for cohort in study.cohorts.values() for case in cohort]
    scans = ((case.row, *each) for case in cases for each in case.signatures.items())
    notices = [(row, column, notice) for row, column, scan in scans for notice in scan.stats.notices]
    notices += [(row, "its columns", text[:-1]) for row, text in misplaced_scans(cases, study.plan.ood_warnings)]
    return list(dict.fromkeys(notices))


def _chain(stage: Stage | SavedNetwork | None) -> list[Stage]:
    return [*_chain(stage.start), stage] if isinstance(stage, Stage) else []


def _learning_curve(arm: Arm, trained: Trained) -> tuple[np.ndarray, np.ndarray]:
    points, before = [], 0
    for stage in _chain(arm.stage):
        losses = np.mean([record.losses for record in trained.records[stage]], axis=0)
        for steps in np.array_split(np.arange(len(losses)), min(CURVE_POINTS, len(losses))):
            points.append((before + steps.mean() + 1, losses[steps].mean()))
        before += len(losses)
    return np.array(points)[:, 0], np.array(points)[:, 1]


def _design(study: Study) -> str:
    folds, repeats = study.splits.folds, study.settings.repeats
    if not study.splits.tests:
        return "trained on every case"
    design = f"{folds}-fold cross-validation by {_unit(study)}" if folds > 1 else "a separate test set"
    design = f"{design}, leaving out each {study.settings.split_by} in turn" if study.splits.names else design
    design += ", with the folds of an nnU-Net splits file" if study.settings.splits else ""
    return design + (f", repeated {repeats} times" if repeats > 1 else "")


def _unit(study: Study) -> str:
    """Name what the folds are known to keep apart: patients only if every tested row has an id."""
    named = {case.row for case in study.splits.patients.of if case.id_source}
    return "patient" if all(case.row in named for case in study.cohorts[study.experiment.main_arm.cohort]) else "case"


def _spread_over(study: Study) -> str | None:
    """Name the units across which the randomness of training can be seen."""
    return "folds" if study.splits.folds > 1 else "repeats" if study.settings.repeats > 1 else None


def _question(study: Study) -> str:
    """State the question that each comparison answers."""
    if not _spread_over(study):
        return "Does one trained network do better than the other, on average over new patients like these?"
    return (
        "Does one arm do better than the other when both are trained on this cohort, on average over new patients like"
        " these and over the randomness of training?"
    )


def _test(study: Study) -> str:
    test = "Arms were compared by a paired t-test on jackknife pseudovalues"
    if not _spread_over(study):
        test += " of patients."
    elif study.settings.repeats == 1:
        test += ", with the folds as units, and an interval no narrower than the patients alone gave."
    else:
        test += (
            ", with patients and trainings as crossed random effects (as in Obuchowski and Rockette's method), and an"
            " interval no narrower than the patients alone gave."
        )
    test += " A difference counted if p < 0.05. Comparisons other than the student's were adjusted by Holm's method."
    if margin := study.settings.margin:
        test += f" An arm was non-inferior if its interval lay above −{margin:g}."
    return test


def _methods(study: Study, budget: Budget, trained: Trained, has_comparisons: bool) -> str:
    steps = "; ".join(f"{stage.label}: {count:,}" for stage, count in budget.steps.items())
    sentences = [
        f"Models were trained with Locum {__version__} ({study.settings.preset} preset, seed {study.settings.seed}) on"
        f" {describe_hardware(study.fabric)}.",
        study.experiment.methods,
        *dict.fromkeys(stage.methods for stage in study.stages),
        "The plan's table gives every setting.",
        *dict.fromkeys(note for records in trained.records.values() for each in records for note in each.notes),
    ]
    if getattr(study.settings, "teacher_model", None):
        sentences.append("The teacher was the first network of a saved model, unchanged. It had seen no test scan.")
    if steps:
        sentences.append(f"The number of steps was fixed before training ({steps}).")
    sentences.append(describe_ids(study.splits.patients.of))
    if study.experiment.data.has_test_set:
        sentences += [f"Figures come from {_design(study)}. No stage saw one of its {_unit(study)}s.", INTERVALS]
    elif study.splits.tests:
        sentences += [
            f"Figures come from {'' if study.settings.has_own_folds else 'stratified '}{_design(study)}, with"
            f" out-of-fold predictions pooled. No stage was tested on a {_unit(study)} that it saw, and cases that"
            " showed the same image were kept in one fold.",
            INTERVALS,
        ]
    if has_comparisons:
        sentences.append(_test(study))
    return " ".join(filter(None, sentences))
