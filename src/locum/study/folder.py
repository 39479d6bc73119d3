"""Writes the files of a run folder."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from locum import __version__
from locum.cohort.output import create_folder, write_csv, write_json
from locum.cohort.patients import Case
from locum.cohort.table import normalised_name
from locum.errors import InputError
from locum.evidence.estimates import Outcomes
from locum.files import handle_write_errors, write_bytes
from locum.model.familiarity import Ranges, ranges_of
from locum.model.manifest import CARD, MANIFEST, Manifest, SeenScans, network_file, read_manifest
from locum.model.pytorch import load_network
from locum.progress import Progress
from locum.report.pages import Pictured, write_cases, write_model_card
from locum.study.crossvalidation import Trained, fold_decision
from locum.study.figures import result_rows
from locum.study.findings import left_out, reading_notices
from locum.study.initial import initial_models
from locum.study.splits import Split
from locum.study.stages import Networks
from locum.study.study import Study
from locum.tasks import find_task
from locum.tasks.arms import Arm, in_order
from locum.tasks.contract import Json, Tested
from locum.training.weights import safetensors_bytes


def write_out_of_fold(study: Study, outcomes: Mapping[Arm, Outcomes]) -> None:
    rows = [
        {"arm": arm.name, "repeat": repeat} | row
        for arm, scored in outcomes.items()
        for repeat, (results, fold) in enumerate(zip(scored.repeats, scored.folds, strict=True))
        for row in result_rows(study.experiment.cohorts[arm.cohort], {"fold": fold, **results})
    ]
    columns = ["case", "patient", "arm", "repeat", "fold"]
    write_csv(study.settings.out / "out_of_fold.csv", rows, list(dict.fromkeys([*columns, *(rows[0] if rows else [])])))


def write_model(study: Study, arm: Arm, decision: Json, findings: Json, progress: Progress) -> Manifest:
    """The folder is made aside and moved into place. One that holds another model is kept, under another name."""
    seen, model, draft = (
        study.splits.used(in_order([arm.stage]), study.saved_networks),
        study.settings.out / "model",
        study.work / "model",
    )
    manifest = Manifest(
        locum=__version__,
        task=study.task,
        arm=arm.name,
        networks=study.saved_networks,
        description=study.experiment.describe_model(arm, decision),
        seen=SeenScans.of(
            each.digest for cases in seen.values() for case in cases for each in case.signatures.values()
        ),
        seen_before=[each for first in initial_models(study.settings) for each in (first.seen, *first.seen_before)],
        familiar=_familiar([case for name in arm.stage.cohorts for case in seen.get(name, [])]),
    )
    create_folder(draft)
    for fold in range(manifest.networks):
        write_bytes(
            network_file(draft, fold), safetensors_bytes(Networks(study, Split(0, fold))[arm.stage].state_dict())
        )
    write_json(draft / MANIFEST, manifest.model_dump())
    is_same = _holds_the_same(model, draft)
    card = (model if is_same else draft) / CARD
    write_model_card(card, findings, find_task(study.task).predictor(manifest.description))
    with handle_write_errors(model):
        if is_same:
            shutil.rmtree(draft)
            return manifest
        if model.exists():
            aside = next(
                path for number in count(1) if not (path := model.with_name(f"model-before-{number}")).exists()
            )
            progress.say(f"The earlier model is now in {model.rename(aside)}.")
        draft.rename(model)
    return manifest


def _holds_the_same(model: Path, draft: Path) -> bool:
    with suppress(InputError):
        before, now = (read_manifest(each).model_dump(exclude={"seen"}) for each in (model, draft))
        networks = (filecmp.cmp(each, model / each.name, shallow=False) for each in draft.glob("network-*"))
        return before == now and all(networks)
    return False


def _familiar(cases: Sequence[Case]) -> dict[str, Ranges]:
    """From the first case's table only: an unpaired teacher's may use the same column for other scans."""
    by_column = defaultdict(list)
    for case in (case for case in cases if case.row.table == cases[0].row.table):
        for column, each in case.signatures.items():
            by_column[normalised_name(column)].append(each.stats)
    return {column: ranges_of(stats) for column, stats in by_column.items()}


def write_gallery(study: Study, manifest: Manifest, trained: Trained, outcomes: Mapping[Arm, Outcomes]) -> None:
    write_cases(
        study.settings.out / "cases.html",
        title=study.experiment.title,
        notes=study.experiment.picture_notes,
        galleries={arm.name: _pictures(study, manifest, trained, arm, scored) for arm, scored in outcomes.items()},
        left_out=left_out(study),
        copies=study.splits.patients.copies,
        notices=reading_notices(study),
    )


def _pictures(study: Study, manifest: Manifest, trained: Trained, arm: Arm, scored: Outcomes) -> list[Pictured]:
    """Each picture comes from the network that never saw that patient."""
    experiment, is_saved = study.experiment, arm.name == manifest.arm
    cases, results = experiment.cohorts[arm.cohort], scored.repeats[0]
    rows = result_rows(cases, results)
    worst_first = np.argsort(-experiment.scorer.errors(results), kind="stable")
    pictured = []
    for rank, why in experiment.gallery(len(cases), is_saved=is_saved).items():
        index = worst_first[rank]
        case, split, network = cases[index], Split(0, int(scored.folds[0][index])), None
        if is_saved and split.fold < manifest.networks:
            file = network_file(study.settings.out / "model", split.fold)
            network = load_network(find_task(study.task), manifest.description, file, str(study.fabric.device))
        tested = Tested(case, trained.outputs[arm, 0][case], fold_decision(study, arm, trained, split), network)
        picture = experiment.illustrate(arm, tested)
        pictured.append(Pictured(case.row, why, experiment.scorer.caption(rows[index]), picture))
    return pictured
