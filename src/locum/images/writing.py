"""Writes arrays as files that viewers open."""

from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from locum.images.scan import Scan

GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def write_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> None:
    image = nibabel.Nifti1Image(array, affine)
    image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)


def write_mask(stem: Path, labels: np.ndarray, like: Scan) -> Path:
    """Writes labels on a scan's own grid: NIfTI for a volume, PNG for a photograph. No text of its header is copied."""
    path = stem.with_name(stem.name + (".nii.gz" if like.kind == "volume" else ".png"))
    if like.kind != "volume":
        colours = np.stack([labels[0] >> 16, labels[0] >> 8, labels[0]], axis=-1) if labels.dtype != np.uint8 else None
        Image.fromarray(labels[0] if colours is None else colours.astype(np.uint8)).save(path)
    elif like.header is None:
        write_volume(path, labels, like.affine)
    else:
        image = nibabel.Nifti1Image(labels.reshape(like.header.get_data_shape()[:3]), None)
        for name in GEOMETRY_FIELDS:
            image.header[name] = like.header[name]
        nibabel.save(image, path)
    return path


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Writes grey or RGB values from 0 to 1."""
    Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)).save(path)
