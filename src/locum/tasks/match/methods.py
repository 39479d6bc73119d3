"""The match task's part of the methods paragraph."""

from collections.abc import Sequence

from locum.tasks.arms import Stage
from locum.tasks.match.correlation import HALF_PATCH
from locum.tasks.match.presets import Preset
from locum.tasks.match.settings import MatchSettings

ENHANCEMENTS = {"flattened": "evened out in light and contrast", "equalised": "equalised (CLAHE and gamma)"}
GEOMETRIES = {
    "refined": "A MAGSAC homography was refitted as a quadratic with its inliers chosen again, and refined three times"
    f" by correlating patches of {2 * HALF_PATCH + 1} pixels,"
    " with smooth local shifts.",
    "paper": "An LMedS homography was composed with a second one, found after warping and matching again.",
}


def describe_methods(settings: MatchSettings, preset: Preset, stages: Sequence[Stage]) -> str:
    method, kinds, streams = preset.method, {stage.kind for stage in stages}, {stage.stream for stage in stages}
    sentences = [
        f"Each retina's green channel was scaled to {method.side} pixels and {ENHANCEMENTS[method.enhancement]}."
    ]
    if "teacher" in kinds and not settings.teacher_model:
        sentences.append(
            f"The teacher was a {'light version of ' * preset.light}SuperRetina of width"
            f" {settings.teacher_width or preset.teacher_width}, with parallel kernels of"
            f" {', '.join(map(str, settings.kernels))} pixels."
        )
    if "student" in streams:
        sentences.append(
            f"The transformer was a Swin UNETR of feature size {settings.width}, with dropout of {settings.dropout:g}."
        )
    if streams != {"rootsift"}:
        sentences.append(
            f"Networks trained on batches of {preset.batch} crops of {preset.crop} pixels, each in two views with its"
            f" own {'lesions, ' * preset.diseased}blur, light and noise. The losses were Dice to the keypoints, with"
            f" keypoint expansion, Dice between the views, and a {'contrastive' if preset.contrastive else 'triplet'}"
            " loss on the descriptors."
        )
    if "distil" in kinds:
        sentences.append(
            "The student added Dice to the frozen teacher's heat map, and the descriptor loss with the teacher's"
            " descriptors as anchors."
        )
    sentences += [GEOMETRIES[method.geometry], "A pair was refused if too few patches agreed with the fit."]
    return " ".join(sentences)
