"""Between the values in users' masks and the class numbers that networks learn."""

from collections.abc import Collection, Iterable

import numpy as np
from pydantic import BaseModel

from locum.errors import InputError
from locum.images.geometry import regrid
from locum.images.masks import MAX_LABELS, drawn_slices
from locum.images.scan import Scan

UNKNOWN = 255
BINARY = {1, 255}  # Either is "foreground", according to the program that saved the mask.


class Labels(BaseModel):
    values: list[int]  # Of each foreground class, in masks that are read and written.
    drawn_plane: int | None = None  # If set, a mask says nothing of its empty slices along this RAS axis.

    @classmethod
    def of(cls, masks: Iterable[Collection[int]], drawn_plane: int | None) -> "Labels":
        """From the non-zero values of each mask."""
        masks = list(masks)
        values = sorted(set().union(*masks))
        if not values:
            raise InputError("every mask is empty, so there is nothing to learn. Check the column of masks.")
        if len(values) > MAX_LABELS:
            raise InputError(f"the masks hold {len(values)} labels, and the most is {MAX_LABELS}. Merge some.")
        is_binary = set(values) <= BINARY and all(len(each) <= 1 for each in masks)
        return cls(values=values[:1] if is_binary else values, drawn_plane=drawn_plane)

    def classes(self, mask: Scan, grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The mask on a grid, as class numbers. A mask that was cropped to its lesion has background around it."""
        array = mask.channels[0]
        found = set(np.unique(array).tolist()) - {0}
        if len(self.values) == 1 and len(found) == 1 and found | set(self.values) <= BINARY:
            numbers = (array > 0).astype(np.uint8)
        elif strange := sorted(found - set(self.values)):
            raise InputError(f"the mask has the labels {strange}, and the model knows only {self.values}. Relabel it.")
        else:
            numbers = np.searchsorted([0, *self.values], array).astype(np.uint8)
        if self.drawn_plane is None or not found:
            return regrid(numbers, mask.affine, grid, shape, outside=0)
        axis, drawn = drawn_slices(mask, self.drawn_plane)
        np.moveaxis(numbers, axis, 0)[~drawn] = UNKNOWN
        return regrid(numbers, mask.affine, grid, shape, outside=UNKNOWN)

    def written(self, classes: np.ndarray) -> np.ndarray:
        return np.array([0, *self.values], np.uint8 if self.values[-1] < 256 else np.int32)[classes]
