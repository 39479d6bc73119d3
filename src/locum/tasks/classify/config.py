"""The settings of `locum train classify`, the sections of its plan, and the config of its saved model."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from locum.preprocessing.plan import Plan, Preprocessing, Section, Shape, choice
from locum.tasks.contract import ModelConfig
from locum.tasks.settings import CommaSeparated, EncoderSettings, Names, TeacherSettings, flag, option
from locum.training.config import NetworkPlan, ScanAugmentation, Schedule, Share

Architecture = Literal["slices", "vit", "video"]
Box = Annotated[list[PositiveFloat] | None, CommaSeparated]
NETWORKS = "slices|vit|video"
FIXED_BY_A_MODEL = ("weights", "encoder", "network", "width", "size", "roi", "box", "centre", "learning_rate")


Size = Annotated[Shape | None, CommaSeparated]
NETWORK_HELP = "The network: a 2D CNN over slices, a 3D ViT, or R(2+1)D."
WIDTH_HELP = "Features of the ViT (768), or of a CNN's first stage (64)."


class ClassifySettings(EncoderSettings, TeacherSettings):
    label: str = option("label", "COLUMN", "The column of classes.", "Data")
    positive: str | None = option(None, "CLASS", "Which of two classes is the finding.", "Data")
    unlabelled: Path | None = option(None, "TABLE", "More scans of the clinic's kind, for pre-training.", "Data")

    teacher_inputs: Names = option([], "COLUMNS", "The scans that only the teacher reads.", "Teacher")
    teacher_cases: Path | None = option(None, "TABLE", "The teacher's own cohort, if it is unpaired.", "Teacher")
    teacher_label: str | None = option(None, "COLUMN", "The teacher's labels, if not named as --label.", "Teacher")
    teacher_positive: str | None = option(None, "CLASS", "The teacher's class that means --positive.", "Teacher")
    teacher_classes: dict[str, str] | None = option(
        None, "THEIRS=OURS,...", "The student's class for each of the teacher's classes.", "Teacher"
    )
    distil: Literal["probabilities", "features"] = option(
        "probabilities", "probabilities|features", "What the student learns to copy from the teacher.", "Teacher"
    )
    alpha: float = option(0.85, "X", "The teacher's share of the loss is alpha^epoch.", "Teacher", gt=0, lt=1)

    roi: str | None = option(None, "COLUMN", "Masks of the region to crop to.", "Preprocessing")
    box: Box = option(None, "MM[,MM,MM]", "Crop to this box: left-right, back-front, foot-head.", "Preprocessing")
    centre: str | None = option(None, "COLUMN|X,Y,Z", "The box's centre in RAS mm, if not the scan's.", "Preprocessing")
    size: Size = option(None, "SLICES,ROWS,COLUMNS", "The grid that scans are resampled to.", "Preprocessing")
    clahe: bool | None = option(None, "", "Equalise the contrast of volumes with 3D CLAHE.", "Preprocessing")
    # Every pydantic model already has an attribute `register`.
    register_scans: bool = option(False, "", "Register each case's volumes rigidly.", "Preprocessing", alias="register")
    teacher_roi: str | None = option(None, "COLUMN", "Masks of the teacher's region to crop to.", "Preprocessing")
    teacher_box: Box = option(None, "MM[,MM,MM]", "The box in mm that the teacher crops to.", "Preprocessing")
    teacher_centre: str | None = option(None, "COLUMN|X,Y,Z", "The centre of the teacher's box.", "Preprocessing")
    teacher_size: Size = option(None, "FRAMES,ROWS,COLUMNS", "The grid of the teacher's scans.", "Preprocessing")

    network: Architecture | None = option(None, NETWORKS, NETWORK_HELP, "Networks")
    width: int | None = option(None, "N", WIDTH_HELP, "Networks", ge=4)
    depth: int = option(12, "N", "The number of blocks of a ViT.", "Networks", ge=1)
    learning_rate: float | None = option(None, "X", "The student's rate after pre-training.", "Networks", gt=0)
    teacher_network: Architecture | None = option(None, NETWORKS, "The teacher's network.", "Networks")
    teacher_encoder: str | None = option(None, "NAME", "The teacher's timm encoder.", "Networks")
    teacher_width: int | None = option(None, "N", "The width of the teacher's network.", "Networks", ge=4)
    teacher_learning_rate: float | None = option(None, "X", "The teacher's learning rate.", "Networks", gt=0)

    @field_validator("teacher_classes", mode="before")
    @classmethod
    def _parse_map(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        pairs = [[name.strip() for name in pair.split("=")] for pair in value.split(",")]
        if any(len(pair) != 2 for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
            raise ValueError("name each of the teacher's classes once, as in absent=obliterated,present=normal")
        return dict(pairs)

    @field_validator("box", "teacher_box")
    @classmethod
    def _three_sides(cls, sides: list[float] | None) -> list[float] | None:
        if sides is not None and len(sides) not in (1, 3):
            raise ValueError("give one side, or three")
        return sides and sides * (3 // len(sides))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.refuse_with_teacher_model(*(f"teacher_{name}" for name in FIXED_BY_A_MODEL))
        of_teacher = [name for name in type(self).model_fields if name.startswith("teacher_")]
        needs = {} if self.teacher_model else dict.fromkeys(of_teacher, "teacher_inputs")
        needs |= dict.fromkeys(["teacher_label", "teacher_positive", "teacher_classes"], "teacher_cases")
        faults = [
            f"{flag(name)} needs {flag(needed)}."
            for name, needed in needs.items()
            if getattr(self, name) and not getattr(self, needed)
        ]
        rivals = [("roi", "centre"), ("teacher_roi", "teacher_centre"), ("teacher_positive", "teacher_classes")]
        faults += [
            f"Give {flag(one)} or {flag(other)}, not both."
            for one, other in rivals
            if getattr(self, one) and getattr(self, other)
        ]
        if faults:
            raise ValueError(" ".join(faults))
        return self


class ClassifierNetwork(NetworkPlan):
    """A 2D CNN over `slices`, the paper's 3D `vit`, or its R(2+1)D-18 `video` network, and how it is pooled."""

    architecture: Architecture = choice("slices", "network", "A hundred scans are too few for a ViT.", paper="vit")
    depth: PositiveInt = choice(12, "transformer blocks", "This is the paper's.")
    dropped_stages: int = choice(..., "last stages dropped", ge=0, le=3)
    motion: bool = choice(..., "differences between frames")
    rotation_tta: bool = choice(..., "averaged over four rotations")
    slab: PositiveInt = choice(1, "slices or frames in a slab", "Each is read by itself.")
    top_hat: PositiveInt | None = choice(9, "top-hat width in pixels", "Smaller things are amplified.", paper=None)
    top_hat_gain: PositiveFloat = choice(4.0, "top-hat gain", "A small finding must stand out from organs' edges.")
    pooling: Literal["centre", "mean"] = choice(..., "pooling of the mean")
    centre_in_plane: PositiveFloat = choice(0.35, "pooling width in plane", "The crop's edge is at 1.")
    centre_through_plane: PositiveFloat = choice(0.5, "pooling width across slices", "The last slice is at 1.")
    centre_floor: NonNegativeFloat = choice(0.02, "pooling weight added everywhere", "The edge must count a little.")
    peaks: bool = choice(False, "peaks and their positions pooled too")
    peaks_by_place: bool = choice(False, "features standardised at each place")
    peak_sharpness: PositiveFloat = choice(4.0, "sharpness of the soft maximum", "One place must outweigh a thousand.")
    peak_gains: tuple[NonNegativeFloat, NonNegativeFloat] = choice((0.5, 0.25), "gains on peaks and on positions")
    peak_epsilon: PositiveFloat = choice(0.03, "variance added in standardising", "Noise in air must not be a peak.")
    attenuations: tuple[Share, ...] = choice(
        (0.5, 0.1), "weights tried on the mean or on the peaks", "Either may overfit, as the other folds will show."
    )
    projection: PositiveInt | None = choice(None, "width of a linear projection", "No features are matched.")

    def unused(self) -> Collection[str]:
        unused = {"vit": ["encoder"], "video": ["encoder", "depth"], "slices": ["depth"]}[self.architecture]
        unused += ["dropped_stages", "motion", "rotation_tta", "slab", "top_hat"] * (self.architecture != "slices")
        unused += ["top_hat_gain"] * (self.architecture != "slices" or not self.top_hat)
        unused += ["peaks_by_place", "peak_sharpness", "peak_gains", "peak_epsilon", "attenuations"] * (not self.peaks)
        unused += ["centre_in_plane", "centre_floor"] * (self.pooling != "centre")
        return unused + ["centre_through_plane"] * (self.pooling != "centre" or self.motion)


