"""The public `locum.read_mask`, which gives a mask on its scan's own grid."""

import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from locum.errors import InputWarning
from locum.images.geometry import regrid
from locum.images.masks import reading
from locum.images.reading import read
from locum.images.scan import Scan
from locum.images.structures import Mask

ScanOrPath = Scan | str | PathLike[str]


def read_mask(path: str | PathLike[str], scan: ScanOrPath, *, drawn_on: ScanOrPath | None = None) -> Mask:
    """Read a label map, a DICOM SEG, an RTSTRUCT, a 3D Slicer `.seg.nrrd`, or a folder with a file for each structure.

    Args:
        path: The file or folder. Keep only some structures as in `read_mask("rs.dcm#structure=GTV*+CTV", scan)`.
        scan: The scan that the mask belongs to, as a path or from `locum.read`.
        drawn_on: Another scan of the case, which shows that a mask on its grid is not misplaced.

    Returns:
        The mask on the scan's grid. Its `segments` maps each structure's name, or else its number as text, to a
        boolean array shaped like `scan.array`, without any axis of colour. Any assumption or correction is listed in
        its `notices`, and issued as an `InputWarning`.
    """
    scan, *others = (each if isinstance(each, Scan) else read(each) for each in (scan, drawn_on) if each is not None)
    mask = reading.read_mask(Path(path), scan, witnesses=lambda: others)
    for notice in mask.notices:
        warnings.warn(f"{path}: {notice}.", InputWarning, stacklevel=2)
    if scan.kind == "clip":
        return replace(mask, kind="clip", array=np.repeat(mask.channels[0], scan.shape[0], axis=0))
    if scan.kind == "volume" and (mask.shape != scan.shape or not np.array_equal(mask.affine, scan.affine)):
        array = regrid(mask.array, mask.affine, scan.affine, scan.shape, outside=0)
        return replace(mask, array=array, affine=scan.affine, in_mm=scan.in_mm, header=None)
    return mask
