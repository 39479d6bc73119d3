"""What a saved matcher records about itself."""

from typing import Literal

from pydantic import BaseModel, Field

Enhancement = Literal["flattened", "equalised"]


class Architecture(BaseModel):
    network: Literal["cnn", "transformer", "rootsift"]
    light: bool  # Whether it halves the picture first, and normalises by batch.
    width: int
    kernels: list[int]  # The CNN's. Empty for plain 3 × 3 convolutions.
    dropout: float
    descriptor: int  # Its length.


class Method(BaseModel):
    """From two photographs to a transform."""

    side: int = Field(ge=64, le=4096)  # The retina's working width.
    enhancement: Enhancement
    radius: int = Field(ge=1, le=50)  # Within which a keypoint is the strongest.
    threshold: float  # On the heat map.
    ratio: float  # The most that a match's distance may be, as a share of the runner-up's.
    geometry: Literal["refined", "paper"]


class Description(BaseModel):
    architecture: Architecture
    method: Method
