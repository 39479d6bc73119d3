"""Reads a case's scans and masks into one world space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.scans import read_scans
from locum.cohort.table import Row
from locum.errors import InputError, Problems, error_location
from locum.images.geometry import overlap
from locum.images.masks import read_mask
from locum.images.registration import moved, rigid_correction
from locum.images.scan import Scan

LEAST_OVERLAP = 0.25


@dataclass(frozen=True, eq=False)
class Aligned:
    """The scans that a row has, by column, and its mask, in one world space. The first scan's grid is the result's."""

    scans: Mapping[str, Scan]
    mask: Scan | None
    roi: Scan | None

    @property
    def lead(self) -> Scan:
        return next(iter(self.scans.values()))


def read_aligned(
    row: Row, columns: Sequence[str], mask_column: str | None, roi_column: str | None = None, *, register: bool
) -> Aligned:
    present = [column for column in columns if row[column]]
    scans = read_scans(row, present)
    lead, problems, masks = scans[present[0]], Problems(), {}
    for column, scan in scans.items():
        with problems.collecting(), error_location(row.place(column)):
            _require_alignable(scan, lead, present[0])
    for column in (each for each in (mask_column, roi_column) if each and row[each]):
        with problems.collecting(), error_location(row.place(column)):
            masks[column] = read_mask(row.path(column), lead)
    problems.raise_any()

    drawn_on = {
        name: next((column for column in present if _same_grid(scans[column], mask)), None)
        for name, mask in masks.items()
    }
    for column in present[1:] if register else []:
        with error_location(row.place(column)):
            correction = rigid_correction(scans[column], lead)
        scans[column] = moved(scans[column], correction)
        masks |= {name: moved(mask, correction) for name, mask in masks.items() if drawn_on[name] == column}
    return Aligned(scans, masks.get(mask_column or ""), masks.get(roi_column or ""))


def _require_alignable(scan: Scan, lead: Scan, lead_column: str) -> None:
    if scan.kind == "clip":
        raise InputError("this is a clip. This task takes volumes and 2D images; save the frame that you want.")
    if scan.kind != lead.kind or (scan.kind != "volume" and scan.shape != lead.shape):
        raise InputError(f"this cannot be laid over '{lead_column}'. Give two volumes, or two pictures of one size.")
    if overlap(scan, lead) < LEAST_OVERLAP:
        raise InputError(f"this does not overlap '{lead_column}' in world space. Check that it is this case's.")


def _same_grid(one: Scan, other: Scan) -> bool:
    return one.shape == other.shape and np.allclose(one.affine, other.affine, atol=1e-3)
