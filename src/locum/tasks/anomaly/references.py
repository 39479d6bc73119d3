"""What is known of a case: where its lesions are, and so which slices are healthy."""

from dataclasses import dataclass

import numpy as np

from locum.cohort.preparation import Grid
from locum.cohort.table import Row, normalised_value
from locum.errors import InputError
from locum.images.geometry import regrid
from locum.images.masks import drawn_slices
from locum.images.scan import Scan
from locum.tasks.anomaly.preparation import Cropped
from locum.tasks.anomaly.trials import Trials

HEALTHY_MARKS = ("yes", "y", "1", "true", "x", "healthy", "normal")
OTHER_MARKS = ("no", "n", "0", "false", "unhealthy", "abnormal")
UNKNOWN_MARKS = ("", "unknown", "na", "n/a", "nan", "?", "-")
CONTRADICTION = "the scan is marked healthy, but its mask has a lesion. Correct one."


def marked_healthy(row: Row, column: str | None) -> bool | None:
    """None if the row does not say."""
    mark = normalised_value(row[column]) if column else ""
    if mark not in (*HEALTHY_MARKS, *OTHER_MARKS, *UNKNOWN_MARKS):
        raise InputError(f"{row.place(column)}: '{mark}' is not clear. Write yes or no, or leave it empty if unknown.")
    return None if mark in UNKNOWN_MARKS else mark in HEALTHY_MARKS


@dataclass(frozen=True, eq=False)
class Reference:
    lesions: np.ndarray  # On the target's own grid.
    grid: Grid
    plane: int | None  # The RAS axis that slices are stacked along. None for a 2D image.
    in_mm: bool

    def healthy(self) -> np.ndarray:
        """True throughout each slice that has no lesion. It is all that training learns from a mask."""
        healthy = np.ones(self.grid.shape, bool)
        if self.plane is None:
            return healthy & ~self.lesions.any()
        axis, drawn = drawn_slices(Scan("volume", self.lesions, self.grid.affine), self.plane)
        np.moveaxis(healthy, axis, 0)[drawn] = False
        return healthy

    def healthy_slices(self, grid: Grid) -> np.ndarray:
        """For each slice of a prepared grid."""
        healthy = regrid(self.healthy().view(np.uint8), self.grid.affine, grid.affine, grid.shape, outside=1)
        return healthy.min(axis=(1, 2)) > 0

    def trials(self, score: np.ndarray, cropped: Cropped, *, masks_set_threshold: bool = True) -> Trials:
        voxel = abs(float(np.linalg.det(self.grid.affine))) if self.in_mm else 1.0
        maps = cropped.to_own_grid(score), cropped.own_region, self.lesions, self.healthy()
        return Trials.of(*maps, voxel, masks_set_threshold=masks_set_threshold)
