"""Reads every scan once before training: to find faults, and to choose the grid from the scans' sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.scans import read_scans, survey_rows
from locum.cohort.table import Row
from locum.errors import InputError, Problems
from locum.images.geometry import Region, full_region
from locum.images.scan import Kind
from locum.images.signature import Signature, signatures
from locum.progress import Progress
from locum.tasks.classify.preparation import Crop, Input, Preparation, leading
from locum.tasks.classify.presets import GridLimits

SIDE_MULTIPLE = 8
LEAST_SIDE = 32


@dataclass(frozen=True)
class Surveyed:
    kinds: tuple[Kind, ...]
    in_colour: tuple[bool, ...]
    signatures: Mapping[str, Signature]
    region: Region
    whole_extent: np.ndarray


def survey(
    label: str, rows: Sequence[Row], columns: Sequence[str], crop: Crop, problems: Problems, progress: Progress
) -> dict[Row, Surveyed]:
    """The rows whose scans are usable. The others' faults go to `problems`, in the table's order."""

    def look(row: Row) -> Surveyed:
        as_read = read_scans(row, columns)
        scans = crop.cleaned(as_read)
        kinds = tuple(scan.kind for scan in scans)
        lead = scans[leading(kinds)]
        if crop.box and lead.kind != "volume":
            raise InputError(f"A box is in mm, so it needs volumes, and {row.table} has none. Crop with a mask.")
        in_colour = tuple(scan.is_colour for scan in scans)
        return Surveyed(kinds, in_colour, signatures(as_read), crop.region(row, lead), full_region(lead).extent)

    usable = survey_rows(label, rows, look, problems, progress)
    for index, column in enumerate(columns if usable else []):
        [(usual, _)] = Counter(found.kinds[index] for found in usable.values()).most_common(1)
        for row, found in usable.items():
            if found.kinds[index] != usual:
                problems.add(f"{row.place(column)}: this is a {found.kinds[index]}. Give a {usual}, as in other rows.")
    return usable


def plan_preparation(
    surveyed: Sequence[Surveyed],
    columns: Sequence[str],
    crop: Crop,
    limits: Mapping[Kind, GridLimits],
    size: tuple[int, int, int] | None,
    clahe: bool,
) -> Preparation:
    """A grid like the median scan's, within the preset's limits. It looks at geometry, and never at a label."""
    kinds = surveyed[0].kinds
    kind = kinds[leading(kinds)]
    extent = np.median([found.region.extent for found in surveyed], axis=0)
    native = np.median([found.region.extent / found.region.voxel for found in surveyed], axis=0)
    shape = size or _shape(extent, native, limits[kind])
    in_colour = np.mean([found.in_colour for found in surveyed], axis=0) > 0.5
    return Preparation(
        inputs=[
            Input(column=column, kind=kinds[index], channels=3 if in_colour[index] else 1)
            for index, column in enumerate(columns)
        ],
        crop=crop,
        shape=shape,
        finest=max(extent[1:] / shape[1:]) if kind == "volume" else 0.0,
        clahe=clahe,
    )


def _shape(extent: np.ndarray, native: np.ndarray, limits: GridLimits) -> tuple[int, int, int]:
    if limits.exact:
        return limits.slices, limits.side, limits.side
    sides = extent[1:] / extent[1:].max() * min(native[1:].max(), limits.side)
    rows, columns = (max(LEAST_SIDE, SIDE_MULTIPLE * round(side / SIDE_MULTIPLE)) for side in sides)
    return max(1, min(round(native[0]), limits.slices)), rows, columns
