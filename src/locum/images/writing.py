"""Writing of arrays as NIfTI volumes and 2D images."""

from itertools import product
from pathlib import Path

import cv2
import nibabel
import numpy as np
from nibabel.affines import apply_affine
from PIL import Image

from locum.files import atomic_write, write_bytes
from locum.images.scan import Scan

GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def write_volume(path: Path, array: np.ndarray, affine: np.ndarray, note: str = "") -> None:
    image = nibabel.Nifti1Image(array, affine)
    image.set_qform(affine, code="aligned")
    # A qform cannot hold the shear of a tilted gantry. ITK would use it all the same, and misplace the volume.
    corners = list(product(*((0, side - 1) for side in (*array.shape, 1)[:3])))
    if np.abs(apply_affine(np.linalg.solve(affine, image.get_qform()), corners) - corners).max() >= 0.5:
        image.header["qform_code"] = 0
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = note
    with atomic_write(path) as partial:
        nibabel.save(image, partial)


def write_map(stem: Path, values: np.ndarray, like: Scan, note: str = "") -> Path:
    """Write on the grid of `like`: NIfTI for a volume; for a photograph, PNG for labels and TIFF for floats.

    No text is copied from the scan's header. `note` becomes the description in the new file's header.
    """
    is_float = values.dtype.kind == "f"
    path = stem.with_name(stem.name + (".nii.gz" if like.kind == "volume" else ".tif" if is_float else ".png"))
    if like.kind != "volume":
        pixels = values[0]
        if not is_float and pixels.dtype != np.uint8:
            pixels = np.stack([pixels >> 16, pixels >> 8, pixels], axis=-1).astype(np.uint8)
        with atomic_write(path) as partial:
            Image.fromarray(pixels).save(partial, description=note)
    elif like.header is None:
        write_volume(path, values, like.affine, note)
    else:
        image = nibabel.Nifti1Image(values.reshape(like.header.get_data_shape()[:3]), None)
        for name in GEOMETRY_FIELDS:
            image.header[name] = like.header[name]
        image.header["descrip"] = note
        with atomic_write(path) as partial:
            nibabel.save(image, partial)
    return path


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Write grey or RGB values from 0 to 1 as an 8-bit image."""
    write_photograph(path, np.rint(255 * pixels.clip(0, 1)).astype(np.uint8))


def write_photograph(path: Path, pixels: np.ndarray) -> None:
    """Write grey or RGB pixels at their own bit depth, in the format given by the path's extension."""
    write_bytes(path, cv2.imencode(path.suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes())
