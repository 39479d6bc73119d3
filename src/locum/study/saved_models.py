"""Supports a study that starts from a saved model, or is taught by one. It must not be tested on that model's scans."""

from locum.errors import InputError
from locum.model.manifest import Manifest, ModelFolder, open_model
from locum.study.study import Study
from locum.tasks.contract import SavedModel
from locum.tasks.settings import EncoderSettings, StudySettings, TeacherSettings
from locum.training.weights import is_model


def with_inherited_settings(settings: StudySettings) -> StudySettings:
    """Add the settings that follow from `--init`, or from a model folder given as weights."""
    given, has = settings.model_dump(by_alias=True, exclude_unset=True), type(settings).model_fields
    if isinstance(settings, EncoderSettings) and settings.init:
        config = _pretrained(str(settings.init)).config
        network = config.network
        inherited = {"network": network.architecture, "width": network.width, "depth": network.depth}
        inherited |= {"size": config.preprocessing.grid.shape} if inherited["network"] == "vit" else {}
        given = {name: value for name, value in inherited.items() if name in has} | given
        given |= {"weights": str(settings.init), "init": None}
    for weights, encoder in (("weights", "encoder"), ("teacher_weights", "teacher_encoder")):
        if encoder in has and is_model(given.get(weights) or ""):
            given[encoder] = given.get(encoder) or _pretrained(given[weights]).config.network.encoder
    return settings.gather(given)


def open_teacher(task: str, settings: StudySettings) -> tuple[StudySettings, SavedModel | None]:
    """Open `--teacher-model`, and give its input columns this study's names for them."""
    if not isinstance(settings, TeacherSettings) or not settings.teacher_model:
        return settings, None
    model = open_model(settings.teacher_model)
    if model.manifest.task != task or model.manifest.runtime != "pytorch":
        raise InputError(f"--teacher-model {model.path} is of another task, or is an export. Give a {task} model.")
    config, changes = model.config, dict[str, object](teacher_model=model.path)
    if (asked := getattr(settings, "teacher_inputs", None)) is not None:
        inputs = config.preprocessing.inputs
        columns = changes["teacher_inputs"] = asked or list(inputs)
        if len(set(columns)) != len(inputs):
            raise InputError(f"The teacher reads {','.join(inputs)}. Give --teacher-inputs for each, in that order.")
        renamed = dict(zip(columns, inputs.values(), strict=True))
        config = config.replace(preprocessing=config.preprocessing.replace(inputs=renamed))
    settings = settings.gather(settings.model_dump(by_alias=True, exclude_unset=True) | changes)
    return settings, SavedModel(config, model.manifest.arm, next(iter(model.files), None))


def earlier_models(study: Study) -> list[Manifest]:
    """List the saved models that the study's networks start from, or are taught by."""
    sources = dict.fromkeys(entry.value for entry in study.plan.entries() if entry.path[-1] == "weights")
    models = [_pretrained(source) for source in sources if is_model(source)]
    models += [open_model(teacher)] if (teacher := getattr(study.settings, "teacher_model", None)) else []
    return [model.manifest for model in models]


def _pretrained(folder: str) -> ModelFolder:
    if (model := open_model(folder)).manifest.task != "pretrain":
        raise InputError(
            f"{folder} is a {model.manifest.task} model. Start from one that 'locum train pretrain' made, or let this"
            " one teach with --teacher-model."
        )
    return model


def require_unseen(study: Study) -> None:
    """Refuse a study that would test a patient whose scan an earlier model was trained on."""
    splits, models = study.splits, earlier_models(study)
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
