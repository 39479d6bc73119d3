"""The cells of predictions.csv that every task with a mask has."""

from pathlib import Path

import numpy as np

from locum.images.masks.slicer import write_segments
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
    """Write a named mask in the formats that viewers can edit, and give their cells, with a warning if one failed.

    Every volume gets a 3D Slicer segmentation. A DICOM scan gets a SEG and, if it is a volume, an RTSTRUCT.
    """
    cells: Json = {}
    if stem and like.frames:
        cells |= _dicom_cells(mask, like, stem)
    if stem and like.kind == "volume":
        cells["slicer_seg"] = stem.with_name(f"{stem.name}.seg.nrrd")
        write_segments(cells["slicer_seg"], mask, like)
    return cells


def _dicom_cells(mask: Mask, like: Scan, stem: Path) -> Json:
    from locum.images.dicom.segmentation import write_segmentation
    from locum.images.dicom.sources import Sources
    from locum.images.dicom.structure_set import write_structure_set

    formats = [("dicom_seg", "DICOM segmentation", "seg", write_segmentation)]
    formats += [("rtstruct", "RTSTRUCT", "rtstruct", write_structure_set)] * (like.kind == "volume")
    cells: Json = {}
    sources = None
    for column, title, suffix, write in formats:
        try:
            sources = sources or Sources.of(like)
            write(path := stem.with_name(f"{stem.name}.{suffix}.dcm"), mask, like, sources)
            cells[column] = path
        except (ValueError, AttributeError, KeyError, TypeError) as error:  # A deficient header raises any of these.
            cause = str(error).rstrip(".")
            cells["warning"] = f"{cells.get('warning', '')} No {title} could be written: {cause}.".strip()
    return cells
