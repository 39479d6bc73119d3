"""A plain threshold, the preset's method, and that method with each of the paper's ideas turned the other way."""

from locum.tasks.anomaly.data import HEALTHY, SCORED, Data
from locum.tasks.anomaly.presets import Preset
from locum.tasks.arms import Arm, Stage, as_epochs, usual_steps

PASSES = {False: 2, True: 100}  # Over every healthy slice, by whether there is a GPU.
HEALTHY_THRESHOLD = "healthy_threshold"
CHANGES: dict[str, dict[str, object]] = {  # What an arm alters in the student's `Method`.
    "baseline": {"samples": 1, "injects": False, "gate": "none"},
    "no_injection": {"injects": False},
    "with_injection": {"injects": True},
    "no_gate": {"gate": "none"},
}


def define_arms(preset: Preset, data: Data) -> dict[str, Arm]:
    steps_a_pass = data.healthy_slices / preset.patch_share**2 / preset.batch
    usual = usual_steps(PASSES[data.has_gpu] * steps_a_pass, has_gpu=data.has_gpu)
    epochs = as_epochs(preset.epochs * steps_a_pass if preset.epochs else usual, data.cohorts[HEALTHY], preset.batch)
    l1, gan = (Stage(kind, kind, "generator", (HEALTHY,), epochs, preset.batch) for kind in ("l1", "gan"))
    untrained = Stage("uniform", "uniform", "uniform", (HEALTHY,), epochs=0, batch=1)
    student = gan if preset.adversary else l1

    ablations = [
        ("no_adversary", "The student, trained on L1 alone.", l1)
        if preset.adversary
        else ("with_adversary", "The student, trained against a PatchGAN too.", gan),
        ("no_injection", "The student, with its own innermost features.", student)
        if preset.injects
        else ("with_injection", "The student, with the healthy mean for its innermost features.", student),
        ("no_gate", "The student, trusting uncertain voxels as much as others.", student),
    ]
    if data.has_lesions:
        ablations.append((HEALTHY_THRESHOLD, "The student, with a threshold from healthy slices alone.", student))
    arms = [
        Arm("baseline", "A threshold on the target itself, with the same post-processing.", untrained, SCORED),
        Arm("student", "The target less its synthetic healthy image, gated by uncertainty.", student, SCORED),
        *(Arm(*each, SCORED, by_default=False, ablation_of="student") for each in ablations),
    ]
    return {arm.name: arm for arm in arms}
