"""The settings of `locum train match`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import PositiveInt, model_validator

from locum.tasks.settings import CommaSeparated, TeacherSettings, option

SIDE_MULTIPLE = 64  # What the transformer shrinks a picture by.
Kernels = Annotated[list[PositiveInt], CommaSeparated]


class MatchSettings(TeacherSettings):
    """A setting left at None follows the preset or the data."""

    keypoints: str | None = option(None, "COLUMN", "The column of point files, each with x and y.", "Data")
    vessels: str | None = option(None, "COLUMN", "The column of vessel masks, whose junctions are keypoints.", "Data")
    pairs: Path | None = option(None, "TABLE", "Pairs with control points: the test set, in place of folds.", "Data")

    side: int | None = option(None, "N", "The retina's working width, in pixels.", "Preparation", ge=192, le=2048)
    patch: int | None = option(
        None, "N", "The side of a training patch.", "Preparation", ge=SIDE_MULTIPLE, multiple_of=SIDE_MULTIPLE
    )

    width: int = option(24, "N", "The transformer's feature size.", "Networks", gt=0, multiple_of=12)
    teacher_width: int | None = option(
        None, "N", "The CNN's first channels (16; 64 in the paper preset).", "Networks", ge=4
    )
    kernels: Kernels = option([1, 3, 5], "SIZES", "The CNN's parallel kernels.", "Networks", min_length=1)
    dropout: float = option(0.5, "SHARE", "The transformer's.", "Networks", ge=0, lt=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.refuse_with_teacher_model("teacher_weights", "teacher_width")
        faults = []
        if len(self.inputs) > 1:
            faults.append("--inputs takes one column here: that of the photographs.")
        if self.pairs and self.split_by:
            faults.append("--pairs takes the place of folds. Leave out --split-by.")
        if any(size % 2 == 0 for size in self.kernels):
            faults.append("--kernels must be odd, as in 1,3,5.")
        if faults:
            raise ValueError(" ".join(faults))
        return self
