"""The settings of `locum train match`, the sections of its plan, and the config of its saved model.

Lengths are in working pixels: those of a retina that has been cropped, and scaled to `Preprocessing.side`.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from locum.preprocessing.plan import Plan, Section, choice
from locum.tasks.contract import ModelConfig
from locum.tasks.settings import CommaSeparated, TeacherSettings, option
from locum.training.config import Schedule, Share

SIDE_MULTIPLE = 64  # The transformer's deepest level is downsampled by this factor.
FROM_PAPER, FROM_FIRE = "This is the paper's.", "The geometry was designed on the FIRE pairs."


def _all_odd(sizes: Sequence[int] | None) -> Sequence[int] | None:
    if any(size % 2 == 0 for size in sizes or ()):
        raise ValueError("the sizes must be odd, as in 1,3,5")
    return sizes


KernelsOption = Annotated[list[PositiveInt] | None, CommaSeparated, AfterValidator(_all_odd)]
Kernels = Annotated[tuple[PositiveInt, ...], AfterValidator(_all_odd)]
Thresholds = tuple[PositiveFloat, ...]
Noise = tuple[PositiveInt, NonNegativeFloat]  # Its grain in pixels, and its strength.
Lesion = tuple[PositiveInt, Share, float, float]  # Its grain, its probability in a patch, and its range of intensity.


class MatchSettings(TeacherSettings):
    keypoints: str | None = option(None, "COLUMN", "The column of point files, each with x and y.", "Data")
    vessels: str | None = option(None, "COLUMN", "The column of vessel masks, whose junctions are keypoints.", "Data")
    pairs: Path | None = option(None, "TABLE", "Pairs with control points: the test set, in place of folds.", "Data")

    side: int | None = option(None, "N", "The width that each retina is scaled to.", "Preprocessing", ge=192, le=2048)
    patch: int | None = option(None, "N", "The side of a training patch.", "Preprocessing", gt=0, multiple_of=64)

    width: int | None = option(
        None, "N", "Feature size of the Swin UNETR student (24).", "Networks", gt=0, multiple_of=12
    )
    dropout: float | None = option(None, "SHARE", "Dropout of the Swin UNETR student (0.5).", "Networks", ge=0, lt=1)
    teacher_width: int | None = option(None, "N", "The CNN's first-level channels (16; paper: 64).", "Networks", ge=4)
    kernels: KernelsOption = option(None, "SIZES", "The CNN's parallel kernel sizes (1,3,5).", "Networks", min_length=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.refuse_with_teacher_model("teacher_weights", "teacher_width", "kernels")
        faults = ["--inputs takes one column here: that of the photographs."] * (len(self.inputs) > 1)
        if self.pairs and self.split_by:
            faults.append("--pairs takes the place of folds. Leave out --split-by.")
        if faults:
            raise ValueError(" ".join(faults))
        return self


class Preprocessing(Section):
    """How the camera's field of view is found, and how its green channel is scaled and enhanced."""

    side: int = choice(704, "working width in pixels", paper=768, ge=64, le=4096)
    outline_side: PositiveInt = choice(384, "size at which the field of view is found")
    outline_opening: PositiveInt = choice(5, "opening of the field of view", "It removes burned-in text.")
    outline_percentile: float = choice(90.0, "percentile taken as the retina's contrast", ge=0, le=100)
    outline_threshold: Share = choice(0.15, "threshold as a share of that contrast")
    max_outside: Share = choice(0.25, "largest share of contrast cropped away", "With more, there is no plain border.")
    rim: NonNegativeInt = choice(5, "pixels dropped at the field's edge", "The edge is not the eye's.", paper=0)
    clahe: bool = choice(False, "CLAHE for the networks", "They get local contrast normalisation.", paper=True)
    smoothing: PositiveFloat = choice(0.6, "sigma of the smoothing")
    background_window: PositiveInt = choice(31, "window of the local background")
    background_floor: PositiveFloat = choice(0.2, "floor added to the background", "Dark areas would amplify noise.")
    contrast_window: PositiveInt = choice(97, "window of the local contrast")
    contrast_floor: NonNegativeFloat = choice(0.5, "floor added to the contrast", "Flat areas would amplify noise.")
    max_value: PositiveFloat = choice(5.0, "clipping of the normalised intensities")
    clahe_clip_limit: PositiveFloat = choice(2.0, "CLAHE clip limit", FROM_PAPER)
    clahe_tiles: PositiveInt = choice(8, "CLAHE tiles along a side", FROM_PAPER)
    gamma: PositiveFloat = choice(1.2, "gamma after CLAHE", FROM_PAPER)
    clahe_scale: tuple[float, PositiveFloat] = choice(
        (128.0, 48.0), "offset and divisor of a network's CLAHE input", paper=(0.0, 255.0)
    )


