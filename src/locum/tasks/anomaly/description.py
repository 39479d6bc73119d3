"""What a saved lesion finder records about itself."""

from typing import Literal

from pydantic import BaseModel, Field

from locum.cohort.preparation import Preparation
from locum.tasks.anomaly.settings import Appearance

Scaling = Literal["tissue", "z-score"]
Gate = Literal["soft", "hard", "none"]


class Architecture(BaseModel):
    network: Literal["light", "plain", "uniform"]  # On a timm encoder; the paper's; the baseline's stand-in.
    encoder: str | None  # timm's name, for the light network.
    width: int | None  # None is the standard width.
    sources: int
    context: int  # The neighbours that are seen on each side of a slice.
    dropout: float


class Method(BaseModel):
    """From a generator to a score map."""

    samples: int = Field(ge=1, le=100)
    injects: bool
    gate: Gate
    lesions: Appearance
    saturation: float  # The difference from the healthy image at which the score levels off.
    smooths: bool
    opening: int
    central: bool  # Whether to keep only the middle of the region.


class Decision(BaseModel):
    threshold: float  # A voxel is lesion if its score is above this.


class Description(BaseModel):
    mask: str
    healthy: str | None
    roi: str | None
    preparation: Preparation  # The target comes first.
    scaling: Scaling
    architecture: Architecture
    method: Method
    false_positives: float
    decision: Decision
