"""The plan holds every choice that changes a result. This module has the sections that all tasks share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from locum.cohort.table import normalised_name


def _whole_patches(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    if any(side % 8 or side < 16 for side in shape[1:]):
        raise ValueError("rows and columns must be multiples of 8, from 16")
    return shape


Shape = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], AfterValidator(_whole_patches)]
Modality = Literal["ct", "mr", "pet", "us", "xray", "photo"]
MODALITY_NAMES = {"ct": "CT", "mr": "MRI", "pet": "PET", "us": "ultrasound", "xray": "X-ray", "photo": "photography"}
Path = tuple[str, ...]
LEAD_ORDER = ("volume", "clip", "photograph")  # A case's grid is that of its first scan of the earliest kind.


def choice(default: Any, title: str, why: str = "", *, paper: Any = ..., **limits: Any) -> Any:
    """Declare a field of a plan.

    Args:
        default: The value under the default preset, or `...` if the task derives it from the data.
        title: What the report calls the field.
        why: The reason for the default. If it is empty, the section's `why` is given.
        paper: The value under `--preset paper`, if that differs.
        limits: pydantic's constraints, such as `ge=0`.
    """
    extra = None if paper is ... else {"paper": paper}
    return Field(default, title=title, description=why, json_schema_extra=extra, **limits)


class Entry(NamedTuple):
    """One field of a plan, with the names of the sections that hold it."""

    path: Path
    title: str
    value: Any
    is_used: bool


class Section(BaseModel):
    """A frozen group of choices, which is one table of study.toml."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    why: ClassVar[str] = "The default, which does not depend on the data."

    def unused(self) -> Collection[str]:
        """Name the fields that the other choices make irrelevant. Reports leave them out."""
        return () if getattr(self, "enabled", True) else type(self).model_fields.keys() - {"enabled"}

    def entries(self, path: Path = ()) -> Iterator[Entry]:
        """List this section's choices, and those of the sections inside it."""
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if field.title:
                yield Entry((*path, name), field.title, value, name not in self.unused())
            elif isinstance(value, Section):
                yield from value.entries((*path, name))
            elif isinstance(value, Mapping):
                for key, section in value.items():
                    yield from section.entries((*path, name, key))

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Input(Section):
    """What one column's scans are, and how their intensities are normalised."""

    kind: Literal["volume", "clip", "photograph"] = choice(..., "kind")
    modality: Modality = choice(..., "modality")
    channels: Literal[1, 3] = choice(..., "channels")
    accepts: tuple[Modality, ...] = choice((), "only modalities accepted", "A guess must refuse no scan.")
    normalisation: Literal["zscore", "median_tissue", "ct", "quantitative"] = choice(..., "normalisation")
    percentiles: tuple[float, float] = choice((0.5, 99.5), "percentiles of outliers", "They must not set the scale.")
    max_value: float = choice(6.0, "outliers above", "This is four times the tissue's signal.", gt=0)
    outliers: Literal["compressed", "clipped"] = choice(
        "compressed", "outliers", "A small, bright finding must still stand out.", paper="clipped"
    )
    suv: bool = choice(False, "converted to SUV", "The scans are not PET in units that allow it.")
    floor_value: float = choice(0.0, "value of air")
    tissue_value: float | None = choice(None, "value of tissue", "Counts differ between scans, so each gives its own.")
    max_scale_factor: float = choice(100.0, "factor on that which shows other units", gt=1)
    needs_negatives: bool = choice(False, "refused without negative values", "Some training scans have none.")
    clahe: bool = choice(False, "CLAHE", "Only classify's paper preset equalises volumes.")
    clahe_tiles: PositiveInt = choice(4, "CLAHE tiles along a side")
    clahe_min_tile: PositiveInt = choice(8, "smallest CLAHE tile", "Fewer voxels make a poor histogram.")
    clahe_clip_limit: PositiveFloat = choice(0.01, "CLAHE clip limit", "This is scikit-image's default.")
    ct_range: tuple[float, float] = choice((-1000.0, 3000.0), "HU range", "It spans air to dense bone.")
    ct_centre: float = choice(40.0, "HU at the steepest point", "This is soft tissue.")
    ct_half_width: PositiveFloat = choice(100.0, "HU half-width of the steep part", "It spans the soft tissues.")

    def unused(self) -> Collection[str]:
        clahe = ("clahe_tiles", "clahe_min_tile", "clahe_clip_limit") if self.clahe else ()
        used = {
            "zscore": ("percentiles", "outliers", "clahe", *clahe),
            "median_tissue": ("percentiles", "max_value", "outliers"),
            "ct": ("ct_range", "ct_centre", "ct_half_width", "needs_negatives"),
            "quantitative": ("suv", "floor_value", "tissue_value", "max_scale_factor"),
        }[self.normalisation]
        return Input.model_fields.keys() - {"kind", "modality", "accepts", "channels", "normalisation", *used}

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.tissue_value is not None and self.tissue_value <= self.floor_value:
            raise ValueError("tissue_value must be above floor_value")
        return self

    @property
    def keeps_scale(self) -> bool:
        """Say whether a value means the same in every scan, so that nothing may rescale it."""
        return self.normalisation in ("ct", "quantitative")


