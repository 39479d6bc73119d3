"""What a saved classifier records about itself."""

from pydantic import BaseModel

from locum.images.scan import Kind
from locum.tasks.classify.preparation import Preparation
from locum.tasks.classify.settings import NetworkName


class Architecture(BaseModel):
    network: NetworkName
    encoder: str | None  # timm's name, for the network over slices.
    width: int | None  # None is the standard width.
    depth: int
    channels: int
    shape: tuple[int, int, int]
    kind: Kind
    classes: int
    projected: int | None = None
    turned: bool = False  # Whether it was trained on every rotation.

    @property
    def motion(self) -> bool:
        return self.kind == "clip" and self.shape[0] > 1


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
