"""The settings of `locum train segment`, the sections of its plan, and the config of its saved model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from locum.cohort.datasets import as_columns
from locum.cohort.table import normalised_name
from locum.errors import InputError
from locum.images.patches import SIDE_MULTIPLE
from locum.inference.config import OperatingPoint, Postprocessing, SlidingWindow
from locum.preprocessing.labels import Labels, Missing
from locum.preprocessing.plan import Plan, Preprocessing, Section, choice
from locum.tasks.contract import ModelConfig
from locum.tasks.segment.structures import Groups, LabelNames, MaskOptions, for_references
from locum.tasks.settings import CommaSeparated, EncoderSettings, Names, TeacherSettings, flag, option
from locum.training.config import NetworkPlan, PatchAugmentation, Schedule, Share

Dimensions = Literal["2d", "slices", "3d"]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat] | None, CommaSeparated]
MAX_OPTIONAL = 4  # Every combination of them is scored.


def _fits_the_network(patch: list[int] | None) -> list[int] | None:
    if patch and (len(patch) not in (2, 3) or any(side % SIDE_MULTIPLE or side < 32 for side in patch[-2:])):
        raise ValueError(f"give two or three sides; rows and columns must be multiples of {SIDE_MULTIPLE}, from 32")
    return patch


PatchOption = Annotated[list[PositiveInt] | None, CommaSeparated, AfterValidator(_fits_the_network)]
PatchSize = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], AfterValidator(_fits_the_network)]


class SegmentSettings(EncoderSettings, TeacherSettings):
    mask: str = option("mask", "COLUMN", "The column of masks.", "Data")
    labels: LabelNames = option(None, "VALUE=NAME,...", "Names for the masks' values, as in 1=liver,2=spleen.", "Data")
    structures: Groups = option(
        None, "NAME[=A+B],...", "Learn only these structures. gtv=GTV-1+gtv_mass merges spellings.", "Data"
    )
    regions: Groups = option(None, "NAME=A+B,...", "Learn nested regions, as in whole=1+2+4,core=1+4.", "Data")
    missing_structures: Missing | None = option(
        None, "absent|undrawn", "What it means that a mask lacks a structure that others have.", "Data"
    )
    ignore_label: PositiveInt | None = option(None, "VALUE", "The value of voxels that nobody labelled.", "Data")
    mask_slices: Literal["all", "drawn"] | None = option(
        None, "all|drawn", "With 'drawn', a mask's empty slices are unknown, and not background.", "Data"
    )
    optional_inputs: Names = option(
        [], "COLUMNS", "Scans that the model uses when a case has them.", "Data", max_length=MAX_OPTIONAL
    )
    keep_masks: float = option(
        1.0, "SHARE", "Train with the masks of only this share of patients, and test on all.", "Data", gt=0, le=1
    )
    always_present: bool = option(False, "", "Every scan has a lesion, so keep even a faint finding.", "Data")

    teacher_inputs: Names = option([], "COLUMNS", "All the scans that the teacher reads.", "Teacher")
    unlabelled: Path | None = option(None, "TABLE", "More cases for the teacher to label.", "Teacher")

    # Every pydantic model already has an attribute `register`.
    register_scans: bool = option(
        False, "", "Register each case's scans rigidly to its first.", "Preprocessing", alias="register"
    )
    dimensions: Dimensions | None = option(
        None, "2d|slices|3d", "Predict from one slice, from it and its neighbours, or in 3D.", "Preprocessing"
    )
    spacing: Spacing = option(None, "SLICE,PIXEL", "The voxel size in mm that scans are resampled to.", "Preprocessing")
    patch: PatchOption = option(None, "[SLICES,]ROWS,COLUMNS", "The size of a training patch.", "Preprocessing")

    width: int | None = option(None, "N", "Channels of the U-Net's first level (64; paper: 32).", "Networks", ge=4)
    teacher_encoder: str | None = option(None, "NAME", "The teacher's timm encoder.", "Networks")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.inputs = as_columns(self.table, self.inputs)
        self.refuse_with_teacher_model("teacher_weights", "teacher_encoder", "spacing", "dimensions")
        faults = [
            f"{flag(name)} needs --teacher-inputs."
            for name in ("unlabelled", "teacher_weights", "teacher_encoder")
            if getattr(self, name) and not (self.teacher_inputs or self.teacher_model)
        ]
        for names in (self.inputs + self.optional_inputs, self.teacher_inputs):
            if len(set(map(normalised_name, names))) < len(names):
                faults.append(f"A column is named twice in {','.join(names)}. Name each once.")
        if normalised_name(self.mask) in map(normalised_name, self.inputs + self.optional_inputs + self.teacher_inputs):
            faults.append(f"'{self.mask}' holds the answers, so it cannot be an input too.")
        if self.patch and len(self.patch) == 3 and self.dimensions != "3d":
            faults.append("--patch with three sides needs --dimensions 3d.")
        if self.mask_slices == "drawn" and self.dimensions == "3d":
            faults.append("--mask-slices drawn would teach a 3D network little. Leave out --dimensions 3d.")
        if faults:
            raise ValueError(" ".join(faults))
        return self


class Patch(Section):
    """What the networks see at once."""

    dimensions: Dimensions = choice(..., "dimensions")
    context: NonNegativeInt = choice(1, "neighbours on each side of a slice", "They add depth at little cost.")
    size: PatchSize = choice(..., "slices, rows and columns")

    def unused(self) -> Collection[str]:
        return () if self.dimensions == "slices" else ("context",)

    @property
    def is_3d(self) -> bool:
        return self.dimensions == "3d"

    @property
    def neighbours(self) -> int:
        return self.context if self.dimensions == "slices" else 0


class SegmentNetwork(NetworkPlan):
    """A U-Net: `light` on a timm encoder, the paper's `plain` student, or its `fused` teacher."""

    architecture: Literal["light", "plain", "fused"] = choice("light", "U-Net", "It learns soonest.", paper="plain")
    upscale: float = choice(1.0, "upscaling of slices", "Only a standard 2D encoder on small slices gains.", ge=1, le=4)
    levels: int = choice(5, "levels", "The paper has ten layers in all.", ge=2, le=8)
    decoder_width: PositiveInt = choice(128, "greatest width of the decoder")
    narrow_below: int = choice(32, "width of the last layer below which it is narrow", "Wider ones did not stall.")
    foreground_logit: float = choice(-3.0, "initial foreground logit if narrow", "From even odds it may stall.")

    def unused(self) -> Collection[str]:
        return ("levels",) if self.architecture == "light" else ("encoder", "decoder_width")


