"""The paper's six rows and the two controls, as chains of stages."""

from dataclasses import replace

from locum.tasks.arms import Arm, Stage
from locum.tasks.classify.data import LABELLED, PRETRAINING, TAUGHT, TEACHER, Data
from locum.tasks.classify.presets import Preset


def define_arms(preset: Preset, data: Data, *, separate_unlabelled: bool) -> dict[str, Arm]:
    def stage(kind: str, start: Stage | None = None, teacher: Stage | None = None, *cohorts: str) -> Stage:
        schedule = preset.schedule(kind)
        return Stage(
            name=f"{start.name}+{kind}" if start else kind,
            kind=kind,
            stream=schedule.name,
            cohorts=cohorts or (LABELLED,),
            epochs=schedule.epochs,
            batch=schedule.batch,
            start=start,
            teacher=teacher,
            once=kind == "pretrain" and separate_unlabelled,
        )

    pretrain = stage("pretrain", None, None, PRETRAINING)
    start = pretrain if preset.pretrains else None
    first = "Masked pre-training, then labels" if preset.pretrains else "Labels"

    if data.teacher is None:
        arms = [Arm("baseline", f"{first} alone.", stage("supervised", start), LABELLED)]
        if preset.pretrains:
            arms.append(Arm("labels_only", "Labels alone.", stage("supervised"), LABELLED, by_default=False))
        else:
            described = "Masked pre-training, then labels."
            arms.append(Arm("pretrained", described, stage("supervised", pretrain), LABELLED, separate_unlabelled))
        return {arm.name: arm for arm in arms}

    teacher = stage("teacher", None, None, TEACHER)
    finetune = stage("finetune", start)
    if data.trained_teacher:
        teacher = replace(teacher, epochs=0)
    elif preset.teacher_keeps_up:
        as_many = finetune.epochs * len(data.cohorts[LABELLED]) / len(data.cohorts[TEACHER])
        teacher = replace(teacher, epochs=max(teacher.epochs, as_many))

    def distil(start: Stage | None) -> Stage:
        return stage("distil", start, teacher, LABELLED, TEACHER, TAUGHT)

    if data.cohorts[TAUGHT]:
        instead, control = "its own earlier predictions", stage("self_train", finetune, finetune, LABELLED, TAUGHT)
    else:
        instead, control = "smoothed labels", stage("smooth", finetune)
    arms = [
        Arm("teacher", "The teacher, on its own scans.", teacher, TEACHER),
        Arm("baseline", "The student's steps, with no teacher.", stage("continue", finetune), LABELLED),
        Arm("student", f"{first}, then distillation.", distil(finetune), LABELLED),
        Arm("control", f"The student, with {instead} in place of the teacher.", control, LABELLED),
    ]
    if data.trained_teacher and not data.partners:
        del arms[0]  # An unpaired teacher's table may be the very one that it was trained on.
    ablations = {
        "labels_only": ("Labels alone, in one stage.", stage("supervised")),
        "pretrained": ("Masked pre-training, then labels.", stage("supervised", pretrain)),
        "distilled": ("Distillation alone.", distil(None)),
        "pretrained_distilled": ("Masked pre-training, then distillation.", distil(pretrain)),
    }
    if not preset.pretrains:
        full = distil(stage("finetune", pretrain))
        ablations["pretrained_student"] = ("Masked pre-training, then labels, then distillation.", full)
    # Unlabelled scans must be put to use even where the student does not pre-train.
    wanted = "pretrained" if separate_unlabelled and not preset.pretrains else None
    arms += [Arm(name, text, last, LABELLED, name == wanted) for name, (text, last) in ablations.items()]
    return {arm.name: arm for arm in arms}
