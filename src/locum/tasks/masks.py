"""The cells of predictions.csv that every task with a mask has."""

from pathlib import Path

import numpy as np

from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.images.writing import write_map
from locum.tasks.contract import Json


def map_cell(array: np.ndarray, like: Scan, stem: Path | None, suffix: str = "", note: str = "") -> Path | np.ndarray:
    """Write a map on a scan's grid and give its file or, with no `stem`, give the array itself."""
    if stem:
        return write_map(stem.with_name(stem.name + suffix), array, like, note)
    return array if like.kind == "volume" else array[0]


def volume_ml(voxels: int, like: Scan) -> float | None:
    """Convert a count of a scan's voxels to millilitres, if its spacing and its slices' thickness are known."""
    return voxels * like.voxel_mm3 / 1000 if like.voxel_mm3 else None


def structure_cells(mask: Mask, like: Scan, stem: Path | None) -> Json:
    """Write a DICOM segmentation if the scan was DICOM, and give its cell, or a warning on why that failed."""
    if not stem or not like.frames:
        return {}
    from locum.images.dicom.segmentation import write_segmentation

    path = stem.with_name(f"{stem.name}.seg.dcm")
    try:
        write_segmentation(path, mask.channels[0], mask.names or (), like)
    except (ValueError, AttributeError, KeyError, TypeError) as error:  # highdicom raises these for a deficient header.
        return {"warning": f"No DICOM segmentation could be written: {error}."}
    return {"dicom_seg": path}
