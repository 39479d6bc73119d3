"""Reads a case's scans and masks into one world space."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from locum.cohort.scans import read_scans
from locum.cohort.table import Row, normalised_name
from locum.errors import InputError, Problems, error_location
from locum.images.geometry import contains, full_region, overlap
from locum.images.masks import read_mask
from locum.images.masks.label_maps import is_label_map
from locum.images.masks.placement import shares_lattice
from locum.images.masks.selection import one_region_notices
from locum.images.reading import read_scan
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.preprocessing.modality import require_expected
from locum.preprocessing.plan import LEAD_ORDER, Preprocessing, Registration
from locum.preprocessing.registration import moved, rigid_correction

MIN_OVERLAP = 0.25


@dataclass(frozen=True)
class Columns:
    """The columns that are read of a row. Empty cells are skipped."""

    scans: tuple[str, ...]
    mask: str | None = None
    roi: str | None = None
    centre: str | None = None  # A column, or one point for all cases.
    voxelwise: bool = False  # Whether the scans must lie on one another, as they must for a mask to be predicted.
    by_structure: bool = False  # Whether the mask's named structures are kept apart, and not used as one region.
    ignore: int | None = None  # The mask's value where nobody labelled it.

    @property
    def crop_columns(self) -> list[str]:
        return [name for name in (self.roi, self.centre) if name and parse_point(name) is None]


@dataclass(frozen=True, eq=False)
class LoadedCase:
    """A row's scans by column, with its mask, its region of interest and the centre of its crop."""

    row: Row
    scans: Mapping[str, Scan]
    lead_column: str  # The first volume or, with none, the first clip or picture. Results are on its grid.
    mask: Mask | None = None
    roi: Mask | None = None
    centre: np.ndarray | None = None

    @property
    def lead(self) -> Scan:
        return self.scans[self.lead_column]


def load_case(row: Row, columns: Columns, registration: Registration | None = None) -> LoadedCase:
    """Read and check a row. If its scans are registered, a mask moves with the scan that it was drawn on."""
    scans, problems, masks = read_scans(row, [column for column in columns.scans if row[column]]), Problems(), {}
    lead_column = min(scans, key=lambda column: LEAD_ORDER.index(scans[column].kind))
    scans = {column: _pixel_on_pixel(scan, scans[lead_column]) for column, scan in scans.items()}
    lead = scans[lead_column]
    for column, scan in scans.items() if columns.voxelwise else ():
        with problems.collecting(), error_location(row.place(column)):
            _require_overlap(scan, lead, lead_column)
    sources = dict(scans)  # With any other scan of the row that a mask may have to move with.

    def read(column: str) -> Mask:
        others = [scan for scan in sources.values() if scan is not lead]
        return read_mask(
            row.path(column), lead, others, partial(other_volumes, row, [*sources, column]), columns.ignore
        )

    for column in (each for each in (columns.mask, columns.roi) if each and row[each]):
        with problems.collecting(), error_location(row.place(column)):
            mask = None
            if registration and registration.enabled:
                with suppress(InputError):
                    mask = read(column)
                # A student is scored without its teacher's scans, and the mask may have been drawn on one of those.
                is_own = mask and (mask.series or (not (mask.names or mask.notices) and _drawn_on(mask, scans)))
                if not is_own and (further := dict(_other_columns(row, [*sources, column]))):
                    sources, mask = sources | further, None
            mask = mask or read(column)
            if column == columns.roi or not columns.by_structure:
                notices = one_region_notices(row.path(column), mask, is_finding=column != columns.roi)
                mask = replace(mask, notices=(*mask.notices, *notices))
            masks[column] = mask
            if column == columns.roi and not masks[column].array.any():
                raise InputError("the mask is empty. Draw the region, or empty this cell to leave the case out.")
    problems.raise_any()

    if registration and registration.enabled:
        drawn_on = {name: _drawn_on(mask, sources) for name, mask in masks.items()}
        for column in (each for each in sources if each != lead_column and each in (*scans, *drawn_on.values())):
            with error_location(row.place(column)):
                correction = rigid_correction(sources[column], lead, registration)
            if column in scans:
                scans[column] = moved(scans[column], correction)
            for name in (name for name in masks if drawn_on[name] == column):
                masks[name] = replace(masks[name], affine=correction @ masks[name].affine)
    else:
        scans = {column: _with_frame_notice(scan, lead, lead_column) for column, scan in scans.items()}
    notices = tuple(f"its '{column}': {notice}" for column, mask in masks.items() for notice in mask.notices)
    scans[lead_column] = replace(lead, notices=(*lead.notices, *notices))
    reference, roi = (masks.get(column or "") for column in (columns.mask, columns.roi))
    return LoadedCase(row, scans, lead_column, reference, roi, _centre(row, columns.centre, lead))


