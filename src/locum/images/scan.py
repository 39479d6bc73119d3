"""A scan in memory."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["volume", "clip", "photograph"]
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan's uncropped pixels, at the file's own resolution and intensity scale.

    A volume's `array` has three axes, and `affine` maps its voxel indices to RAS mm. A clip is frames × rows ×
    columns and a photograph rows × columns; in colour, either has a last axis of red, green and blue. Their
    `affine` scales frames, rows and columns by 1 and the pixel's sides: in mm if `in_mm`, or else as an aspect ratio.
    """

    kind: Kind
    array: np.ndarray
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))
    in_mm: bool = False  # True if the file gives a real voxel spacing, and not a placeholder.
    header: Any = None  # The NIfTI header, so that a mask can be written with the same qform and sform.
    modality: str = ""  # The DICOM Modality tag.
    frames: tuple[Any, ...] = ()  # Each slice's source DICOM frame, so that a DICOM SEG can refer to it.
    sector: np.ndarray | None = None  # The ultrasound sector's mask, if a wide border around it was blanked.
    notices: tuple[str, ...] = ()  # Assumptions and corrections made while reading the file.
    has_position: bool = True  # False if a volume's file does not state its position and orientation.
    has_thickness: bool = True  # False if a volume is one slice, and its file does not say how thick.

    def tag(self, name: str) -> str:
        """Return one of the series' DICOM tags, or an empty string if there is none."""
        return self.frames[0].tags[name] if self.frames else ""

    @property
    def suv_factor(self) -> float | None:
        """Return the factor from `array` to SUV, if known. Decay is corrected to the first bed position's time."""
        return min(filter(None, (frame.suv_factor for frame in self.frames)), default=None)

    @property
    def voxel_mm3(self) -> float | None:
        """Return a voxel's volume in mm³, or None if the file does not give all three of its sides."""
        is_known = self.kind == "volume" and self.in_mm and self.has_thickness
        return abs(float(np.linalg.det(self.affine))) if is_known else None

    @property
    def channels(self) -> np.ndarray:
        """Return the pixels as channels × three spatial axes, for any kind of scan. `affine` maps those three."""
        array = self.array[None] if self.kind == "photograph" else self.array
        return np.moveaxis(array, -1, 0) if array.ndim == 4 else array[None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels.shape[1:]

    @property
    def is_colour(self) -> bool:
        """Return whether the scan has real colour, beyond the tint that compression leaves on a grey image."""
        sample = self.channels[:, :, ::4, ::4].astype(np.float32)
        return bool(np.ptp(sample, axis=0).mean() > 0.02 * np.ptp(sample))
