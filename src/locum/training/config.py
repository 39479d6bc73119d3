"""The sections of a plan that say how a network is trained."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from locum.preprocessing.plan import Section, choice

Share = Annotated[float, Field(ge=0, le=1)]


class NetworkPlan(Section):
    """What every network's section has. A saved model does not store `weights`, which may be a path."""

    weights: str = choice("none", "initial weights", exclude=True)
    encoder: str | None = choice(None, "timm encoder", "This network is not built on timm.")
    width: PositiveInt | None = choice(None, "width", "The network keeps its standard width.")


class Optimizer(Section):
    """The settings of AdamW, which is Adam if there is no weight decay."""

    learning_rate: PositiveFloat = choice(..., "learning rate")
    weight_decay: NonNegativeFloat = choice(0.05, "weight decay")
    momentum: float = choice(0.9, "momentum (β₁)", "This is Adam's usual value.", ge=0, lt=1)
    cosine_decay: bool = choice(True, "cosine decay")
    warm_up: float = choice(0.1, "share of the steps that warm up", gt=0, le=1)

    def unused(self) -> Collection[str]:
        return () if self.cosine_decay else ("warm_up",)


class Schedule(Optimizer):
    """How long a stage trains. `--steps` and `--minutes` replace or scale the number of epochs."""

    epochs: PositiveFloat = choice(..., "epochs")
    batch_size: PositiveInt = choice(..., "batch size")


class ScanAugmentation(Section):
    """Augmentation of whole scans. Intensities are in standard deviations. Nothing is flipped or played backwards."""

    enabled: bool = choice(True, "augmented", "A hundred patients are soon memorised.", paper=False)
    rotation: NonNegativeFloat = choice(15.0, "rotation in degrees", "More would hide which side is which.")
    pinned_edges: bool = choice(True, "movement fades out at the edges", "Nothing may be moved out of view.")
    shift: Share = choice(0.05, "shift as a share of the side")
    scale: Share = choice(0.1, "scaling")
    log_gamma: NonNegativeFloat = choice(0.4, "log gamma")
    contrast: NonNegativeFloat = choice(0.2, "contrast")
    brightness: NonNegativeFloat = choice(0.2, "brightness")
    shading: NonNegativeFloat = choice(0.1, "shading", "More would hide a faint finding.")
    shading_knots: PositiveInt = choice(6, "shading knots along a side")
    noise: NonNegativeFloat = choice(0.1, "noise", "More would hide a small finding.")
    quantitative_noise: NonNegativeFloat = choice(0.025, "noise on CT, PET and maps", "Nothing else varies them.")
    erase_tiles: PositiveInt = choice(8, "tiles along a side, for erasing")
    max_erased: Share = choice(0.0, "largest share of tiles erased", "A tile may hold the whole finding.")
    slice_share: float = choice(1.0, "share of the slices in a batch", "Every slice or frame is needed.", gt=0, le=1)

    def unused(self) -> Collection[str]:
        return super().unused() or ["erase_tiles"] * (not self.max_erased)


class PatchAugmentation(Section):
    """Augmentation of patches and their labels. Intensities are relative to the median tissue."""

    flip: bool = choice(True, "flipped left to right")
    rotation: NonNegativeFloat = choice(20.0, "rotation in degrees")
    log_scale: NonNegativeFloat = choice(0.2, "log scaling")
    margin: float = choice(1.25, "size at which a patch is cut out", "Rotation needs pixels at the corners.", ge=1)
    intensity: bool = choice(True, "intensities varied")
    log_gain: NonNegativeFloat = choice(0.15, "log gain")
    log_gamma: NonNegativeFloat = choice(0.25, "log gamma")
    shading: NonNegativeFloat = choice(0.02, "shading", "More would pass for a faint lesion.")
    shading_knots: PositiveInt = choice(6, "shading knots along a side")
    noise: NonNegativeFloat = choice(0.05, "noise")
    quantitative_noise: NonNegativeFloat = choice(0.0125, "noise on CT, PET and maps", "Nothing else varies them.")

    def unused(self) -> Collection[str]:
        varied = "log_gain", "log_gamma", "shading", "shading_knots", "noise", "quantitative_noise"
        return () if self.intensity else varied

    def with_margin(self, side: int) -> int:
        return 2 * round(side * self.margin / 2)
