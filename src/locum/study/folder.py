"""Writes the files of a run folder."""

import filecmp
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from locum import __version__
from locum.cohort.output import create_folder, write_json
from locum.errors import InputError
from locum.evidence.estimates import Outcomes
from locum.files import handle_write_errors
from locum.model.manifest import CARD, Manifest, SeenScans, open_model
from locum.progress import Progress
from locum.report.pages import Pictured, write_cases, write_model_card
from locum.study.arm_models import STAGE_FILES, arm_folder, save_arm
from locum.study.crossvalidation import Trained, fold_operating_point
from locum.study.figures import result_rows
from locum.study.findings import left_out, reading_notices
from locum.study.saved_models import earlier_models
from locum.study.splits import Split
from locum.study.stages import Networks, stage_file
from locum.study.study import Study
from locum.study.training_scans import ood_fields
from locum.tasks.contract import Json, ModelConfig
from locum.tasks.stages import Arm, SavedNetwork, in_order


def describe_arm(study: Study, arm: Arm, config: ModelConfig, findings: Json) -> None:
    """Store an arm's model.json and card, and which stages hold its networks, so that it can be saved at any time."""
    if isinstance(arm.stage, SavedNetwork):
        return
    folder, stages = arm_folder(study.settings.out, arm.name), in_order([arm.stage])
    seen = study.splits.used(stages, study.saved_networks(arm))
    seen = seen or ({arm.cohort: study.cohorts[arm.cohort]} if config.operating_point else {})
    own = [case for name in (stages[-1].cohorts if stages else seen) for case in seen.get(name, [])]
    manifest = Manifest(
        locum=__version__,
        task=study.task_name,
        arm=arm.name,
        networks=study.saved_networks(arm),
        config=config.model_dump(mode="json"),
        seen=SeenScans.of(
            each.digest for cases in seen.values() for case in cases for each in case.signatures.values()
        ),
        seen_before=[each for earlier in earlier_models(study) for each in (earlier.seen, *earlier.seen_before)],
        **ood_fields(own, study.plan.ood_warnings),
        ood_margins=study.plan.ood_warnings,
    )
    create_folder(folder)
    files = [stage_file(study, arm.stage, Split(0, fold)).name for fold in range(manifest.networks) if arm.stage]
    write_json(folder / STAGE_FILES, files)
    write_model_card(folder / CARD, findings, study.task.predictor(config))
    manifest.write(folder)


def write_model(study: Study, arm: Arm, progress: Progress) -> None:
    """Write the model in a draft folder, and move it into place. A different model there is kept under another name."""
    model, draft = study.settings.out / "model", study.work / "model"
    save_arm(study.settings.out, arm.name, draft)
    is_same = _is_same_model(model, draft)
    with handle_write_errors(model):
        if is_same:
            (draft / CARD).replace(model / CARD)
            shutil.rmtree(draft)
            return
        if model.exists():
            names = (model.with_name(f"model-before-{number}") for number in count(1))
            aside = next(path for path in names if not path.exists())
            progress.say(f"The earlier model is now in {model.rename(aside)}.")
        draft.rename(model)


def _is_same_model(model: Path, draft: Path) -> bool:
    with suppress(InputError):
        before, now = (open_model(each).manifest.model_dump(exclude={"seen"}) for each in (model, draft))
        networks = (filecmp.cmp(each, model / each.name, shallow=False) for each in draft.glob("network-*"))
        return before == now and all(networks)
    return False


def write_gallery(study: Study, saved: Arm, trained: Trained, outcomes: Mapping[Arm, Outcomes]) -> None:
    """Write cases.html. Each picture comes from the network, and the operating point, that never saw that patient."""
    predictor = study.task.predictor(study.experiment.main_arm.config)
    shown = {arm: each for arm, each in outcomes.items() if arm is saved or predictor.gallery.every_arm}
    write_cases(
        study.settings.out / "cases.html",
        title=predictor.title,
        gallery=predictor.gallery,
        galleries={arm.name: list(_pictures(study, trained, arm, scored)) for arm, scored in shown.items()},
        left_out=left_out(study),
        copies=study.splits.patients.copies,
        notices=reading_notices(study),
    )


def _pictures(study: Study, trained: Trained, arm: Arm, scored: Outcomes) -> Iterator[Pictured]:
    cases, scorer = study.cohorts[arm.cohort], study.scorer(arm)
    rows = result_rows(cases, scored.repeats[0])
    worst_first = np.argsort(-scorer.errors(scored.repeats[0]), kind="stable")
    for rank, heading in study.task.predictor(arm.config).gallery.ranks(len(cases)).items():
        index = worst_first[rank]
        split = Split(0, int(scored.folds[0][index]))
        config = arm.config.replace(operating_point=fold_operating_point(study, arm, trained, split))
        predictor = study.task.predictor(config)
        picture = predictor.illustrate(arm.infer(predictor, cases[index], Networks(study, split).of(arm)))
        yield Pictured(cases[index].row, heading, scorer.caption(rows[index]), picture)
