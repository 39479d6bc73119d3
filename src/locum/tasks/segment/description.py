"""What a saved segmenter records about itself."""

from typing import Literal

from pydantic import BaseModel, Field

from locum.cohort.preparation import Preparation
from locum.tasks.segment.labels import Labels

Rule = Literal["all", "large", "largest", "confident"]  # The last can empty a mask, so it loses ties.


class Architecture(BaseModel):
    network: Literal["light", "plain", "fused"]
    encoder: str | None  # timm's name, for the light network.
    width: int | None  # None is the standard width.
    channels: list[int]  # Of each sequence.
    outputs: int  # The classes, with the background.
    volumetric: bool
    context: int  # The neighbours that are seen on each side of a slice.
    patch: tuple[int, int, int]  # Without those neighbours.
    enlargement: float = Field(1, ge=1, le=4)  # Of what the network sees, in plane.


class Decision(BaseModel):
    """A voxel is foreground from `threshold` percent up. Each class then keeps the pieces that its rule names."""

    threshold: int
    relative: bool = False  # Whether that is of the smoothed chance, as a share of the scan's peak.
    rules: list[Rule]


class Description(BaseModel):
    mask: str
    labels: Labels
    optional: list[str]
    preparation: Preparation
    architecture: Architecture
    decision: Decision
