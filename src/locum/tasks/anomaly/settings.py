"""The settings of `locum train anomaly`."""

from typing import Literal, Self

from pydantic import model_validator

from locum.cohort.table import normalised_name
from locum.tasks.settings import EncoderSettings, option

Appearance = Literal["bright", "dark", "either"]


class AnomalySettings(EncoderSettings):
    """A setting left at None follows the preset or the data."""

    target: str = option(..., "COLUMN", "The scan that shows the lesions. It is synthesised from --inputs.", "Data")
    mask: str | None = option(None, "COLUMN", "Lesion masks. Training uses only which slices are empty.", "Data")
    healthy: str | None = option(None, "COLUMN", "Says yes for each scan that has no lesion.", "Data")
    roi: str | None = option(None, "COLUMN", "Masks of the organ to search. Default: the inside of the body.", "Data")
    mask_slices: Literal["all"] | None = option(None, "all", "Confirms that thin masks hold whole lesions.", "Data")

    # Every pydantic model already has an attribute `register`.
    register_scans: bool | None = option(
        None, "", "Correct movement towards the target, rigidly. Default: for volumes.", "Preparation", alias="register"
    )

    lesions: Appearance = option("bright", "bright|dark|either", "How lesions look in the target.", "Detection")
    false_positives: float = option(3.0, "N", "The most false positives a scan that are allowed.", "Detection", gt=0)
    opening: int = option(5, "PIXELS", "Findings that are narrower than this are dropped.", "Detection", ge=1, le=99)

    width: int | None = option(None, "N", "The first level's channels (64).", "Networks", ge=4)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        columns = [each for each in (*self.inputs, self.target, self.mask, self.healthy, self.roi) if each]
        if twice := [
            each for at, each in enumerate(columns) if normalised_name(each) in map(normalised_name, columns[:at])
        ]:
            raise ValueError(f"'{twice[0]}' is named twice. Inputs, target, mask, healthy and roi each need their own.")
        if self.teacher_weights not in (None, "none"):
            raise ValueError("This task has no teacher network. Leave out --teacher-weights.")
        return self
