"""The teacher, the student, its two rivals, and the paper's five kinds of transfer."""

from locum.tasks.arms import Arm, Stage, as_epochs, usual_steps
from locum.tasks.segment.data import LABELLED, PARTIAL, SCORED, TAUGHT, TEACHER, TEACHER_SCORED, Data
from locum.tasks.segment.presets import TRANSFERS, Preset

PASSES = {False: 3.5, True: 100}  # Over every voxel of the training cases, by whether there is a GPU.
TEACHER_SHARE = 0.8  # Of the steps. With more to go on, it learns sooner.
PATCHES, BLOCKS = 16, 2  # In a batch, in 2D and in 3D.


def define_arms(preset: Preset, data: Data) -> dict[str, Arm]:
    layout, taught = data.layout, data.cohorts.get(TAUGHT, [])
    batch = BLOCKS if layout.dimensions == "3d" else PATCHES
    patches = PASSES[layout.has_gpu] * layout.patches_per_case * (len(data.cohorts[LABELLED]) + len(taught))
    steps = usual_steps(patches / batch, has_gpu=layout.has_gpu)

    def stage(kind: str, teacher: Stage | None, *cohorts: str) -> Stage:
        stream = "teacher" if kind == "teacher" else "student"
        share = 1 if kind != "teacher" else 0 if data.trained_teacher else TEACHER_SHARE
        epochs = as_epochs(steps * share, data.cohorts[cohorts[0]], batch)
        return Stage(kind, kind, stream, cohorts, epochs, batch, teacher=teacher)

    supervised = stage("supervised", None, LABELLED)
    if TEACHER not in data.cohorts:
        return _named(data, Arm("baseline", "Masks alone.", supervised, SCORED))

    teacher = stage("teacher", None, TEACHER, PARTIAL)
    student = Arm(
        "student",
        f"Masks, and what the teacher saw{', with its labels for cases that have none' if taught else ''}.",
        stage(preset.transfer or "distil", teacher, LABELLED, TAUGHT),
        SCORED,
    )
    arms = {
        "teacher": Arm("teacher", "The teacher, on its own scans.", teacher, TEACHER_SCORED),
        "baseline": Arm("baseline", "The student's steps, with no teacher.", supervised, SCORED),
        **_named(data, student),
    }
    if taught:
        control = stage("self_train", supervised, LABELLED, TAUGHT)
        arms["control"] = Arm("control", "The student, with the baseline's labels for the teacher's.", control, SCORED)
    for name, layers in TRANSFERS.items():
        arms[name] = Arm(name, f"Matches {layers}.", stage(name, teacher, LABELLED, TAUGHT), SCORED, by_default=False)
    return arms


def _named(data: Data, arm: Arm) -> dict[str, Arm]:
    """The arm, and the same networks given each combination of the optional scans."""
    variants = [
        Arm(
            "+".join([arm.name, *extras]).lower(),
            f"The {arm.name}, given {' and '.join(extras)} too.",
            arm.stage,
            cohort,
            variant_of=arm,
        )
        for cohort, extras in data.combinations.items()
    ]
    return {each.name: each for each in (arm, *variants)}