class Masking(Section):
    """The masked auto-encoder of the arms that pre-train."""

    share: float = choice(0.5, "share of patches hidden in pre-training", "This is the paper's.", gt=0, lt=1)
    decoder_depth: PositiveInt = choice(2, "blocks of a ViT's decoder", "The paper says only that it is light.")


class Distillation(Section):
    why = "This is the paper's."
    target: Literal["probabilities", "features"] = choice("probabilities", "what is matched")
    alpha: float = choice(0.85, "α", gt=0, lt=1)
    epochs: PositiveInt = choice(10, "epochs over which α is raised")
    label_smoothing: Share = choice(0.2, "label smoothing of the control", Section.why)


class Saliency(Section):
    """The parts of a scan that an occlusion map covers in turn."""

    cells: int = choice(8, "cells along a side, of which 2 × 2 are covered", ge=2)
    slabs: PositiveInt = choice(4, "slabs of slices")


class OperatingPoint(Section):
    """Probabilities are softmax(scale · logits + bias), where the logits are a weighted sum of the network's parts.

    Of two classes, the second is predicted from `threshold` up. Of more, it is the likeliest relative to `priors`.
    """

    scale: float = choice(..., "calibration scale")
    bias: tuple[float, ...] = choice(..., "calibration bias")
    threshold: float | None = choice(None, "threshold")
    priors: tuple[float, ...] | None = choice(None, "shares of the classes")
    part_weights: tuple[float, float] = choice((1.0, 1.0), "weights of the mean's and the peaks' logits")


class ClassifyPlan(Plan):
    preprocessing: Preprocessing
    network: ClassifierNetwork
    augmentation: ScanAugmentation
    teacher_preprocessing: Preprocessing | None = None
    teacher_network: ClassifierNetwork | None = None
    teacher_augmentation: ScanAugmentation | None = None
    balanced: bool = choice(True, "classes drawn equally often", "A rare one is then in most batches.", paper=False)
    pretrains: bool = choice(False, "student pre-trained by masking", "It did not help on public data.", paper=True)
    pretraining_spacing: PositiveFloat | None = choice(None, "spacing in mm of uncropped unlabelled scans", paper=1.0)
    masking: Masking
    distillation: Distillation | None
    schedules: dict[str, Schedule]
    saliency: Saliency


class ClassifyConfig(ModelConfig):
    label: str  # The column of the labels in training.
    classes: list[str]
    roi: str | None  # The column of masks to crop to.
    centre: str | None  # The column of points to crop around, or one point.
    preprocessing: Preprocessing
    network: ClassifierNetwork
    saliency: Saliency
    balanced: bool = True  # Whether training drew the classes equally often.
    operating_point: OperatingPoint | None = None