class Junctions(Section):
    """How keypoint labels are taken from a vessel mask."""

    threshold: Share = choice(0.3, "vessel share of a downsampled pixel", "At a half, thin vessels would break.")
    max_spur: NonNegativeInt = choice(4, "longest spur pruned from the skeleton", "It is a bump on a vessel.")
    merge_radius: PositiveInt = choice(2, "radius within which forks merge", "A crossing often thins to two forks.")


class KeypointNetwork(Section):
    """What the CNN and the transformer both have. A saved model does not store `weights`, which may be a path."""

    weights: str = choice("none", "initial weights", "Locum fetches no keypoint weights.", exclude=True)
    light: bool = choice(True, "half resolution and batch normalisation", "It suits a CPU.", paper=False)
    descriptor_size: PositiveInt = choice(96, "length of a descriptor", paper=256)
    logit_offset: float = choice(-3.0, "offset added to the heat map's logits", "Few pixels are keypoints.", paper=0.0)


class Cnn(KeypointNetwork):
    width: PositiveInt = choice(16, "channels of the first level", "It suits a CPU.", paper=64)
    kernels: Kernels = choice((1, 3, 5), "parallel kernel sizes", FROM_PAPER)  # With none, kernels are plain 3 × 3.
    head_layers: int = choice(1, "convolutions in the detector's head", paper=3, ge=1, le=16)

    def unused(self) -> Collection[str]:
        return ("head_layers",) if self.light else ()


class Transformer(KeypointNetwork):
    width: PositiveInt = choice(24, "feature size of the Swin UNETR", FROM_PAPER, multiple_of=12)
    dropout: float = choice(0.5, "dropout", FROM_PAPER, ge=0, lt=1)


class Sampling(Section):
    """How a training patch is drawn, and how its second view is moved from its first."""

    patch: PositiveInt = choice(192, "side of a patch", "It suits a CPU.", paper=768, multiple_of=SIDE_MULTIPLE)
    min_labelled_share: Share = choice(0.5, "least share of patches with keypoint labels", paper=0.0)
    inset: Share = choice(1 / 3, "least distance of a patch's centre from the edge, in patches", paper=0.5)
    flip: bool = choice(True, "flipped left to right", "Left and right eyes mirror each other.", paper=False)
    rotation: NonNegativeFloat = choice(360.0, "rotation in degrees", "Vessels run in every direction.", paper=0.0)
    log_scale: NonNegativeFloat = choice(0.25, "log scaling", "Cameras' fields of view differ.", paper=0.0)
    label_margin: NonNegativeInt = choice(4, "margin within which labels outside a patch are kept")
    view_rotation: NonNegativeFloat = choice(25.0, "second view's rotation in degrees", paper=15.0)
    view_scales: tuple[PositiveFloat, PositiveFloat] = choice((0.8, 1.25), "second view's scales", paper=(0.9, 1.35))
    view_shift: Share = choice(0.2, "second view's shift as a share of the side", paper=0.1)
    view_shear: Share = choice(0.04, "second view's shear", paper=0.0)


class Lesions(Section):
    """Synthetic disease, and a false edge of the field of view. Each view of a patch gets its own."""

    enabled: bool = choice(True, "lesions added", "Disease changes a retina between visits.", paper=False)
    exudates: Lesion = choice((3, 0.35, 0.5, 5.0), "exudates: grain, probability, darkest, brightest")
    haemorrhages: Lesion = choice((5, 0.2, -4.0, -1.0), "haemorrhages: grain, probability, darkest, brightest")
    blots: Lesion = choice((14, 0.35, -4.0, 3.0), "blots and scars: grain, probability, darkest, brightest")
    haze: Lesion = choice((48, 0.2, -0.5, 0.5), "haze: grain, probability, darkest, brightest")
    clustering: Noise = choice((48, 0.7), "clustering: grain and strength")
    thresholds: tuple[float, float] = choice((0.8, 1.8), "range of the noise level at which a lesion begins")
    sharpness: PositiveFloat = choice(2.0, "sharpness of a lesion's border")
    edge_probability: Share = choice(0.3, "share of views with a false edge", "A small overlap is all near an edge.")
    edge_distances: tuple[float, float] = choice((0.1, 0.9), "that edge's distance from the centre, in half sides")


