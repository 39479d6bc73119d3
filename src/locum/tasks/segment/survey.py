"""Reads every case once before training: to find faults, and to plan from the scans' geometry."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.table import Row
from locum.errors import InputError, Problems
from locum.images.geometry import Region, acquired_plane, whole
from locum.images.intensity import is_ct
from locum.images.scan import Kind
from locum.images.sector import find_sector
from locum.images.signature import Signature, signatures
from locum.tasks.segment.labels import drawn_slices
from locum.tasks.segment.preparation import Input, Preparation, read_aligned
from locum.tasks.segment.settings import SIDE_MULTIPLE, Dimensions, SegmentSettings

MOST_ANISOTROPY = 3  # Of slice thickness to pixel, for a 3D network.
LEAST_SLICES = 16  # For a 3D network.
PATCH_SHARE = {False: 0.5, True: 0.75}  # Of a slice's side, by whether there is a GPU. Small ones learn sooner.
LONGEST_PATCH_SIDE = {False: 160, True: 320}
LONGEST_BLOCK = {False: (16, 64), True: (64, 160)}  # Slices, and side.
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
    is_drawn_outside: bool  # Whether the mask lies on what would be blanked as an ultrasound's surround.


def look_at(row: Row, columns: Sequence[str], mask_column: str | None) -> Surveyed:
    aligned = read_aligned(row, columns, mask_column, register=False)
    lead, mask = aligned.lead, aligned.mask
    sector = find_sector(lead)
    return Surveyed(
        kind=lead.kind,
        in_mm=lead.in_mm,
        plane=acquired_plane(lead) if min(lead.shape) > 1 else None,
        regions={plane: whole(lead, plane) for plane in (None, 0, 1, 2)},
        signatures=signatures(aligned.scans),
        is_ct={column: is_ct(scan) for column, scan in aligned.scans.items()},
        values=frozenset(np.unique(mask.array).tolist()) - {0} if mask else None,
        drawn=[drawn_slices(mask, plane)[1] for plane in range(3)] if mask and min(lead.shape) > 1 else [],
        is_drawn_outside=bool(
            mask and sector is not None and (mask.array[~sector] > 0).sum() > STRAY_SHARE * (mask.array > 0).sum()
        ),
    )


def require_one_kind(surveyed: Mapping[Row, Surveyed], problems: Problems) -> None:
    for usual, _ in Counter(found.kind for found in surveyed.values()).most_common(1):
        for row, found in surveyed.items():
            if found.kind != usual:
                problems.add(f"{row.place()}: this is a {found.kind}. Give a {usual}, as in other rows.")


def find_drawn_plane(surveyed: Sequence[Surveyed], mask_slices: str | None) -> int | None:
    """The RAS axis along which only some slices were drawn on, if that is so."""
    masks = [found.drawn for found in surveyed if found.values and found.drawn]
    if not masks or mask_slices == "all":
        return None
    plane = min((2, 1, 0), key=lambda axis: sum(_has_neighbours(drawn[axis]) for drawn in masks))
    thin = sum(not _has_neighbours(drawn[plane]) for drawn in masks)
    if mask_slices == "drawn":
        acquired = Counter(found.plane for found in surveyed if found.plane is not None).most_common(1)[0][0]
        return plane if thin > len(masks) / 2 else acquired
    if thin >= THIN_SHARE * len(masks):
        raise InputError(
            f"{thin} of {len(masks)} masks are one slice thick. If only some slices were drawn on, give --mask-slices"
            " drawn, and the others count as unknown. If the lesions really are so thin, give --mask-slices all."
        )
    return None


def _has_neighbours(drawn: np.ndarray) -> bool:
    return bool((drawn[1:] & drawn[:-1]).any())


@dataclass(frozen=True)
class Layout:
    preparation: Preparation
    dimensions: Dimensions
    patch: tuple[int, int, int]
    patches_per_case: float
    has_gpu: bool


def plan_layout(
    surveyed: Sequence[Surveyed],
    columns: Sequence[str],
    settings: SegmentSettings,
    dimensions: Dimensions | None,
    drawn_plane: int | None,
    *,
    has_gpu: bool,
) -> Layout:
    """Spacing, patch and dimensions from the median scan."""
    plane = Counter(found.plane for found in surveyed).most_common(1)[0][0] if drawn_plane is None else drawn_plane
    regions = [found.regions[plane] for found in surveyed]
    voxel, spacing = np.median([region.voxel for region in regions], axis=0), None
    shape = np.median([region.extent / region.voxel for region in regions], axis=0)
    if all(found.in_mm for found in surveyed):
        spacing = settings.spacing or (float(voxel[0]), float(voxel[1:].min()))
        shape = np.median([region.extent for region in regions], axis=0) / np.array(spacing)[[0, 1, 1]]
    elif settings.spacing:
        raise InputError("--spacing is in mm, and some scans have no voxel size in their headers. Leave it out.")

    if plane is None:
        if settings.dimensions not in (None, "2d"):
            raise InputError(f"--dimensions {settings.dimensions} needs volumes, and these are 2D images.")
        dimensions = "2d"
    elif dimensions is None:
        is_even = spacing and spacing[0] <= MOST_ANISOTROPY * spacing[1] and shape[0] >= LEAST_SLICES
        dimensions = "3d" if has_gpu and is_even and drawn_plane is None else "slices"
    strays = sum(found.is_drawn_outside for found in surveyed)
    keeps_slices = plane is None or drawn_plane is not None

    preparation = Preparation(
        inputs=[_input(column, surveyed) for column in columns],
        kind="volume" if surveyed[0].kind == "volume" else "photograph",
        plane=plane,
        spacing=spacing,
        side=round(shape[1:].max()),
        slices="kept" if keeps_slices else "resampled" if dimensions == "3d" or settings.spacing else "kept if near",
        registers=settings.register_scans,
        sector=not settings.keep_surround and strays <= STRAY_CASES * len(surveyed),
    )
    patch = _patch(shape, dimensions, has_gpu)
    patch = (*patch[: 3 - len(settings.patch or [])], *(settings.patch or []))
    patches = math.prod(shape[1:] if keeps_slices else shape) / math.prod(patch)
    return Layout(preparation, dimensions, (patch[0], patch[1], patch[2]), patches, has_gpu)


def _input(column: str, surveyed: Sequence[Surveyed]) -> Input:
    having = [found for found in surveyed if column in found.is_ct]
    in_colour, in_hounsfield = (
        np.mean([(found.signatures[column].traits.in_colour, found.is_ct[column]) for found in having], axis=0) > 0.5
    )
    return Input(column=column, channels=3 if in_colour else 1, is_ct=in_hounsfield)


def _patch(shape: np.ndarray, dimensions: Dimensions, has_gpu: bool) -> tuple[int, ...]:
    slices, longest = LONGEST_BLOCK[has_gpu] if dimensions == "3d" else (1, LONGEST_PATCH_SIDE[has_gpu])
    sides = (SIDE_MULTIPLE * math.ceil(PATCH_SHARE[has_gpu] * side / SIDE_MULTIPLE) for side in shape[1:])
    return max(1, min(slices, round(shape[0]))), *(min(max(side, 2 * SIDE_MULTIPLE), longest) for side in sides)
