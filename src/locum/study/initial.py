"""A study that builds on saved models, as its start or its teacher. It must not be tested on their scans."""

from pathlib import Path

from locum.errors import InputError
from locum.model.manifest import Manifest, checking, find_model, read_manifest
from locum.study.study import Study
from locum.tasks import find_task
from locum.tasks.settings import EncoderSettings, StudySettings, TeacherSettings
from locum.training.weights import is_model

INHERITED = ("network", "width", "depth")


def initial_models(settings: StudySettings) -> list[Manifest]:
    sources = (settings.weights, settings.teacher_weights)
    models = [_pretrained(Path(source)) for source in sources if source and is_model(source)]
    if isinstance(settings, TeacherSettings) and settings.teacher_model:
        models.append(read_manifest(settings.teacher_model))
    return models


def _pretrained(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest.task != "pretrain":
        raise InputError(
            f"{folder} is a {manifest.task} model. Start from one that 'locum train pretrain' made, or let this one"
            " teach with --teacher-model."
        )
    return manifest


def with_initial_settings(task: str, settings: StudySettings) -> StudySettings:
    """With what follows from the saved models that they name."""
    given = settings.model_dump(by_alias=True, exclude_unset=True)
    if isinstance(settings, EncoderSettings) and settings.init:
        plan = _pretrained(settings.init).description["architecture"]
        inherited = {name: plan[name] for name in INHERITED if name in type(settings).model_fields}
        inherited |= {"size": plan["shape"]} if plan["network"] == "vit" and "network" in inherited else {}
        given = inherited | given | {"weights": settings.init, "init": None}
    if isinstance(settings, TeacherSettings) and settings.teacher_model:
        given["teacher_model"] = folder = find_model(settings.teacher_model)
        if (teacher := read_manifest(folder)).task != task or teacher.runtime != "pytorch":
            raise InputError(f"--teacher-model {folder} is of another task, or is an export. Give a {task} model.")
        with checking(folder):
            find_task(task).predictor(teacher.description)
        if "teacher_inputs" in type(settings).model_fields:
            columns = [each["column"] for each in teacher.description["preparation"]["inputs"]]
            given["teacher_inputs"] = given.get("teacher_inputs") or columns
            if len(given["teacher_inputs"]) != len(columns):
                raise InputError(
                    f"The teacher reads {','.join(columns)}. Give --teacher-inputs for each, in that order."
                )
    return settings.gather(given)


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
            f"The pre-trained model or teacher saw {len(seen)} scan(s) of patients whom this study tests. Train it"
            " without them, or take them out of this study.",
            *(f"{case.row.place()}: trained on before." for case in seen),
        )
