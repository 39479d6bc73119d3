"""The cells of predictions.csv that every task with a mask has."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from locum.images.scan import Scan
from locum.images.writing import write_map
from locum.tasks.contract import Json


def map_cell(array: np.ndarray, like: Scan, stem: Path | None, suffix: str = "", note: str = "") -> Path | np.ndarray:
    """A map on a scan's grid: its file or, with no `stem`, the array itself."""
    if stem:
        return write_map(stem.with_name(stem.name + suffix), array, like, note)
    return array if like.kind == "volume" else array[0]


def volume_ml(voxels: int, like: Scan) -> float | None:
    return voxels * abs(float(np.linalg.det(like.affine))) / 1000 if like.in_mm else None


def dicom_cell(classes: np.ndarray, names: Sequence[str], like: Scan, stem: Path | None) -> tuple[Json, list[str]]:
    """A DICOM segmentation if the scan was DICOM, or else a warning on why none could be written."""
    if not stem or not like.frames:
        return {}, []
    from locum.images.dicom.segmentation import write_segmentation

    path = stem.with_name(f"{stem.name}.seg.dcm")
    try:
        write_segmentation(path, classes, names, like)
    except (ValueError, AttributeError, KeyError, TypeError) as error:  # highdicom's, for a header that lacks too much.
        return {}, [f"No DICOM segmentation could be written: {error}."]
    return {"dicom_seg": path}, []
