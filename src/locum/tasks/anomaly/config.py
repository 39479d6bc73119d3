"""The settings of `locum train anomaly`, the sections of its plan, and the config of its saved model."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from locum.cohort.table import normalised_name
from locum.images.patches import SIDE_MULTIPLE
from locum.inference.config import Sigmas
from locum.preprocessing.plan import Plan, Preprocessing, Section, choice
from locum.tasks.contract import ModelConfig
from locum.tasks.settings import EncoderSettings, option
from locum.training.config import NetworkPlan, Optimizer, PatchAugmentation, Schedule, Share

Appearance = Literal["bright", "dark", "either"]
Threshold = Annotated[float, Field(gt=0, lt=1)]
DROPOUT_CHANNELS = 256  # The length of a generator's dropout input. Its widest decoder has fewer channels in all.


class AnomalySettings(EncoderSettings):
    target: str = option(..., "COLUMN", "The scan that shows the lesions. It is synthesised from --inputs.", "Data")
    mask: str | None = option(None, "COLUMN", "Lesion masks. Training uses only which slices are empty.", "Data")
    healthy: str | None = option(None, "COLUMN", "The column that says yes for each scan with no lesion.", "Data")
    roi: str | None = option(None, "COLUMN", "Masks of the organ to search. Default: the inside of the body.", "Data")
    mask_slices: Literal["all"] | None = option(None, "all", "Confirm that thin masks hold whole lesions.", "Data")

    # Every pydantic model already has an attribute `register`.
    register_scans: bool | None = option(
        None, "", "Register the inputs rigidly to the target. Default: for volumes.", "Preprocessing", alias="register"
    )

    lesions: Appearance | None = option(None, "bright|dark|either", "How lesions look (bright).", "Detection")
    false_positives: float | None = option(None, "N", "The false positives allowed per scan (3).", "Detection", gt=0)
    opening: int | None = option(None, "PIXELS", "Drop findings narrower than this (5).", "Detection", ge=1, le=99)

    width: int | None = option(None, "N", "Channels of the generator's first level (64).", "Networks", ge=4)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        names = list(map(normalised_name, filter(None, [*self.inputs, self.target, self.mask, self.healthy, self.roi])))
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{twice[0]}' is named twice. Inputs, target, mask, healthy and roi each need their own.")
        if self.teacher_weights not in (None, "none"):
            raise ValueError("This task has no teacher network. Leave out --teacher-weights.")
        return self


class SearchRegion(Section):
    """How the region that is searched for lesions is found, cropped and scaled."""

    tissue_level: float = choice(-1.4, "level above which a voxel is tissue", "Air is at −2, and tissue at 0.")
    body_gap: Share = choice(0.05, "widest gap closed in the body, as a share of the side", "Bone can be dark.")
    rim: Literal["if skin", "always"] = choice("if skin", "rim left out", "A skull-stripped brain is searched whole.")
    skin_contrast: PositiveFloat = choice(0.5, "contrast of a layer of skin or skull", "It is a quarter of the signal.")
    body_rim: float = choice(0.14, "its width, as a share of the body's depth", "Fat mimics lesions.", ge=0, lt=1)
    min_shown: Share = choice(0.2, "share of a slice's tissue that each scan must show", "Less means a blank slice.")
    max_unseen: Share = choice(0.1, "share of the region that may go unsearched without a warning")
    margin: NonNegativeInt = choice(6, "pixels kept around the region", "The generator needs context at the edge.")
    scaling: Literal["median", "zscore"] = choice("median", "scaling", "A lesion hardly moves it.", paper="zscore")
    centres_quantitative: bool = choice(False, "CT, PET and maps scaled too", "That would hide a widespread change.")
    darkest_tissue: PositiveFloat = choice(0.25, "lowest median, relative to the scan's", "A darker one is noise.")

    def unused(self) -> Collection[str]:
        return () if self.scaling == "median" else ("darkest_tissue",)


class GeneratorNetwork(NetworkPlan):
    """A 2D U-Net: `light` on a timm encoder, or the paper's `plain` one of seven layers."""

    architecture: Literal["light", "plain"] = choice("light", "U-Net", "It can start pretrained.", paper="plain")
    context: NonNegativeInt = choice(1, "neighbours on each side of a slice", "They add depth cheaply.", paper=0)
    decoder_width: int = choice(128, "greatest width of the decoder", ge=8, le=DROPOUT_CHANNELS // 2)
    skips: Literal["added", "concatenated"] = choice(
        "added", "skip connections", "Adding is quicker.", paper="concatenated"
    )
    dropout: float = choice(0.25, "spatial dropout in the decoder", paper=0.5, ge=0, lt=1)
    predicts_error: bool = choice(True, "predicts its own error", "It tells the gate where it errs.", paper=False)
    log_error_offset: float = choice(-1.5, "offset of the predicted log error", "It starts near the usual error.")
    healthy_mean: Literal["moving average", "final pass"] = choice(
        "moving average", "source of the healthy mean", "Only an ablation injects it.", paper="final pass"
    )
    mean_momentum: Share = choice(0.02, "momentum of the healthy mean", "It follows about the last fifty batches.")

    def unused(self) -> Collection[str]:
        unused = ["encoder"] * (self.architecture == "plain") + ["log_error_offset"] * (not self.predicts_error)
        return unused + ["mean_momentum"] * (self.healthy_mean == "final pass")


class Training(Section):
    """The generator's patches, its loss, and the validation that chooses its checkpoint."""

    patch_side: PositiveInt = choice(..., "side of a patch in pixels", ge=32, multiple_of=SIDE_MULTIPLE)
    by_area: bool = choice(True, "slices drawn by area", "An organ's small ends are healthy more often.", paper=False)
    adversarial: bool = choice(False, "adversarial loss", "It did not help on the development data.", paper=True)
    l1_weight: PositiveFloat = choice(100.0, "weight of L1 against the adversarial loss", "As in pix2pix.")
    error_weight: NonNegativeFloat = choice(0.2, "weight of the predicted error's loss against L1")
    discriminator_width: PositiveInt = choice(64, "width of the discriminator", "As in pix2pix.")
    validation_share: float = choice(0.2, "share of the training patients kept for validation", gt=0, lt=1)
    validation_batches: PositiveInt = choice(4, "batches in a validation")
    validations: PositiveInt = choice(10, "checkpoints that are validated")


class Synthesis(Section):
    """How the healthy image is sampled, by Monte Carlo dropout."""

    samples: int = choice(4, "dropout samples", "Each costs a pass through the decoder.", paper=8, ge=1, le=100)
    seed: NonNegativeInt = choice(0, "seed of the dropout", "A scan must always give the same result.")
    injection: bool = choice(False, "healthy mean injected", "It did not help on the development data.", paper=True)


class Postprocessing(Section):
    """How the difference between the real and the healthy image becomes a score from 0 to 1. Sizes are in pixels."""

    lesions: Appearance = choice("bright", "lesions in the target", "No --lesions was given.")
    saturation: PositiveFloat = choice(1.0, "difference at which scores level off", "Fat is far brighter.", paper=2.0)
    gate: Literal["soft", "hard", "none"] = choice("soft", "uncertainty gate", "It drops no voxel.", paper="hard")
    gate_percentile: float = choice(90.0, "percentile of uncertainty above which voxels are dropped", ge=0, le=100)
    smoothing: Sigmas = choice((0.7, 1.0, 1.0), "smoothing over slices, rows and columns", paper=(0.0, 0.0, 0.0))
    closing: PositiveInt = choice(3, "grey closing in pixels", "It fills pinholes.")
    opening: PositiveInt = choice(5, "grey opening in pixels", "It removes specks and thin edges.")
    central_share: float = choice(1.0, "central share kept", "A lesion may lie at the edge.", paper=0.8, gt=0, le=1)

    def unused(self) -> Collection[str]:
        return () if self.gate == "hard" else ("gate_percentile",)


class Thresholding(Section):
    """How the threshold on the score is chosen, on held-out cases."""

    false_positives: PositiveFloat = choice(3.0, "false positives allowed per scan", "No --false-positives was given.")
    standard_errors: NonNegativeFloat = choice(1.0, "standard errors to spare", "The limit must hold on new patients.")
    max_false_share: Share = choice(0.02, "share of the region that may be false", "One giant blob must not pass.")
    uses_lesions: bool = choice(True, "chosen on lesion masks, if any", "Healthy slices say nothing of sensitivity.")
    highest: tuple[Threshold, ...] = choice((0.999, 0.995, 0.99, 0.98, 0.965), "highest thresholds", max_length=50)
    divisions: int = choice(40, "divisions of the range for the lower thresholds", ge=2, le=200)
    fallback: Threshold = choice(0.5, "threshold if no case can choose one", "It is the middle of the range.")

    @property
    def thresholds(self) -> list[float]:
        """List the thresholds that are tried, strictest first. No score is above the first."""
        even, top = (step / self.divisions for step in range(1, self.divisions)), {1.0, *self.highest}
        return sorted(top | {each for each in even if each < min(top)}, reverse=True)


class OperatingPoint(Section):
    """The threshold that held-out cases chose."""

    threshold: float = choice(..., "score above which a voxel is lesion")


class AnomalyPlan(Plan):
    preprocessing: Preprocessing  # The target comes first.
    region: SearchRegion
    network: GeneratorNetwork
    training: Training
    augmentation: PatchAugmentation
    schedule: Schedule
    discriminator_optimizer: Optimizer
    synthesis: Synthesis
    postprocessing: Postprocessing
    thresholding: Thresholding


class AnomalyConfig(ModelConfig):
    mask: str  # The columns of the lesion masks, the marks of healthy scans, and the regions of interest.
    healthy: str | None
    roi: str | None
    preprocessing: Preprocessing  # The target comes first.
    region: SearchRegion
    network: GeneratorNetwork | None  # Without one, the healthy image is the region's usual tissue everywhere.
    synthesis: Synthesis
    postprocessing: Postprocessing
    thresholding: Thresholding
    operating_point: OperatingPoint | None = None
