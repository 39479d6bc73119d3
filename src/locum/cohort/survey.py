"""Reads every case once before training: to find faults, and to plan from the scans' geometry."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.alignment import read_aligned
from locum.cohort.preparation import Input, Preparation
from locum.cohort.table import Row
from locum.errors import InputError, Problems
from locum.images.geometry import Region, acquired_plane, full_region
from locum.images.intensity import is_ct
from locum.images.masks import drawn_slices
from locum.images.scan import Kind
from locum.images.sector import find_sector
from locum.images.signature import Signature, signatures

# With this much of this many masks outside the supposed sector, the pictures are not ultrasound.
STRAY_SHARE, STRAY_CASES = 0.1, 0.05
THIN_SHARE = 0.8  # Of the masks. With this many one slice thick, the user is asked what they mean.


@dataclass(frozen=True)
class Surveyed:
    kind: Kind
    in_mm: bool
    plane: int | None  # As acquired. None for a 2D image.
    regions: Mapping[int | None, Region]  # Sliced along each RAS axis.
    signatures: Mapping[str, Signature]
    is_ct: Mapping[str, bool]
    values: frozenset[int] | None  # The mask's, without 0. None if there is no mask.
    drawn: Sequence[np.ndarray]  # Which slices hold a label, along each RAS axis.
    lies_outside_sector: bool  # Whether the mask lies on what would be blanked as an ultrasound's surround.


def look_at(row: Row, columns: Sequence[str], mask_column: str | None, roi_column: str | None = None) -> Surveyed:
    aligned = read_aligned(row, columns, mask_column, roi_column, register=False)
    lead, mask = aligned.lead, aligned.mask
    sector = find_sector(lead)
    return Surveyed(
        kind=lead.kind,
        in_mm=lead.in_mm,
        plane=acquired_plane(lead) if min(lead.shape) > 1 else None,
        regions={plane: full_region(lead, plane) for plane in (None, 0, 1, 2)},
        signatures=signatures(aligned.scans),
        is_ct={column: is_ct(scan) for column, scan in aligned.scans.items()},
        values=frozenset(np.unique(mask.array).tolist()) - {0} if mask else None,
        drawn=[drawn_slices(mask, plane)[1] for plane in range(3)] if mask and min(lead.shape) > 1 else [],
        lies_outside_sector=bool(
            mask and sector is not None and (mask.array[~sector] > 0).sum() > STRAY_SHARE * (mask.array > 0).sum()
        ),
    )


def require_one_kind(surveyed: Mapping[Row, Surveyed], problems: Problems) -> None:
    for usual, _ in Counter(found.kind for found in surveyed.values()).most_common(1):
        for row, found in surveyed.items():
            if found.kind != usual:
                problems.add(f"{row.place()}: this is a {found.kind}. Give a {usual}, as in other rows.")


def survey_notes(surveyed: Mapping[Row, Surveyed]) -> list[str]:
    notes = []
    if unnamed := sum(not row["patient"] for row in surveyed):
        notes.append(f"{unnamed} of the cases have no patient id, so each counts as a patient of its own.")
    if unknown := sum(found.kind == "volume" and not found.in_mm for found in surveyed.values()):
        notes.append(f"{unknown} of the cases have no voxel size in their headers, so sizes are in voxels.")
    return notes


def thin_masks(surveyed: Sequence[Surveyed]) -> str | None:
    """How many masks are one slice thick, in words, if so many are that the other slices may not have been drawn."""
    _, thin, count = _thinnest(surveyed)
    return f"{thin} of {count}" if count and thin >= THIN_SHARE * count else None


def find_drawn_plane(surveyed: Sequence[Surveyed], mask_slices: str | None) -> int | None:
    """The RAS axis along which only some slices were drawn on, if that is so."""
    plane, thin, count = _thinnest(surveyed)
    if count and mask_slices == "drawn":
        acquired = Counter(found.plane for found in surveyed if found.plane is not None).most_common(1)[0][0]
        return plane if thin > count / 2 else acquired
    if not mask_slices and (most := thin_masks(surveyed)):
        raise InputError(
            f"{most} masks are one slice thick. If only some slices were drawn on, give --mask-slices drawn, and the"
            " others count as unknown. If the lesions really are so thin, give --mask-slices all."
        )
    return None


def _thinnest(surveyed: Sequence[Surveyed]) -> tuple[int, int, int]:
    """The RAS axis along which most masks are one slice thick, how many are, and how many masks there are."""
    masks = [found.drawn for found in surveyed if found.values and found.drawn]
    thin = {axis: sum(not _has_neighbours(drawn[axis]) for drawn in masks) for axis in (2, 1, 0)}
    plane = max(thin, key=thin.__getitem__)
    return plane, thin[plane], len(masks)


def _has_neighbours(drawn: np.ndarray) -> bool:
    return bool((drawn[1:] & drawn[:-1]).any())


def plan_preparation(
    surveyed: Sequence[Surveyed], columns: Sequence[str], plane: int | None, *, register: bool, keep_surround: bool
) -> tuple[Preparation, np.ndarray]:
    """The median scan's grid with every slice kept, and its shape. With no `plane`, it is the usual acquired one."""
    plane = Counter(found.plane for found in surveyed).most_common(1)[0][0] if plane is None else plane
    regions = [found.regions[plane] for found in surveyed]
    voxel, spacing = np.median([region.voxel for region in regions], axis=0), None
    shape = np.median([region.extent / region.voxel for region in regions], axis=0)
    if all(found.in_mm for found in surveyed):
        spacing = float(voxel[0]), float(voxel[1:].min())
        shape = np.median([region.extent for region in regions], axis=0) / np.array(spacing)[[0, 1, 1]]
    strays = sum(found.lies_outside_sector for found in surveyed)
    preparation = Preparation(
        inputs=[_input(column, surveyed) for column in columns],
        kind="volume" if surveyed[0].kind == "volume" else "photograph",
        plane=plane,
        spacing=spacing,
        side=round(shape[1:].max()),
        slices="kept",
        registers=register,
        sector=not keep_surround and strays <= STRAY_CASES * len(surveyed),
    )
    return preparation, shape


def _input(column: str, surveyed: Sequence[Surveyed]) -> Input:
    having = [found for found in surveyed if column in found.is_ct]
    in_colour, in_hounsfield = (
        np.mean([(found.signatures[column].stats.in_colour, found.is_ct[column]) for found in having], axis=0) > 0.5
    )
    return Input(column=column, channels=3 if in_colour else 1, is_ct=in_hounsfield)