class Jitter(Section):
    """The paper's only change of appearance, which is to the brightness and contrast of the second view."""

    why = "SuperRetina's authors use this."
    enabled: bool = choice(False, "second view jittered", "Both views get stronger changes.", paper=True)
    probability: Share = choice(0.6, "share of second views that are jittered")
    brightness: Share = choice(0.4, "largest relative change of brightness")
    contrast: Share = choice(0.3, "largest relative change of contrast")


class Augmentation(Section):
    """How the image quality of each view is varied. Intensities are about 0 ± 1."""

    enabled: bool = choice(True, "blur, shading and noise added", "Photographs differ in quality.", paper=False)
    blur: tuple[PositiveFloat, NonNegativeFloat] = choice((0.3, 2.5), "sigma of the blur: least, and most added")
    blur_radius: PositiveInt = choice(6, "radius of the blur's kernel")
    log_contrast: tuple[float, float] = choice((-0.5, 0.3), "range of log contrast")
    shading: Noise = choice((64, 0.3), "shading: grain and strength")
    texture: Noise = choice((8, 0.6), "texture: grain and strength")
    noise: Noise = choice((2, 0.8), "noise: grain and strength")
    max_value: PositiveFloat = choice(5.0, "clipping of the intensities")
    lesions: Lesions
    jitter: Jitter


class Losses(Section):
    """SuperRetina's losses and keypoint expansion, and the inpainting of the pre-trained arm."""

    label_sigma: PositiveFloat = choice(2.5, "sigma of a keypoint's label")
    label_radius: NonNegativeInt = choice(6, "radius of a keypoint's label", FROM_PAPER)
    cell: PositiveInt = choice(16, "side of a cell, which offers one detection", le=SIDE_MULTIPLE)
    pixels_per_point: PositiveInt = choice(400, "pixels of a patch for each descriptor", le=SIDE_MULTIPLE**2)
    min_distance: NonNegativeFloat = choice(8.0, "distance within which two points are the same")
    contrastive: bool = choice(True, "contrastive loss in place of the triplet", "It uses all negatives.", paper=False)
    batch_negatives: bool = choice(True, "negatives from other patches too", "A small patch has few.", paper=False)
    temperature: PositiveFloat = choice(0.07, "temperature of the contrastive loss")
    margin: NonNegativeFloat = choice(0.8, "margin of the triplet loss", FROM_PAPER)
    expansion_score: Share = choice(0.5, "least score for keypoint expansion", FROM_PAPER)
    expansion_ratio: Share = choice(0.7, "ratio test for keypoint expansion", FROM_PAPER)
    hole_side: Literal[4, 8, 16, 32] = choice(16, "side of a hole in pre-training")
    hole_share: Share = choice(0.3, "share of holes in pre-training")

    def unused(self) -> Collection[str]:
        return ("margin",) if self.contrastive else ("temperature",)


class ExpansionMemory(Section):
    """How each photograph's expanded keypoints are carried between epochs."""

    why = "SuperRetina's authors use this."
    enabled: bool = choice(False, "expanded keypoints remembered", "They are decided anew at each step.", paper=True)
    credit: PositiveInt = choice(5, "misses that one detection makes up for")
    max_keypoints: PositiveInt = choice(1024, "most keypoints remembered of a photograph")


class Detection(Section):
    """How keypoints are taken from a network's heat map, and matched."""

    radius: int = choice(2, "radius of non-maximum suppression", paper=10, ge=1, le=50)
    threshold: Share = choice(0.0, "threshold on the heat map", "The strongest peaks are kept.", paper=0.01)
    max_keypoints: PositiveInt = choice(1500, "most keypoints", paper=5000)  # A radius of 10 leaves fewer.
    mutual: bool = choice(True, "only mutual nearest neighbours", "A one-sided match is often wrong.", paper=False)
    ratio: PositiveFloat = choice(0.98, "ratio test", "The robust fit copes with many wrong matches.", paper=0.9)


class RootSift(Section):
    """How the rootsift arm finds keypoints without a network, and matches them."""

    contrast_threshold: NonNegativeFloat = choice(0.01, "contrast threshold", "OpenCV's finds too few on a retina.")
    max_keypoints: PositiveInt = choice(8000, "most keypoints")
    mutual: bool = choice(True, "only mutual nearest neighbours", "The networks' matches are too.", paper=False)
    ratio: PositiveFloat = choice(0.9, "ratio test")


