"""A scan in memory."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Kind = Literal["volume", "clip", "photograph"]


@dataclass(frozen=True, eq=False)
class Scan:
    """Uncropped pixels at the file's own scale.

    A volume's `array` has three axes, and `affine` takes its voxel indices to RAS mm. A clip is frames × rows ×
    columns and a photograph rows × columns; in colour, either has a last axis of red, green and blue.
    """

    kind: Kind
    array: np.ndarray
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))

    @property
    def channels(self) -> np.ndarray:
        """The pixels as channels × three spatial axes, whatever the kind; `affine` applies to those three."""
        array = self.array[None] if self.kind == "photograph" else self.array
        return np.moveaxis(array, -1, 0) if array.ndim == 4 else array[None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels.shape[1:]

    @property
    def is_colour(self) -> bool:
        """Whether the colour is more than the tint that compression leaves on a grey picture."""
        sample = self.channels[:, :, ::4, ::4].astype(np.float32)
        return bool(np.ptp(sample, axis=0).mean() > 0.02 * np.ptp(sample))
