"""A study that starts from a pre-trained model: it takes that model's network, and must not be tested on its scans."""

from pathlib import Path

from locum.errors import InputError
from locum.model.manifest import Manifest, read_manifest
from locum.study.study import Study
from locum.tasks.settings import StudySettings
from locum.training.weights import is_model

INHERITED = ("network", "width", "depth")


def initial_models(settings: StudySettings) -> list[Manifest]:
    sources = (settings.weights, settings.teacher_weights)
    return [_pretrained(Path(source)) for source in sources if source and is_model(source)]


def _pretrained(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.task != "pretrain":
        raise InputError(f"{folder} is a {manifest.task} model. Start from one that 'locum train pretrain' made.")
    return manifest


def with_initial_settings(settings: StudySettings) -> StudySettings:
    if not settings.init:
        return settings
    plan = _pretrained(settings.init).description["architecture"]
    inherited = {name: plan[name] for name in INHERITED} | ({"size": plan["shape"]} if plan["network"] == "vit" else {})
    given = settings.model_dump(by_alias=True, exclude_unset=True) | {"weights": settings.init, "init": None}
    known = {name: value for name, value in inherited.items() if name in type(settings).model_fields}
    return settings.gather(known | given)


def require_unseen(study: Study) -> None:
    splits, models = study.splits, initial_models(study.settings)
    cases = dict.fromkeys(case for cohort in splits.cohorts.values() for case in cohort if splits.tests)
    seen = [
        case
        for case in cases
        if splits.fold(case) is not None
        and any(model.has_seen(each.digest) for model in models for each in case.signatures.values())
    ]
    if seen:
        raise InputError(
            f"The pre-trained model saw {len(seen)} scan(s) of patients whom this study tests. Pre-train without them,"
            " or take them out of this study.",
            *(f"{case.row.place()}: pre-trained on." for case in seen),
        )
