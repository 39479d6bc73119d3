"""The settings of `locum train classify`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, PositiveFloat, PositiveInt, field_validator, model_validator

from locum.tasks.settings import CommaSeparated, EncoderSettings, Names, TeacherSettings, flag, option

NetworkName = Literal["slices", "vit", "video"]
Box = Annotated[list[PositiveFloat] | None, CommaSeparated]
NETWORKS = "slices|vit|video"
FIXED_BY_A_MODEL = ("weights", "encoder", "network", "width", "size", "roi", "box", "centre", "learning_rate")


def _whole_patches(size: tuple[int, int, int] | None) -> tuple[int, int, int] | None:
    if size and any(side % 8 or side < 16 for side in size[1:]):
        raise ValueError("rows and columns must be multiples of 8, from 16")
    return size


Size = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt] | None, CommaSeparated, AfterValidator(_whole_patches)]


class ClassifySettings(EncoderSettings, TeacherSettings):
    """A setting left at None follows the preset or the data."""

    label: str = option("label", "COLUMN", "The column of classes.", "Data")
    positive: str | None = option(None, "CLASS", "Which of two classes is the finding.", "Data")
    unlabelled: Path | None = option(None, "TABLE", "More scans of the clinic's kind, for pre-training.", "Data")

    teacher_inputs: Names = option([], "COLUMNS", "The scans that only the teacher reads.", "Teacher")
    teacher_cases: Path | None = option(None, "TABLE", "The teacher's own cohort, if it is unpaired.", "Teacher")
    teacher_label: str | None = option(None, "COLUMN", "Its column of classes, if not named as --label.", "Teacher")
    teacher_positive: str | None = option(None, "CLASS", "Its class that means --positive.", "Teacher")
    teacher_classes: dict[str, str] | None = option(
        None, "THEIRS=OURS,...", "What each of its classes means, in place of --teacher-positive.", "Teacher"
    )
    distil: Literal["probabilities", "features"] = option(
        "probabilities", "probabilities|features", "What the student copies.", "Teacher"
    )
    alpha: float = option(0.85, "X", "The teacher's share of the loss is alpha^epoch.", "Teacher", gt=0, lt=1)

    roi: str | None = option(None, "COLUMN", "Masks of the region to crop to.", "Preparation")
    box: Box = option(None, "MM[,MM,MM]", "Crop to this box: left-right, back-front, foot-head.", "Preparation")
    centre: str | None = option(None, "COLUMN|X,Y,Z", "The box's centre in RAS mm, if not the scan's.", "Preparation")
    size: Size = option(None, "SLICES,ROWS,COLUMNS", "The grid that scans are resampled to.", "Preparation")
    clahe: bool | None = option(None, "", "Equalise the contrast of volumes with 3D CLAHE.", "Preparation")
    teacher_roi: str | None = option(None, "COLUMN", "As --roi, for the teacher.", "Preparation")
    teacher_box: Box = option(None, "MM[,MM,MM]", "As --box, for the teacher.", "Preparation")
    teacher_centre: str | None = option(None, "COLUMN|X,Y,Z", "As --centre, for the teacher.", "Preparation")
    teacher_size: Size = option(None, "FRAMES,ROWS,COLUMNS", "As --size, for the teacher.", "Preparation")

    network: NetworkName | None = option(None, NETWORKS, "A 2D CNN over slices, a 3D ViT, or R(2+1)D.", "Networks")
    width: int | None = option(None, "N", "The ViT's width (768), or a CNN's first stage's (64).", "Networks", ge=4)
    depth: int = option(12, "N", "A ViT's blocks.", "Networks", ge=1)
    learning_rate: float | None = option(None, "X", "For the student's labelled stages.", "Networks", gt=0)
    teacher_network: NetworkName | None = option(None, NETWORKS, "As --network, for the teacher.", "Networks")
    teacher_encoder: str | None = option(None, "NAME", "As --encoder, for the teacher.", "Networks")
    teacher_width: int | None = option(None, "N", "As --width, for the teacher.", "Networks", ge=4)
    teacher_learning_rate: float | None = option(None, "X", "As --learning-rate, for the teacher.", "Networks", gt=0)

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
        needs |= {"centre": "box", "teacher_centre": "teacher_box"}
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