class FixedShape(Section):
    """A grid of one shape for every case, which is fitted around the case's crop."""

    box: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = choice(None, "crop in mm", "No --box was given.")
    roi_margin: PositiveFloat = choice(1.2, "size of a crop relative to its ROI", "An organ's border often matters.")
    shape: Shape = choice(..., "slices, rows and columns")
    min_pixel: float = choice(0.0, "smallest pixel in mm", "Pictures have no size in mm.", ge=0)


class FixedSpacing(Section):
    """A grid of one voxel spacing for every case, which covers the whole scan."""

    plane: Literal[0, 1, 2] | None = choice(..., "RAS axis across the slices")
    spacing: tuple[PositiveFloat, PositiveFloat] | None = choice(..., "slice and pixel spacing in mm")
    side: PositiveInt = choice(..., "width in pixels where spacing is unknown")
    slices: Literal["kept", "kept if near", "resampled"] = choice("kept", "slices", "Interpolation would blur them.")
    slice_tolerance: float = choice(2.0, "factor within which a slice spacing is near", ge=1)

    def unused(self) -> Collection[str]:
        return () if self.slices == "kept if near" else ("slice_tolerance",)


class Sector(Section):
    """How an ultrasound sector is found, so that the text around it can be blanked. Levels are shares of the range."""

    enabled: bool = choice(True, "surround blanked", "Burned-in text may give the diagnosis away.")
    modalities: tuple[Modality, ...] = choice(("us",), "only in", "Elsewhere, fingers or toes could pass for text.")
    headers: tuple[str, ...] = choice(("", "US", "IVUS", "OT", "SC"), "DICOM modalities that may be ultrasound")
    working_side: PositiveInt = choice(256, "working size in pixels")
    frames: PositiveInt = choice(16, "frames examined")
    echo_levels: tuple[float, ...] = choice((0.02, 0.0), "levels tried as the faintest echo")
    banner_level: float = choice(0.05, "level above which a flat area is a banner")
    text_level: float = choice(0.2, "level above which the surround holds text")
    max_text_height: float = choice(0.06, "tallest text, as a share of the side", gt=0, le=1)
    min_pane: float = choice(0.25, "smallest second pane, as a share of the first", le=1)
    min_area: float = choice(0.1, "smallest sector, as a share of the frame")
    min_background: float = choice(0.4, "share of the surround that must be empty")
    full_frame: float = choice(0.85, "share of each side above which nothing is cropped")


class Registration(Section):
    """Rigid registration of a case's scans to its first, by Mattes mutual information."""

    why = "It finds a rigid movement to a fraction of a voxel."
    enabled: bool = choice(False, "registered rigidly", "The headers are trusted unless --register is given.")
    max_side: PositiveInt = choice(96, "working size in voxels")
    samples: PositiveInt = choice(6000, "voxels sampled")
    bins: int = choice(32, "histogram bins", ge=8)
    iterations: PositiveInt = choice(100, "iterations for each level")
    min_step: PositiveFloat = choice(0.01, "smallest step in pixels")
    max_shift: float = choice(0.25, "largest shift, as a share of the field", "A patient does not move further.")
    max_degrees: float = choice(30.0, "largest rotation in degrees", "A patient does not rotate further.")


