"""Converts between the label values in users' masks and the class numbers that networks learn."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from locum.errors import InputError
from locum.images.geometry import regrid
from locum.images.masks import MAX_LABELS, drawn_slices
from locum.images.scan import Scan
from locum.preprocessing.resampling import Grid

IGNORE = 255  # The class of a voxel whose label is unknown.
BINARY = {1, 255}  # Either means "foreground", according to the program that saved the mask.


def label_values(masks: Iterable[Collection[int]]) -> tuple[int, ...]:
    """Give the value of each foreground class, from the non-zero values of each mask."""
    masks = list(masks)
    values = tuple(sorted(set().union(*masks)))
    if not values:
        raise InputError("every mask is empty, so there is nothing to learn. Check the column of masks.")
    if len(values) > MAX_LABELS:
        raise InputError(f"the masks hold {len(values)} labels, and the most is {MAX_LABELS}. Merge some.")
    return values[:1] if set(values) <= BINARY and all(len(each) <= 1 for each in masks) else values


def to_classes(mask: Scan, grid: Grid, values: Sequence[int], drawn_plane: int | None) -> np.ndarray:
    """Put a mask on a grid as class numbers. With a `drawn_plane`, its empty slices along that RAS axis are ignored."""
    array = mask.channels[0]
    found = set(np.unique(array).tolist()) - {0}
    if len(values) == 1 and len(found) == 1 and found | set(values) <= BINARY:
        classes = (array > 0).astype(np.uint8)
    elif unknown := sorted(found - set(values)):
        raise InputError(f"the mask has the labels {unknown}, and the model knows only {list(values)}. Relabel it.")
    else:
        classes = np.searchsorted([0, *values], array).astype(np.uint8)
    if drawn_plane is None or not found:
        return regrid(classes, mask.affine, grid.affine, grid.shape, outside=0)
    axis, drawn = drawn_slices(mask, drawn_plane)
    np.moveaxis(classes, axis, 0)[~drawn] = IGNORE
    return regrid(classes, mask.affine, grid.affine, grid.shape, outside=IGNORE)


def to_values(classes: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Convert class numbers back to the user's label values."""
    return np.array([0, *values], np.uint8 if values[-1] < 256 else np.int32)[classes]
