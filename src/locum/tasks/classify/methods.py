"""The classify task's part of the methods paragraph."""

from collections.abc import Mapping

from locum.errors import quoted_list
from locum.tasks.classify.data import Data
from locum.tasks.classify.lessons import ALPHA_EPOCHS, MASKED_SHARE, SMOOTHING
from locum.tasks.classify.preparation import Preparation
from locum.tasks.classify.presets import PRESETS, Schedule
from locum.tasks.classify.settings import ClassifySettings
from locum.training.augmentation import DEGREES, SHIFT, ZOOM


def describe_methods(
    settings: ClassifySettings, data: Data, schedules: Mapping[str, Schedule], student: str, teacher: str
) -> str:
    sentences = []
    if schedules.keys() != {"teacher"}:
        sentences += [_preparation(data.student), f"The classifier was {student}."]
    if "pretrain" in schedules:
        source = "unlabelled patients" if settings.unlabelled else "each training fold's own scans"
        sentences.append(f"Masked pre-training used {source}, with {MASKED_SHARE:.0%} of the patches hidden.")
    if "teacher" in schedules and data.teacher:
        anew = "" if data.trained_teacher else ", trained anew in each fold"
        sentences += [f"The teacher was {teacher}{anew}.", _preparation(data.teacher)]
    if "distil" in schedules:
        partner = "a random teacher's case with the same label" if settings.teacher_cases else "the same case"
        sentences.append(
            f"Distillation (Zhang et al. 2023) minimised w · L1 + (1 − w) · cross-entropy, where L1 compared the"
            f" student's {settings.distil} with the frozen teacher's for {partner}, and w = {settings.alpha:g}^e over"
            f" {ALPHA_EPOCHS} equal parts e of the stage."
        )
    if "continue" in schedules:
        sentences.append("The baseline had the student's weights, batches and steps, with cross-entropy alone.")
    if "smooth" in schedules:
        sentences.append(f"The control replaced the teacher with labels smoothed by {SMOOTHING:g}.")
    if "self_train" in schedules:
        sentences.append("The control replaced the teacher with the student's own predictions before distillation.")
    optimisers = "; ".join(
        dict.fromkeys(
            f"{each.name}: batch {each.batch}, {'AdamW' if each.weight_decay else 'Adam'} at {each.learning_rate:g}"
            + (" with cosine decay" if each.anneal else "")
            for each in schedules.values()
        )
    )
    augmentation = (
        f"random rotation (any for volumes, whose slice networks then averaged four quarter turns; otherwise"
        f" ±{DEGREES}°), shift (±{SHIFT:.0%}), zoom (±{ZOOM:.0%}, except of volumes), gamma, contrast, shading, noise"
        " and erased tiles"
        if PRESETS[settings.preset].augments
        else "no augmentation"
    )
    sentences.append(f"Classes were drawn equally often, with {augmentation} ({optimisers}).")
    sentences.append("The last weights were kept.")
    if settings.folds > 1:
        threshold = " and the threshold (highest Youden index)" if len(data.classes) == 2 else ""
        sentences.append(f"Each fold's calibration (Platt scaling){threshold} came from the other folds' predictions.")
    return " ".join(sentences)


def _preparation(preparation: Preparation) -> str:
    crop = preparation.crop
    steps = []
    if crop.sector and any(each.kind != "volume" for each in preparation.inputs):
        steps.append("cropped to the sector where they had a surround")
    if crop.box:
        steps.append(f"cropped to {' × '.join(f'{side:g}' for side in crop.box)} mm")
    elif crop.roi:
        steps.append("cropped around a mask")
    steps.append(f"resampled to {' × '.join(map(str, preparation.shape))}")
    if preparation.clahe and any(each.kind == "volume" for each in preparation.inputs):
        steps.append("equalised with 3D CLAHE")
    return f"Scans in {quoted_list(preparation.columns)} were {', '.join(steps)} and z-scored one by one."
