"""Reading of masks as integer label maps."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import io_orientation
from PIL import Image, ImageOps

from locum.errors import InputError
from locum.images.geometry import contains, overlap
from locum.images.reading import read_scan
from locum.images.scan import Scan
from locum.images.structures import Mask

MAX_LABELS = 254
MAX_UNCHECKED_LABELS = 3  # An image with so few values is a mask, however scattered they are.
MIN_INTERIOR_FRACTION = 0.25  # The fraction of a label that is not its edge. Shading and blur have less.
TOLERANCE = 1e-3


def read_mask(path: Path, scan: Scan | None = None) -> Mask:
    """Read a mask, and check that it fits `scan` if given. Labels are palette indices, or 0xRRGGBB for colours."""
    mask = read_scan(path)
    array = _picture_labels(path, mask.array) if mask.kind == "photograph" else mask.array
    _require_labels(path, array)
    labels = array if array.dtype.kind in "iu" else np.rint(array)
    mask = Mask(**vars(mask) | {"array": labels.astype(np.uint8 if labels.max() < 256 else np.int64)})
    if scan:
        _require_overlap(mask, scan)
    return mask


def drawn_slices(mask: Scan, plane: int) -> tuple[int, np.ndarray]:
    """Return the mask's array axis nearest to the RAS axis `plane`, and which slices along it are annotated."""
    axis = list(io_orientation(mask.affine)[:, 0]).index(plane)
    return axis, np.moveaxis(mask.channels[0], axis, 0).any(axis=(1, 2))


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
    values = np.unique(array)
    is_integer = np.isfinite(values).all() and values.min() >= 0 and np.abs(values - np.rint(values)).max() < TOLERANCE
    count = len(values)
    if is_integer and (count <= MAX_UNCHECKED_LABELS or (count <= MAX_LABELS and _forms_regions(array, values))):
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


def _require_overlap(mask: Scan, scan: Scan) -> None:
    if scan.kind != "volume":
        if mask.kind != "photograph" or mask.shape[1:] != scan.shape[1:]:
            size = f"{scan.shape[2]} × {scan.shape[1]}"
            raise InputError(f"the mask must be a picture of the scan's size, {size} pixels.")
    elif mask.kind != "volume":
        raise InputError("a volume's mask must be a volume too.")
    else:
        foreground = np.argwhere(mask.array)
        inside = contains(scan, apply_affine(mask.affine, foreground[:: len(foreground) // 1000 + 1]))
        if (inside.mean() if len(foreground) else overlap(mask, scan)) < 0.5:
            raise InputError(
                "the mask lies outside the scan in world space. Check that it is this case's, and that it was saved"
                " with the scan's position and orientation."
            )