class Sampling(Section):
    """How a batch's patches are drawn."""

    foreground_share: Share = choice(0.5, "share of patches on foreground", "Few random patches hit a small lesion.")
    locations: PositiveInt = choice(20, "foreground voxels sampled in each slice")
    optional_dropout: Share = choice(0.5, "dropout of optional inputs", "The model must work with and without them.")
    min_labelled_share: float = choice(0.3, "least share of patches with reference masks", gt=0, le=1)
    max_partial_share: float = choice(0.25, "most of the teacher's patches that lack a scan", paper=0.0, ge=0, lt=1)


class Augmentation(PatchAugmentation):
    fade_probability: Share = choice(0.5, "share of lesions faded", "A small cohort has few faint ones.", paper=0.0)
    max_fading: Share = choice(0.7, "most of a lesion's contrast removed")

    def unused(self) -> Collection[str]:
        return [*super().unused(), *([] if self.fade_probability else ["max_fading"])]


class Distillation(Section):
    """What the student learns from its teacher: soft targets for the `output`, or one of the paper's five variants."""

    transfer: Literal["output", "m1", "m2", "m3", "m4", "m5"] = choice("output", "layers matched", paper="m5")
    weight: NonNegativeFloat = choice(0.5, "weight of the distillation loss", "This is the paper's.")
    batch_share: Share = choice(0.5, "share of a batch that the teacher sees", "All of it would slow each step.")
    swap_probability: Share = choice(0.35, "share of patches with a similar sequence swapped in")
    swap_min_correlation: float = choice(0.65, "correlation that makes a sequence similar")
    swap_radius: NonNegativeInt = choice(4, "pixels around a lesion that are correlated")
    swap_cases: PositiveInt = choice(30, "cases that are correlated")
    pseudo_label_threshold: PositiveInt = choice(50, "threshold of pseudo-labels in percent", "No case can tune it.")
    pseudo_label_min_kept: Share = choice(0.97, "share of reference voxels that their component rule must keep")

    def unused(self) -> Collection[str]:
        only_default = [name for name in Distillation.model_fields if name.startswith(("batch", "swap"))]
        return () if self.transfer == "output" else only_default


class SegmentPlan(Plan):
    preprocessing: Preprocessing  # Of every column that any network reads.
    patch: Patch
    network: SegmentNetwork
    teacher_network: SegmentNetwork | None = None
    sampling: Sampling
    augmentation: Augmentation
    distillation: Distillation | None
    schedule: Schedule
    teacher_schedule: Schedule | None = None
    sliding_window: SlidingWindow
    postprocessing: Postprocessing


class SegmentConfig(ModelConfig):
    mask: str  # The column of the masks in training.
    labels: Labels
    optional: list[str]  # The columns that a case may lack.
    preprocessing: Preprocessing
    patch: Patch
    network: SegmentNetwork
    sliding_window: SlidingWindow
    postprocessing: Postprocessing
    operating_point: OperatingPoint | None = None

    def for_table(self, table: Path, options: Mapping[str, Any]) -> Self:
        try:
            return self.replace(labels=for_references(self.labels, MaskOptions(**options), table))
        except ValidationError as error:
            raise InputError(*map(SegmentSettings.explain, error.errors())) from None
