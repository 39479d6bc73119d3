"""The settings of `locum train segment`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from locum.cohort.table import normalised_name
from locum.images.patches import SIDE_MULTIPLE
from locum.tasks.settings import CommaSeparated, EncoderSettings, Names, TeacherSettings, flag, option

Dimensions = Literal["2d", "slices", "3d"]
Patch = Annotated[list[PositiveInt] | None, CommaSeparated]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat] | None, CommaSeparated]
MOST_OPTIONAL = 4  # Every combination of them is scored.


class SegmentSettings(EncoderSettings, TeacherSettings):
    """A setting left at None follows the preset or the data."""

    mask: str = option("mask", "COLUMN", "The column of masks.", "Data")
    mask_slices: Literal["all", "drawn"] | None = option(
        None, "all|drawn", "Which slices a mask speaks for. With 'drawn', its empty slices are unknown.", "Data"
    )
    optional_inputs: Names = option(
        [], "COLUMNS", "Scans that the model uses when a case has them.", "Data", max_length=MOST_OPTIONAL
    )
    keep_masks: float = option(
        1.0, "SHARE", "Train with the masks of only this share of patients, and test on all.", "Data", gt=0, le=1
    )

    teacher_inputs: Names = option([], "COLUMNS", "All the scans that the teacher reads.", "Teacher")
    unlabelled: Path | None = option(None, "TABLE", "More cases for the teacher to label.", "Teacher")

    # Every pydantic model already has an attribute `register`.
    register_scans: bool = option(
        False, "", "Correct movement between a case's scans, rigidly.", "Preparation", alias="register"
    )
    dimensions: Dimensions | None = option(
        None, "2d|slices|3d", "See one slice, it and its neighbours, or a block.", "Preparation"
    )
    spacing: Spacing = option(None, "SLICE,PIXEL", "The voxel size in mm that scans are resampled to.", "Preparation")
    patch: Patch = option(None, "[SLICES,]ROWS,COLUMNS", "The size of a training patch.", "Preparation")

    width: int | None = option(None, "N", "The first level's channels (64; 32 in the paper preset).", "Networks", ge=4)
    teacher_encoder: str | None = option(None, "NAME", "As --encoder, for the teacher.", "Networks")

    @field_validator("patch")
    @classmethod
    def _fits_the_network(cls, patch: list[int] | None) -> list[int] | None:
        if patch and (len(patch) not in (2, 3) or any(side % SIDE_MULTIPLE or side < 32 for side in patch[-2:])):
            raise ValueError(f"give two or three sides; rows and columns must be multiples of {SIDE_MULTIPLE}, from 32")
        return patch

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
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
