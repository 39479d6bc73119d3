"""The large-kernel CNN, the transformer with and without it, and the paper's ablations."""

from dataclasses import replace

from locum.tasks.arms import Arm, Stage, as_epochs
from locum.tasks.match.data import LABELLED, UNLABELLED, Data
from locum.tasks.match.presets import Preset

USUAL_STEPS = {False: {"teacher": 3000, "student": 1000}, True: {"teacher": 20_000, "student": 20_000}}  # By GPU.


def define_arms(preset: Preset, data: Data, *, trained_teacher: bool) -> dict[str, Arm]:
    def stage(name: str, kind: str, stream: str, start: Stage | None = None, teacher: Stage | None = None) -> Stage:
        epochs = preset.epochs or as_epochs(USUAL_STEPS[data.has_gpu][stream], data.cohorts[LABELLED], preset.batch)
        return Stage(name, kind, stream, (LABELLED, UNLABELLED), epochs, preset.batch, start, teacher)

    teacher = stage("teacher", "teacher", "teacher")
    teacher = replace(teacher, epochs=0) if trained_teacher else teacher
    pretraining = stage("pretrain", "pretrain", "student")
    main = [
        ("teacher", "The saved teacher." if trained_teacher else "The CNN with large kernels.", teacher),
        ("baseline", "The transformer alone.", stage("supervised", "supervised", "student")),
        ("student", "The transformer, taught by the teacher.", stage("distil", "distil", "student", teacher=teacher)),
    ]
    ablations = [
        ("plain_cnn", "The CNN with 3 × 3 kernels.", stage("plain_cnn", "plain_cnn", "teacher"), "teacher"),
        (
            "pretrained",
            "The transformer, after inpainting and predicting rotations.",
            stage("fine_tune", "supervised", "student", start=pretraining),
            "baseline",
        ),
        (
            "no_dropout",
            "The student, without dropout.",
            stage("no_dropout", "no_dropout", "student", teacher=teacher),
            "student",
        ),
        (
            "rootsift",
            "RootSIFT, with the same geometry.",
            Stage("rootsift", "rootsift", "rootsift", (LABELLED,), epochs=0, batch=1),
            "teacher",
        ),
    ]
    return {name: Arm(name, text, last, data.scored) for name, text, last in main} | {
        name: Arm(name, text, last, data.scored, by_default=False, ablation_of=rival)
        for name, text, last, rival in ablations
    }
