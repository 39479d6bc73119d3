"""The segment task's part of the methods paragraph."""

from collections.abc import Mapping, Sequence

from locum.errors import quoted_list
from locum.tasks.arms import Stage
from locum.tasks.segment.data import TAUGHT, Data
from locum.tasks.segment.patches import ON_LESION
from locum.tasks.segment.presets import PRESETS, TRANSFER_WEIGHT, TRANSFERS
from locum.tasks.segment.settings import SegmentSettings


def describe_methods(
    settings: SegmentSettings, data: Data, stages: Sequence[Stage], networks: Mapping[str, str]
) -> str:
    preset, kinds = PRESETS[settings.preset], {stage.kind for stage in stages}
    streams = dict.fromkeys(stage.stream for stage in stages if stage.epochs)
    rates = ", ".join(f"{settings.learning_rate or preset.learning_rates[each]:g} for the {each}" for each in streams)
    sentences = [_preparation(data)]
    if kinds != {"teacher"}:
        sentences.append(f"The segmenter read {quoted_list(settings.inputs)} and was {networks['student']}.")
    if settings.optional_inputs:
        sentences.append(f"It also read {quoted_list(settings.optional_inputs)}, each withheld at random in training.")
    if "teacher" in kinds:
        sentences.append(f"The teacher read {quoted_list(settings.teacher_inputs)} and was {networks['teacher']}.")
        sentences += [] if settings.teacher_model else ["It was trained anew in each fold."]
    sentences.append(
        f"The loss was Dice plus cross-entropy{'' if data.labels.drawn_plane is None else ', on the drawn slices'}."
    )
    if "distil" in kinds:
        sentences.append(
            f"The student's added {TRANSFER_WEIGHT:g} times the cross-entropy to the frozen teacher's output for the"
            " same augmented patch, in half of each batch."
        )
    if kinds & TRANSFERS.keys():
        sentences.append(
            f"Transfer added {TRANSFER_WEIGHT:g} times the cross-entropy to the frozen teacher's output and the mean"
            " squared error to its layers, on the same augmented patch"
            + (f"; the student matched {TRANSFERS[preset.transfer]}." if preset.transfer else ".")
        )
    if "teacher" in kinds and len(kinds) > 1 and data.cohorts[TAUGHT]:
        sentences.append("Cases without a mask were labelled by the teacher, and trained the student too.")
    if "self_train" in kinds:
        sentences.append("The control had them labelled by the baseline instead.")
    sentences.append(
        f"Batches had {stages[0].batch} patches of {' × '.join(map(str, data.layout.patch))} voxels, {ON_LESION:.0%} of"
        " them on a lesion, with random rotation, zoom, gamma, contrast, shading, noise and fading of lesions (AdamW at"
        f" {rates} with cosine decay). Unless a label kept to one side in"
        " the training masks, patches were mirrored too, and predictions averaged with the mirror image's."
        " The last weights were kept."
    )
    if settings.folds > 1:
        sentences.append(
            "Each fold's threshold (fixed, or a share of each smoothed scan's peak) and"
            " its rule for dropping pieces came from the other folds' predictions."
        )
    return " ".join(sentences)


def _preparation(data: Data) -> str:
    preparation = data.layout.preparation
    size = f"pixels of {preparation.spacing[1]:.3g} mm" if preparation.spacing else f"{preparation.side} pixels across"
    if preparation.spacing and preparation.slices == "resampled":
        size += f" and slices of {preparation.spacing[0]:.3g} mm"
    scalings = dict.fromkeys(
        "by a fixed curve of Hounsfield units" if each.is_ct else "one by one to their median tissue"
        for each in preparation.inputs
    )
    registered = "registered rigidly to the first (mutual information), " if preparation.registers else ""
    return f"Scans were {registered}resampled to {size}, and scaled {' or '.join(scalings)}."
