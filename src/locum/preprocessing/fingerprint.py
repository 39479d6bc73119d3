"""The fingerprint: modality, spacing, shape, intensities and labels of every case, measured once before training."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from locum.cohort.patients import Case
from locum.cohort.scans import read_rows
from locum.cohort.table import Row
from locum.errors import Problems
from locum.images.geometry import Region, acquired_plane, full_region
from locum.images.masks import drawn_slices
from locum.images.scan import Kind, Scan
from locum.images.signature import Signature, signatures
from locum.images.structures import Mask
from locum.preprocessing.labels import MaskContents
from locum.preprocessing.loading import Columns, LoadedCase, load_case
from locum.preprocessing.modality import Evidence
from locum.preprocessing.plan import Sector
from locum.preprocessing.resampling import Crop
from locum.preprocessing.sector import blank_surround, find_sector
from locum.progress import Progress

Value = TypeVar("Value")
MAX_OUTSIDE_SECTOR = 0.1  # The share of a mask's pixels.
THIN_SHARE = 0.8  # If this share of the masks is one slice thick, the other slices may not have been drawn.


@dataclass(frozen=True, eq=False)
class MaskFingerprint:
    """What one reference mask holds."""

    contents: MaskContents
    centroids: Mapping[int, np.ndarray]  # In RAS mm, for each label value but 0.
    voxels: Mapping[int, int]
    body_centre: np.ndarray  # The centroid of the scan's brighter voxels, in RAS mm.
    drawn: Sequence[np.ndarray]  # Which slices hold a label, along each RAS axis. It is empty for a 2D image.
    lies_outside_sector: bool

    @classmethod
    def of(cls, mask: Mask, scan: Scan, sector: np.ndarray | None, *, is_3d: bool) -> "MaskFingerprint":
        places = np.nonzero(mask.channels[0])
        values, number, counts = np.unique(mask.channels[0][places], return_inverse=True, return_counts=True)
        centroids = apply_affine(mask.affine, np.transpose([np.bincount(number, axis) / counts for axis in places]))
        outside = 0 if sector is None else int(np.count_nonzero(mask.array[~sector]))
        drawn = [drawn_slices(mask, plane)[1] for plane in range(3) if is_3d]
        is_outside = outside > MAX_OUTSIDE_SECTOR * len(number)
        sample = scan.channels[0, :, ::2, ::2]
        body = apply_affine(scan.affine, np.multiply(ndimage.center_of_mass(sample >= sample.mean()), (1, 2, 2)))
        by_value, voxels = (dict(zip(values.tolist(), each, strict=True)) for each in (centroids, counts.tolist()))
        return cls(MaskContents(list(voxels), mask.names, mask.members), by_value, voxels, body, drawn, is_outside)


@dataclass(frozen=True, eq=False)
class CaseFingerprint:
    """What was measured of one row. Its geometry is that of its lead scan."""

    signatures: Mapping[str, Signature]  # By column, each with its kind, shape, spacing and intensities.
    evidence: Mapping[str, Evidence]  # By column.
    in_mm: bool
    plane: int | None  # The RAS axis that the slices were acquired along, or None for a 2D image.
    regions: Mapping[int | None, Region]  # The whole scan, sliced along each RAS axis.
    crop: Crop
    mask: MaskFingerprint | None

    @classmethod
    def of(cls, case: LoadedCase) -> "CaseFingerprint":
        lead, is_3d, sector = case.lead, min(case.lead.shape) > 1, find_sector(case.lead, Sector())
        return cls(
            signatures=signatures(case.scans),
            evidence={column: Evidence.of(scan, column) for column, scan in case.scans.items()},
            in_mm=lead.in_mm,
            plane=acquired_plane(lead) if is_3d else None,
            regions={plane: full_region(lead, plane) for plane in (None, 0, 1, 2)},
            crop=Crop.of(case, blank_surround(lead, sector, Sector())),
            mask=MaskFingerprint.of(case.mask, lead, sector, is_3d=is_3d) if case.mask else None,
        )

    @property
    def labels(self) -> set[int]:
        return set(self.mask.centroids if self.mask else ())


@dataclass(frozen=True)
class Fingerprint:
    """The usable rows of a cohort, with what was measured of each. Plans are derived from its summaries."""

    cases: Mapping[Row, CaseFingerprint]

    @classmethod
    def measure(
        cls, title: str, rows: Sequence[Row], columns: Columns, problems: Problems, progress: Progress
    ) -> "Fingerprint":
        """Read every row. Rows that cannot be used are left out, and their faults are added to `problems`."""
        cases = read_rows(title, rows, lambda row: CaseFingerprint.of(load_case(row, columns)), problems, progress)
        for column in columns.scans:
            kinds = {row: case.signatures[column].stats.kind for row, case in cases.items() if row[column]}
            for usual, _ in Counter(kinds.values()).most_common(1):
                for row in (row for row, kind in kinds.items() if kind != usual):
                    problems.add(f"{row.place(column)}: this is a {kinds[row]}. Give a {usual}, as in other rows.")
        return cls(cases)

    def only(self, rows: Iterable[Row]) -> "Fingerprint":
        return Fingerprint({row: self.cases[row] for row in rows})

    def kind(self, column: str) -> Kind:
        return most_common(case.signatures[column].stats.kind for case in self._having(column))

    def is_colour(self, column: str) -> bool:
        return bool(np.mean([case.signatures[column].stats.in_colour for case in self._having(column)]) > 0.5)

    def evidence(self, column: str) -> list[Evidence]:
        return [case.evidence[column] for case in self._having(column)]

    def _having(self, column: str) -> list[CaseFingerprint]:
        return [case for case in self.cases.values() if column in case.signatures]

    @property
    def plane(self) -> int | None:
        return most_common(case.plane for case in self.cases.values())

    @property
    def masks(self) -> list[MaskFingerprint]:
        return [case.mask for case in self.cases.values() if case.mask]

    def median_spacing(self, plane: int | None) -> tuple[float, float] | None:
        """Give the median spacing between slices and between pixels, or None if any scan's is unknown."""
        voxel = np.median([case.regions[plane].voxel for case in self.cases.values()], axis=0)
        return (float(voxel[0]), float(voxel[1:].min())) if all(each.in_mm for each in self.cases.values()) else None

    def median_shape(self, plane: int | None, spacing: tuple[float, float] | None) -> np.ndarray:
        """Give the median slices, rows and columns at this spacing or, with none, as the scans are stored."""
        regions = [case.regions[plane] for case in self.cases.values()]
        voxels = [np.array(spacing)[[0, 1, 1]] if spacing else region.voxel for region in regions]
        return np.median([region.extent / voxel for region, voxel in zip(regions, voxels, strict=True)], axis=0)

    def thin_masks(self) -> tuple[int, int, int]:
        """Give the RAS axis along which most masks are one slice thick, how many are, and how many masks there are."""
        masks = [mask.drawn for mask in self.masks if mask.centroids and mask.drawn]
        thin = {axis: sum(not (drawn[axis][1:] & drawn[axis][:-1]).any() for drawn in masks) for axis in (2, 1, 0)}
        plane = max(thin, key=thin.__getitem__)
        return plane, thin[plane], len(masks)

    def thin_mask_warning(self) -> str | None:
        """Say how many masks are one slice thick, if so many are that the other slices may not have been drawn."""
        _, thin, count = self.thin_masks()
        return f"{thin} of {count} masks are one slice thick." if count and thin >= THIN_SHARE * count else None

    def notes(self, title: str = "the cases") -> list[str]:
        """Say what the report must mention about missing patient ids and voxel sizes."""
        notes = []
        if unnamed := sum(not Case(row, each.signatures).id_source for row, each in self.cases.items()):
            notes.append(f"{unnamed} of {title} have no patient id, so each counts as a patient of its own.")
        if unknown := sum(case.crop.is_volume and not case.in_mm for case in self.cases.values()):
            notes.append(f"{unknown} of {title} have no voxel size in their headers, so sizes are in voxels.")
        return notes


def most_common(values: Iterable[Value]) -> Value:
    return Counter(values).most_common(1)[0][0]