def other_volumes(row: Row, known: Collection[str]) -> Iterator[Scan]:
    """Yield the volumes that a row names outside the `known` columns. A mask may have been drawn on one of them."""
    return (scan for _, scan in _other_columns(row, known))


def _other_columns(row: Row, known: Collection[str]) -> Iterator[tuple[str, Scan]]:
    skipped = {"case", row.id_column, *map(normalised_name, known)}
    for column in (column for column in row.cells if column not in skipped and row[column].strip("./\\")):
        try:
            scan = read_scan(row.path(column))
        except (InputError, OSError):  # Most cells are not paths.
            continue
        if scan.kind == "volume" and not is_label_map(scan):  # Two masks may well share one wrong header.
            yield column, scan


def load_as_planned(row: Row, columns: Columns, plan: Preprocessing) -> LoadedCase:
    """Read and register a row's scans as a plan says, and refuse any that it does not expect."""
    case = load_case(row, columns, plan.registration)
    for column, scan in case.scans.items():
        with error_location(row.place(column)):
            require_expected(scan, plan.inputs[column])
    return case


def parse_point(text: str) -> np.ndarray | None:
    """Read three numbers, however they are separated. Give None if the text is something else."""
    text = text.strip("()[] ")
    # With another separator between the numbers, a comma can only be a decimal one.
    for parts in (text.split(","), re.split(r"[;\s]+", re.sub(r"(?<=\d),(?=\d)", ".", text))):
        if len(parts) == 3 and all(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*", part) for part in parts):
            return np.array(parts, float)
    return None


def _centre(row: Row, given: str | None, scan: Scan) -> np.ndarray | None:
    if not given or not (text := row[given] if parse_point(given) is None else given):
        return None
    if (point := parse_point(text)) is None or not contains(scan, point):
        middle = " ".join(f"{value:.0f}" for value in full_region(scan).centre)
        raise InputError(
            f"{row.place(given)}: '{text}' is not a point in the scan. Give x, y and z in RAS mm; the scan's middle is"
            f" {middle}."
        )
    return point


def _pixel_on_pixel(picture: Scan, lead: Scan) -> Scan:
    """Give a picture or clip of the lead's size the lead's pixel spacing, which a PNG of it or its mask lacks."""
    if "volume" in (picture.kind, lead.kind) or picture.shape[1:] != lead.shape[1:]:
        return picture
    return replace(picture, affine=lead.affine, in_mm=lead.in_mm)


def _require_overlap(scan: Scan, lead: Scan, lead_column: str) -> None:
    if scan.kind == "clip":
        raise InputError("this is a clip. This task takes volumes and 2D images; save the frame that you want.")
    if scan.kind != lead.kind or (scan.kind != "volume" and scan.shape != lead.shape):
        raise InputError(f"this cannot be laid over '{lead_column}'. Give two volumes, or two pictures of one size.")
    if overlap(scan, lead) < MIN_OVERLAP:
        raise InputError(f"this does not overlap '{lead_column}' in world space. Check that it is this case's.")


def _with_frame_notice(scan: Scan, lead: Scan, lead_column: str) -> Scan:
    frames = {each.tag("FrameOfReferenceUID") for each in (scan, lead)}
    if scan.kind != "volume" or len(frames - {""}) < 2:
        return scan
    notice = f"its frame of reference is not that of '{lead_column}', so only a study with --register aligns them"
    return replace(scan, notices=(*scan.notices, notice))


def _drawn_on(mask: Mask, scans: Mapping[str, Scan]) -> str | None:
    """Give the column of the series that a mask refers to, or else of the first scan with its grid or its voxels."""
    found = [column for column, scan in scans.items() if mask.series and scan.tag("SeriesInstanceUID") == mask.series]
    found = [column for column in (*found, *scans) if _same_grid(scans[column], mask)]
    return next(iter(found or [column for column, scan in scans.items() if shares_lattice(mask, scan.affine)]), None)


def _same_grid(one: Scan, other: Scan) -> bool:
    return one.shape == other.shape and np.allclose(one.affine, other.affine, atol=1e-3)
