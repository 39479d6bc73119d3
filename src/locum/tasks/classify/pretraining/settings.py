"""The settings of `locum train pretrain`."""

from typing import Self

from pydantic import model_validator

from locum.tasks.classify.settings import NETWORKS, NetworkName, Size
from locum.tasks.settings import EncoderSettings, option


class PretrainSettings(EncoderSettings):
    """A setting left at None follows classify's preset, or the data."""

    folds: int = option(1, "K", "With more than 1, the error in filling in is cross-validated.", "Study", ge=1)
    size: Size = option(None, "SLICES,ROWS,COLUMNS", "The grid that scans are resampled to.", "Preparation")
    network: NetworkName | None = option(None, NETWORKS, "A 2D CNN over slices, a 3D ViT, or R(2+1)D.", "Networks")
    width: int | None = option(None, "N", "The ViT's width (768), or a CNN's first stage's (64).", "Networks", ge=4)
    depth: int = option(12, "N", "A ViT's blocks.", "Networks", ge=1)

    @model_validator(mode="after")
    def _has_no_teacher(self) -> Self:
        if self.teacher_weights not in (None, "none"):
            raise ValueError("Pre-training has no teacher. Leave out --teacher-weights.")
        return self
