"""Writes arrays as files that viewers open."""

from pathlib import Path

import nibabel
import numpy as np
from PIL import Image


def write_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> None:
    image = nibabel.Nifti1Image(array, affine)
    image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Writes grey or RGB values from 0 to 1."""
    Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)).save(path)
