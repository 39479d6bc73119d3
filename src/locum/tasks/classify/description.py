"""What a saved classifier records about itself."""

from pydantic import BaseModel

from locum.tasks.classify.preparation import Preparation
from locum.tasks.classify.settings import NetworkName


class Architecture(BaseModel):
    network: NetworkName
    encoder: str | None  # timm's name, for the network over slices.
    width: int | None  # None is the standard width.
    depth: int
    channels: int
    shape: tuple[int, int, int]
    motion: bool  # Whether neighbours along the first axis are frames.
    classes: int
    projected: int | None = None


class Decision(BaseModel):
    """Probabilities are softmax(scale · logits + bias). Of two classes, the second is predicted from `threshold` up."""

    scale: float
    bias: list[float]
    threshold: float | None


class Description(BaseModel):
    label: str
    classes: list[str]
    preparation: Preparation
    architecture: Architecture
    decision: Decision
