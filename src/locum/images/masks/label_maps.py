"""Reading of masks that are plain label maps: volumes and pictures with a whole number for each label."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
from nibabel.orientations import io_orientation
from PIL import Image, ImageOps

from locum.errors import InputError
from locum.images.choices import split_choice
from locum.images.reading import read_scan
from locum.images.scan import Scan
from locum.images.structures import Mask, bounding_box

MAX_LABELS = 254
MAX_UNCHECKED_LABELS = 3  # An image with so few values is a mask, however scattered they are.
MIN_INTERIOR_FRACTION = 0.25  # The fraction of a label that is not its edge. Shading and blur have less.
TOLERANCE = 1e-3
WHITE = 250  # Of 255, in every channel.
SURE_GROUND, POSSIBLE_GROUND = 0.9, 0.6  # The share of a mask's border that one label fills.


def read_label_map(path: Path, scan: Scan | None = None, ignore: int | None = None) -> Mask:
    """Read a label map where its header puts it. Labels are palette indices, or 0xRRGGBB for colours.

    `ignore` is the value of unlabelled voxels, which may well fill the border, and is never taken for the background.
    """
    read = read_scan(path)
    array = _picture_labels(split_choice(path)[0], read.array) if read.kind == "photograph" else read.array
    _require_labels(path, array)
    labels = array if array.dtype.kind in "iub" else np.rint(array)
    mask = replace(Mask(**vars(read)), array=labels.astype(np.uint8 if labels.max() < 256 else np.int64, copy=False))
    is_whole = read.kind == "photograph" or (scan and read.kind == "volume" and read.shape == scan.shape)
    return _with_checked_ground(path, mask, read, ignore) if is_whole else mask  # A tight crop may fill its border.


def is_label_map(scan: Scan) -> bool:
    """Say whether a volume holds labels, and not intensities."""
    with suppress(InputError):
        _require_labels(Path(), scan.array)
        return True
    return False


def drawn_slices(mask: Scan, plane: int) -> tuple[int, np.ndarray]:
    """Return the mask's array axis nearest to the RAS axis `plane`, and which slices along it are annotated."""
    axis = list(io_orientation(mask.affine)[:, 0]).index(plane)
    return axis, np.moveaxis(mask.channels[0], axis, 0).any(axis=(1, 2))


def _with_checked_ground(path: Path, mask: Mask, shown: Scan, ignore: int | None) -> Mask:
    """Deal with a label that fills the border of a mask, and so is probably its background."""
    labels = mask.channels[0]
    edges = [np.moveaxis(labels, axes, (0, 1))[np.ix_([0, -1], [0, -1])].ravel() for axes in combinations(range(3), 2)]
    values, counts = np.unique(np.concatenate(edges), return_counts=True)
    ground, share = int(values[counts.argmax()]), counts.max() / counts.sum()
    if ground in (0, ignore) or share < POSSIBLE_GROUND or (is_ground := labels == ground).mean() < 0.5:
        return mask
    colour = shown.channels[(slice(None), *np.unravel_index(is_ground.argmax(), labels.shape))]
    is_picture, others = mask.kind == "photograph", set(np.unique(labels[~is_ground]).tolist())
    is_white = bool((colour >= WHITE).all())
    if not others and not (is_white and is_picture):
        return mask
    # With only two values, either could be the structure, and a wrong guess would teach the opposite.
    is_inverted = others == {0} and (is_white if is_picture else ground in (1, 255))
    if share >= SURE_GROUND and is_inverted:
        raise InputError(
            f"{path} seems to be drawn on a {'white ground' if is_white else f'ground of {ground}'}, which fills"
            f" {is_ground.mean():.0%} of it and its border. Save it with 0 (black) for the background."
            + " If the white part really is the structure, save that as 1."
            * is_picture
        )
    if share >= SURE_GROUND and is_white and is_picture and others:
        notice = "it is drawn on a white ground, which was taken for the background"
        notice += f", and its black for the label {ground}" * (0 in others)
        array = np.where(mask.array == 0, ground, mask.array * ~is_ground[0]).astype(mask.array.dtype)
        return replace(mask, array=array, notices=(*mask.notices, notice))
    notice = f"label {ground} fills most of it and of its border, but only 0 counts as background"
    return replace(mask, notices=(*mask.notices, notice))


def _picture_labels(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Convert a 2D image to labels. Transparent pixels are background, and black strokes on them are foreground."""
    labels = pixels.astype(np.int64) @ (1 << 16, 1 << 8, 1) if pixels.ndim == 3 else pixels
    with suppress(OSError), Image.open(path) as image:  # What Pillow can't open has no palette.
        upright = np.asarray(ImageOps.exif_transpose(image))
        if image.mode == "P":
            return upright
        if image.mode in ("LA", "RGBA") and not (alpha := upright[..., -1]).all():
            return labels * (alpha > 0) if labels[alpha > 0].any() else alpha
    return labels


def _require_labels(path: Path, array: np.ndarray) -> None:
    filled = array[bounding_box(array)]
    values = np.unique(filled) if filled.size == array.size else np.union1d(filled, np.zeros(1, array.dtype))
    count, is_integer = len(values), np.isfinite(values).all() and values.min() >= 0
    if is_integer and (error := np.abs(values - np.rint(values)).max()) >= TOLERANCE:
        # Labels that were scaled to 8 bits, with a slope, come back up to half of its step off.
        is_integer = error <= min(values[-1] / 400, 0.25) and len(np.unique(np.rint(values))) == count
    if is_integer and (count <= MAX_UNCHECKED_LABELS or (count <= MAX_LABELS and _forms_regions(filled, values))):
        return
    shown = ", ".join(f"{value:g}" for value in values[:10]) + (f" ... {values[-1]:g}" if count > 10 else "")
    raise InputError(
        f"{path} is grey, not a mask: it has {count} values ({shown}). Save it with one whole number for each"
        " label, with no smoothing, and not as JPEG."
    )


def _forms_regions(array: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the median label forms solid regions, with equal neighbours along at least two axes."""
    equal_neighbours = np.zeros(array.shape, np.uint8)
    for axis in range(array.ndim):
        np.moveaxis(equal_neighbours, axis, 0)[1:] += np.moveaxis(np.diff(array, axis=axis) == 0, axis, 0)
    foreground = array > 0
    label_index = np.searchsorted(values, array[foreground])
    counts = np.bincount(label_index)
    interior = np.bincount(label_index, equal_neighbours[foreground] >= 2)[counts > 0] / counts[counts > 0]
    return bool(np.median(interior) >= MIN_INTERIOR_FRACTION)
