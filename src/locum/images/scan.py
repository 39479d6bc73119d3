"""A scan in memory."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["volume", "clip", "photograph"]
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Scan:
    """Uncropped pixels at the file's own scale.

    A volume's `array` has three axes, and `affine` takes its voxel indices to RAS mm. A clip is frames × rows ×
    columns and a photograph rows × columns; in colour, either has a last axis of red, green and blue.
    """

    kind: Kind
    array: np.ndarray
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))
    in_mm: bool = False  # Whether the file gives a real voxel size, and not a placeholder.
    header: Any = None  # A NIfTI file's, so that a mask can be written with the same qform and sform.
    modality: str = ""  # DICOM's.
    frames: tuple[Any, ...] = ()  # The DICOM frame behind each slice, so that a segmentation can refer to it.
    sector: np.ndarray | None = None  # Where the picture is, if it has a wide surround that was blanked.
    notices: tuple[str, ...] = ()  # What had to be decided in reading it.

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
