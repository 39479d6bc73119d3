"""Writes the files of a run folder."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np

from locum import __version__
from locum.cohort.output import write_csv, write_json
from locum.evidence.estimates import Outcomes
from locum.model.manifest import MANIFEST, Manifest, SeenScans, network_file
from locum.model.saved import load_network
from locum.report.pages import RUN_FORMAT, Pictured, write_cases, write_model_card
from locum.study.figures import result_rows
from locum.study.findings import left_out
from locum.study.planner import PICTURES, Plan
from locum.study.study import Study
from locum.tasks import find_task
from locum.tasks.arms import Arm, in_order
from locum.tasks.contract import Json
from locum.training.hardware import describe

LIBRARIES = ("torch", "torchvision", "timm", "lightning-fabric", "numpy", "scipy", "scikit-image")


def write_plan(study: Study, plan: Plan) -> None:
    splits = study.splits
    scored = dict.fromkeys(arm.cohort for arm in study.arms)
    content = {
        "format": RUN_FORMAT,
        "task": study.task,
        "settings": study.settings.model_dump(mode="json"),
        "choices": study.experiment.choices(study.stages),
        "arms": {arm.name: [stage.name for stage in in_order([arm.stage])] for arm in study.arms},
        "steps": {stage.name: count for stage, count in plan.steps.items()},
        "estimated_seconds": plan.seconds,
        "hardware": describe(study.fabric),
        "versions": {"locum": __version__} | {name: version(name) for name in LIBRARIES},
        "folds": [
            {name: {case.row.case: splits.fold(case, repeat) for case in splits.cohorts[name]} for name in scored}
            for repeat in range(study.settings.repeats)
        ],
    }
    write_json(study.settings.out / "plan.json", content)


def write_out_of_fold(study: Study, outcomes: Mapping[Arm, Outcomes]) -> None:
    rows = [
        {"arm": arm.name, "repeat": repeat} | row
        for arm, scored in outcomes.items()
        for repeat, (results, fold) in enumerate(zip(scored.repeats, scored.folds, strict=True))
        for row in result_rows(study.experiment.cohorts[arm.cohort], {"fold": fold, **results})
    ]
    columns = ["case", "patient", "arm", "repeat", "fold"]
    write_csv(study.settings.out / "out_of_fold.csv", rows, list(dict.fromkeys([*columns, *(rows[0] if rows else [])])))


def write_model(study: Study, arm: Arm, networks: Path, decision: Json, findings: Json) -> Manifest:
    seen = study.splits.used(in_order([arm.stage]))
    manifest = Manifest(
        locum=__version__,
        task=study.task,
        arm=arm.name,
        networks=study.settings.folds,
        description=study.experiment.describe_model(arm, decision),
        seen=SeenScans.of(each.digest for cases in seen.values() for case in cases for each in case.signatures),
    )
    write_json(networks / MANIFEST, manifest.model_dump())
    write_model_card(networks / "README.md", findings, find_task(study.task).predictor(manifest.description))
    networks.rename(study.settings.out / "model")
    return manifest


def write_worst_cases(study: Study, arm: Arm, manifest: Manifest, outcomes: Outcomes | None) -> None:
    """Each picture comes from the network that never saw that patient."""
    experiment, folder = study.experiment, study.settings.out
    pictured = []
    if outcomes:
        cases, results = experiment.cohorts[arm.cohort], outcomes.repeats[0]
        rows = result_rows(cases, results)
        for index in np.argsort(-experiment.scorer.errors(results), kind="stable")[:PICTURES]:
            file = network_file(folder / "model", outcomes.folds[0][index])
            network = load_network(find_task(study.task), manifest.description, file, str(study.fabric.device))
            picture = experiment.illustrate(arm, network, cases[index])
            pictured.append(Pictured(cases[index].row, experiment.scorer.caption(rows[index]), picture))
    write_cases(
        folder / "cases.html",
        title=experiment.title,
        arm=arm.name,
        notes=experiment.picture_notes,
        pictured=pictured,
        left_out=left_out(study),
        copies=study.splits.patients.copies,
    )