def lead_kind(inputs: Mapping[str, Input]) -> str:
    """Give the kind of the scan that sets a case's grid."""
    return min((each.kind for each in inputs.values()), key=LEAD_ORDER.index)


class Preprocessing(Section):
    """How a case's scans become one array of channels × slices × rows × columns."""

    inputs: dict[str, Input]  # By column, in the order of the channels.
    sector: Sector
    registration: Registration
    grid: FixedShape | FixedSpacing

    @property
    def columns(self) -> list[str]:
        return list(self.inputs)

    @property
    def channels(self) -> list[Input]:
        """Give the input that each channel belongs to."""
        return [each for each in self.inputs.values() for _ in range(each.channels)]

    @property
    def kind(self) -> str:
        return lead_kind(self.inputs)

    @property
    def fixed_shape(self) -> tuple[int, int, int]:
        assert isinstance(self.grid, FixedShape)
        return self.grid.shape

    @property
    def in_mm(self) -> bool:
        return isinstance(self.grid, FixedSpacing) and self.grid.spacing is not None

    @property
    def in_ml(self) -> bool:
        """Say whether sizes are volumes. 2D images have no plane, and may have no thickness."""
        return isinstance(self.grid, FixedSpacing) and self.in_mm and self.grid.plane is not None

    def sector_of(self, column: str) -> Sector:
        """Give the sector's section for one column. It is switched off unless that column's modality is blanked."""
        is_blanked = self.inputs[column].modality in self.sector.modalities
        return self.sector.replace(enabled=self.sector.enabled and is_blanked)

    def only(self, columns: Sequence[str]) -> Self:
        """Keep these columns, in this order."""
        spelled = {normalised_name(column): column for column in self.inputs}
        kept = [spelled[normalised_name(column)] for column in columns]
        return self.replace(inputs={column: self.inputs[column] for column in kept})

    def channels_of(self, columns: Sequence[str]) -> list[int]:
        """Give the indices of these columns' channels."""
        owners = [normalised_name(column) for column, each in self.inputs.items() for _ in range(each.channels)]
        return [index for column in columns for index, owner in enumerate(owners) if owner == normalised_name(column)]


class OodMargins(Section):
    """How far a scan may lie outside the range of the training scans before it gets a warning."""

    why = "Held-out public scans of the same kind stayed within it."
    range_share: float = choice(0.25, "margin as a share of the training range", ge=0)
    pixel: float = choice(2.0, "factor on pixel size", "Resampling cannot restore detail that is missing.", ge=1)
    thickness: float = choice(2.0, "factor on thicker slices", "Thick slices blur small structures.", ge=1)
    thinner: float = choice(3.0, "factor on thinner slices", "They lose no detail, but are noisier and closer.", ge=1)
    width: float = choice(1.4, "factor on field of view", ge=1)
    depth: float = choice(1.75, "factor on coverage across slices", ge=1)
    range: float = choice(3.0, "factor on intensity range", ge=1)
    floor: float = choice(0.25, "margin on the darkest value")
    colour: float = choice(0.5, "margin on being in colour")
    dark_share: float = choice(0.15, "margin on the share of dark pixels")
    roughness: float = choice(0.12, "margin on roughness")
    border: float = choice(0.12, "margin on the border's brightness")
    swap_min_patients: int = choice(5, "fewest patients to learn swapped columns from", "Fewer show no spread.", ge=3)
    swap_ridge: PositiveFloat = choice(10.0, "ridge penalty for swaps", "It suited 20 public training cases.")
    swap_noise: PositiveFloat = choice(0.005, "smallest difference in appearance", "Less may be rounding.")
    swap_evidence: float = choice(6.0, "standard errors by which columns must differ", "Like columns stay under it.")
    swap_margin: float = choice(0.1, "swap score below zero that warns", "Two like scans score near zero.", ge=0)
    swap_deviations: float = choice(2.0, "deviations below the usual swap score", "Few right cases lie further.")
    swap_folds: int = choice(10, "folds to find swapped training rows", "A row must not judge itself.", ge=2)


class Plan(Section):
    """The root of a plan. Each task adds its preprocessing, networks, schedules and post-processing."""

    ood_warnings: OodMargins
