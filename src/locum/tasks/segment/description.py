"""What a saved segmenter records about itself."""

from typing import Literal

from pydantic import BaseModel

from locum.cohort.preparation import Preparation
from locum.tasks.segment.labels import Labels

Rule = Literal["all", "confident", "large", "largest"]


class Architecture(BaseModel):
    network: Literal["light", "plain", "fused"]
    encoder: str | None  # timm's name, for the light network.
    width: int | None  # None is the standard width.
    channels: list[int]  # Of each sequence.
    outputs: int  # The classes, with the background.
    volumetric: bool
    context: int  # The neighbours that are seen on each side of a slice.
    patch: tuple[int, int, int]  # Without those neighbours.


class Decision(BaseModel):
    """A voxel is foreground from `threshold` percent up. Each class then keeps the pieces that its rule names."""

    threshold: int
    rules: list[Rule]


class Description(BaseModel):
    mask: str
    labels: Labels
    optional: list[str]
    preparation: Preparation
    architecture: Architecture
    decision: Decision
