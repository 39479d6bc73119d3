"""The anomaly task's part of the methods paragraph."""

from locum.errors import quoted_list
from locum.tasks.anomaly.data import Data
from locum.tasks.anomaly.postprocessing import CENTRAL_SHARE, CLOSING, HARD_GATE_PERCENTILE
from locum.tasks.anomaly.presets import L1_WEIGHT, PRESETS, VALIDATION_SHARE
from locum.tasks.anomaly.settings import AnomalySettings

GATES = {
    "soft": "weighted down by the inverse of its variance (between samples, plus a learned error) above the median",
    "hard": f"set to zero in the {100 - HARD_GATE_PERCENTILE}% of the region with the most variance between samples",
}


def describe_methods(settings: AnomalySettings, data: Data, network: str | None, side: int) -> str:
    preset = PRESETS[settings.preset]
    registered = "registered rigidly to the target (mutual information), " if data.preparation.registers else ""
    region = "a given region of interest" if settings.roi else "the inside of the body, found automatically"
    scaled = "z-scored" if preset.scaling == "z-score" else "scaled to their median"
    sentences = [f"Scans were {registered}cropped to {region}, and {scaled} there."]
    if network:
        loss = f"L1 and, at 1/{L1_WEIGHT} of its weight, a four-layer PatchGAN" if preset.adversary else "L1"
        injected = ", with its innermost features replaced by their mean over healthy slices" if preset.injects else ""
        sentences += [
            f"A generator synthesised '{settings.target}' from {quoted_list(settings.inputs)}. It was {network}, with"
            f" spatial dropout of {preset.dropout:g} in its decoder.",
            f"It was trained on healthy slices only, with {loss}, on batches of {preset.batch} patches of {side} pixels"
            f" (Adam at {settings.learning_rate or preset.learning_rate:g}). Of the training patients,"
            f" {VALIDATION_SHARE:.0%} were set aside, and the weights with the least L1 error on them were kept.",
            f"The healthy image was the mean of {preset.samples} samples with dropout on{injected}. The difference from"
            f" it was {GATES[preset.gate]}.",
        ]
    central = f", and kept in the central {CENTRAL_SHARE:.0%} of the region" if preset.central else ""
    sentences.append(
        f"Score maps were {'smoothed, ' if preset.smooths else ''}closed over {CLOSING} pixels and opened over"
        f" {settings.opening}{central}."
        " The baseline was the target itself, treated alike."
    )
    rule = "that found most lesions" if data.has_lesions else "that was lowest"
    source = "the other folds' predictions" if settings.folds > 1 else "the validation patients"
    sentences.append(
        f"The threshold came from {source}: the one {rule} while false positives, plus one standard error, stayed"
        f" within {settings.false_positives:g} a scan."
    )
    return " ".join(sentences)
