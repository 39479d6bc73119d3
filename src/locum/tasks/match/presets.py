"""The two recipes: the paper's, and the one that did best in a few minutes on a CPU."""

from dataclasses import dataclass

from locum.tasks.match.description import Method

ROOTSIFT_RATIO = 0.9


@dataclass(frozen=True)
class Views:
    """How far the second view of a crop is moved from the first."""

    degrees: float
    zooms: tuple[float, float]
    shift: float  # Of the side.


@dataclass(frozen=True)
class Preset:
    light: bool
    teacher_width: int
    descriptor: int
    crop: int
    batch: int
    views: Views
    diseased: bool  # Whether each view gets lesions, haze and a field's edge, besides blur, light and noise.
    contrastive: bool  # A softmax over every negative, or the paper's triplet.
    learning_rates: dict[str, float]
    epochs: int | None  # None follows the device. With a number, the rate is constant too.
    method: Method


PRESETS = {
    "default": Preset(
        light=True,
        teacher_width=16,
        descriptor=96,
        crop=192,
        batch=6,
        views=Views(25, (0.8, 1.25), 0.2),
        diseased=True,
        contrastive=True,
        learning_rates={"teacher": 4e-3, "student": 2e-3},
        epochs=None,
        method=Method(side=704, enhancement="flattened", radius=2, threshold=0, ratio=0.98, geometry="refined"),
    ),
    "paper": Preset(
        light=False,
        teacher_width=64,
        descriptor=256,
        crop=768,
        batch=2,
        views=Views(15, (0.9, 1.35), 0.1),
        diseased=False,
        contrastive=False,
        learning_rates={"teacher": 1e-4, "student": 1e-4},
        epochs=150,
        method=Method(side=768, enhancement="equalised", radius=10, threshold=0.01, ratio=0.9, geometry="paper"),
    ),
}