class Fitting(Section):
    """How matches give a homography, then a quadratic, and then a quadratic with smooth local shifts."""

    why = FROM_FIRE
    lmeds: bool = choice(False, "LMedS in place of MAGSAC", "LMedS needs most matches to be right.", paper=True)
    rematch: bool = choice(False, "matched again after warping", "Correlation refines the fit.", paper=True)
    homography_only: bool = choice(False, "the homography is the result", "A retina is curved.", paper=True)
    similarity_threshold: PositiveFloat = choice(14.0, "inlier threshold of the first similarity")
    iterations: PositiveInt = choice(5000, "most RANSAC iterations")
    confidence: float = choice(0.9999, "RANSAC confidence", gt=0, lt=1)
    preselection_threshold: PositiveFloat = choice(21.0, "largest residual of a match given to MAGSAC")
    inlier_threshold: PositiveFloat = choice(4.0, "inlier threshold")
    quadratic_thresholds: Thresholds = choice((14.0, 10.0, 7.0, 5.0, 4.0, 4.0), "thresholds of the quadratic's rounds")
    quadratic_ridge: NonNegativeFloat = choice(0.02, "ridge on squared terms", "A small overlap would overfit.")
    max_local_shift: PositiveFloat = choice(30.0, "largest residual of a match given to the local fit")
    local_thresholds: Thresholds = choice((20.0, 14.0, 10.0, 7.0, 5.0, 4.0), "thresholds of the local fit's rounds")
    local_grid: int = choice(9, "local shifts along a side", "They are too few to follow one lesion.", ge=2, le=64)
    local_ridge: PositiveFloat = choice(0.5, "ridge on the local shifts")

    def unused(self) -> Collection[str]:
        return ("similarity_threshold", "iterations", "confidence", "preselection_threshold") if self.lmeds else ()


class Refinement(Section):
    """How the fit is refined and checked, by normalised cross-correlation of patches around corners."""

    why = FROM_FIRE
    max_brightness: float = choice(0.5, "clipping of bright pixels", "Exudates and reflexes come and go.")
    corner_quality: PositiveFloat = choice(0.005, "weakest corner, as a share of the strongest")
    corner_window: PositiveInt = choice(9, "window of the corner detector")
    spacing: NonNegativeInt = choice(14, "least distance between patches")
    max_patches: PositiveInt = choice(500, "most patches")
    patch_radius: PositiveInt = choice(16, "radius of a patch")
    search_radii: tuple[PositiveInt, ...] = choice((14, 10, 7), "search radius of each pass", min_length=1)
    min_correlation: Share = choice(0.4, "least correlation")
    thresholds: Thresholds = choice((3.0, 3.0, 3.0), "thresholds of each pass's last rounds")
    agreement_threshold: PositiveFloat = choice(1.5, "largest residual of a patch that agrees")


class Refusal(Section):
    """When a fit is refused or gets a warning, and how the moving photograph is then tried again."""

    why = FROM_FIRE
    min_inliers: NonNegativeInt = choice(6, "fewest inliers")
    min_agreeing: PositiveInt = choice(25, "fewest patches that agree")
    min_agreement: Share = choice(0.17, "least share of patches that agree", "Different eyes reach a tenth.")
    warning_agreement: Share = choice(0.3, "share that must agree to avoid a warning")
    max_scale: float = choice(3.0, "largest local scaling, up or down", gt=1)
    max_anisotropy: float = choice(2.0, "largest local anisotropy", gt=1)
    jacobian_stride: PositiveInt = choice(16, "distance between the points where those two are checked")
    max_homography_error: PositiveFloat | None = choice(
        5.0, "largest median distance of a final homography from the refined fit", "FIRE's limit is about this."
    )
    retry_scales: tuple[PositiveFloat, ...] = choice((1.45, 2.1), "scales tried after a refusal, down and up", paper=())
    retry_rotations: tuple[float, ...] = choice(
        (180, 90, -90, 45, -45, 135, -135), "degrees tried after a refusal", paper=()
    )


class MatchPlan(Plan):
    preprocessing: Preprocessing
    junctions: Junctions
    network: Transformer
    teacher_network: Cnn
    sampling: Sampling
    augmentation: Augmentation
    losses: Losses
    expansion_memory: ExpansionMemory
    schedule: Schedule
    teacher_schedule: Schedule
    detection: Detection
    rootsift: RootSift
    fitting: Fitting
    refinement: Refinement
    refusal: Refusal


class MatchConfig(ModelConfig):
    preprocessing: Preprocessing
    network: Cnn | Transformer | None
    detection: Detection | RootSift
    fitting: Fitting
    refinement: Refinement
    refusal: Refusal

    @property
    def tile_side(self) -> int | None:
        """Give the side of the squares that a transformer is run on, since its ONNX graph takes only one shape."""
        side = self.preprocessing.side
        return side + -side % SIDE_MULTIPLE if isinstance(self.network, Transformer) else None
