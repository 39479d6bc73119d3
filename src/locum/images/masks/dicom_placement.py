"""Turns the planes of a DICOM SEG or an RTSTRUCT into a mask on a scan's grid, if they belong on that scan."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from locum.errors import InputError, quoted_list
from locum.images.limits import MAX_VALUES
from locum.images.masks.dicom_headers import MaskHeader
from locum.images.masks.placement import MAX_OUTSIDE, outside_notices, outside_problem
from locum.images.masks.planes import Figure, Planes
from locum.images.scan import Scan
from locum.images.structures import Crop, Mask


@dataclass(frozen=True, eq=False)
class Drawing:
    """One structure's figures on one set of planes, by plane."""

    name: str
    planes: Planes
    figures: Mapping[int, Figure]
    frame: str  # The UID of its frame of reference, if stated.


def require_position(header: MaskHeader, scan: Scan) -> None:
    if scan.kind != "volume" or not scan.has_position:
        raise InputError(
            f"this {header.modality} is placed by position, and the scan's file states none. Give the DICOM series"
            " that it was drawn on."
        )


def enclosing_grid(points: np.ndarray, steps: np.ndarray, origin: np.ndarray) -> Scan:
    """Give an empty volume that holds these points, for a file that is read without its scan."""
    affine = from_matvec(steps, origin)
    index = apply_affine(np.linalg.inv(affine), points).round()
    shape = np.ptp(index, axis=0) + 1
    if shape.prod() > MAX_VALUES:
        raise InputError("the mask's positions are implausibly far apart. Export it again.")
    array = np.broadcast_to(np.uint8(0), shape.astype(int).tolist())
    return Scan("volume", array, affine @ from_matvec(np.eye(3), index.min(axis=0)), in_mm=True)


def to_mask(
    header: MaskHeader, names: Collection[str], drawings: Sequence[Drawing], scan: Scan, *, has_its_grid: bool = False
) -> Mask:
    """Put drawings on a scan. `has_its_grid` says that their pixels are the scan's, which is evidence in itself."""
    notices, frame, is_own = [], scan.tag("FrameOfReferenceUID"), header.refers_to(scan)
    elsewhere = [each.name for each in drawings if frame and each.frame not in (frame, "")]
    if elsewhere and not (is_own and len(header.frames) < 2):
        if not has_its_grid:
            raise InputError(
                f"{quoted_list(dict.fromkeys(elsewhere))} was drawn in another frame of reference than the scan's, so"
                " its positions mean nothing there. Train with --register, and with the series that it was drawn on"
                " among the student's or the teacher's inputs, or export the mask for this series."
            )
        notices.append("its frame of reference is not the scan's, but it has the scan's grid and was placed on that")

    outside = {each.name: each.planes.share_outside(each.figures, scan) for each in drawings}
    is_trusted = is_own or has_its_grid or frame in header.frames
    # A body's outline reaches past many a scan, so one structure that fits is enough.
    if (least := min(outside.values(), default=0)) == 1 or (least > MAX_OUTSIDE and not is_trusted):
        raise InputError(outside_problem(least))
    notices += outside_notices(outside)
    if not all(each.planes.are_slices for each in drawings):
        notices.append("it was drawn on other planes than the scan's slices, so each voxel took the nearest plane")

    def crops() -> Iterator[tuple[str, Crop]]:
        yield from ((name, Crop()) for name in names)
        yield from ((each.name, each.planes.sample(each.figures, scan)) for each in drawings)

    mask = Mask.of_crops(crops(), scan)
    present = frozenset[str]().union(*mask.members.values())
    if lost := [name for name, share in outside.items() if name not in present and share < 1]:
        notices.append(f"{quoted_list(lost)} covers no voxel's centre in this scan, and so is empty")
    return replace(mask, notices=tuple(notices), series=scan.tag("SeriesInstanceUID") * is_own)
