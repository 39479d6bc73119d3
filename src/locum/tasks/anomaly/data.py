"""Sorts the rows of an anomaly study into cohorts, and draws training patches from their healthy slices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.cache import SCANS, Arrays, Cache
from locum.cohort.patients import Case, Stratum, link_patients
from locum.cohort.table import LeftOut, Row, normalised_name, normalised_value, read_table, rows_with_cells
from locum.errors import InputError, Problems, quoted_list
from locum.images.geometry import crop_or_pad
from locum.images.patches import round_up_side
from locum.preprocessing.fingerprint import CaseFingerprint, Fingerprint
from locum.preprocessing.loading import Columns
from locum.preprocessing.plan import Preprocessing
from locum.progress import Progress
from locum.tasks.anomaly.config import AnomalyPlan, AnomalySettings, SearchRegion
from locum.tasks.anomaly.region import load_cropped
from locum.tasks.contract import Dataset

SCORED, HEALTHY = "healthy or with a mask", "with healthy slices"  # The cohorts that are scored, and trained on.
WITH_LESION, NO_LESION = Stratum(0, "with a lesion"), Stratum(1, "healthy")
HEALTHY_MARKS = ("yes", "y", "1", "true", "x", "healthy", "normal")
OTHER_MARKS = ("no", "n", "0", "false", "unhealthy", "abnormal")
UNKNOWN_MARKS = ("", "unknown", "na", "n/a", "nan", "?", "-")
CONTRADICTION = "the scan is marked healthy, but its mask has a lesion. Correct one."


@dataclass(frozen=True, kw_only=True)
class AnomalyData(Dataset):
    mask: str | None  # The column of lesion masks, if the study uses one.
    healthy_slices: int
    has_lesions: bool


def read_data(settings: AnomalySettings, teacher: None, problems: Problems, progress: Progress) -> AnomalyData:
    """Read and check the table, and find the cases that can be scored and those that have healthy slices."""
    table, scans, mask = read_table(settings.table, problems), (settings.target, *settings.inputs), settings.mask
    needed = [*scans, *filter(None, [settings.roi])]
    has_spare_masks = table.has("mask") and "mask" not in map(normalised_name, needed)
    if not mask and not settings.healthy and not (mask := "mask" if has_spare_masks else None):
        raise InputError("Say which data are healthy: --healthy COLUMN for scans, --mask COLUMN for slices, or both.")
    if missing := table.missing(filter(None, [*needed, mask, settings.healthy, *settings.subgroups])):
        raise InputError(*problems.found, *missing)
    rows, left_out = rows_with_cells(table.rows, needed, "the cases")
    marks: dict[Row, bool | None] = dict.fromkeys(rows)
    for row in rows:
        with problems.collecting():
            marks[row] = marked_healthy(row, settings.healthy)
    known = dict.fromkeys(row for row in rows if marks[row] or (mask and row[mask]))
    left_out += [LeftOut(row, "the cases", "no mask, and not marked healthy") for row in rows if row not in known]
    columns = Columns(scans, mask, settings.roi, voxelwise=True)
    fingerprint = Fingerprint.measure("the cases", list(known), columns, problems, progress)
    measured = fingerprint.cases
    problems.add(*(f"{row.place(mask)}: {CONTRADICTION}" for row in measured if marks[row] and measured[row].labels))
    problems.raise_any()
    if not measured:
        raise InputError(f"{table.path} has no row with {quoted_list(needed)}, and a mask or a healthy mark. Add some.")
    if not settings.mask_slices and (warning := fingerprint.thin_mask_warning()):
        raise InputError(
            f"{warning} An empty slice counts as healthy, so a mask must hold whole lesions. If these do, give"
            " --mask-slices all. If not, leave out --mask and mark healthy scans with --healthy."
        )

    cases = [Case(row, each.signatures, WITH_LESION if each.labels else NO_LESION) for row, each in measured.items()]
    plane, has_lesions = fingerprint.plane, any(each.labels for each in measured.values())
    slices = {row: _count_healthy_slices(each, marks[row], plane) for row, each in measured.items()}
    if not any(slices.values()):
        raise InputError(
            f"No scan has a healthy slice to learn from: see the cases {quoted_list(row.case for row in slices)}. Add"
            " scans that are marked with --healthy, or whose masks have empty slices."
        )
    notes = fingerprint.notes()
    if not has_lesions:
        notes.append("No mask shows a lesion, so thresholds come from false positives on healthy scans alone.")
    if all(each.labels for each in measured.values()):
        notes.append("No healthy case was tested. How often one gets a finding is unknown.")
    if not mask and has_spare_masks:
        notes.append("The column 'mask' was not used. If it holds lesion masks, give --mask mask.")
    return AnomalyData(
        cohorts={SCORED: cases, HEALTHY: [case for case in cases if slices[case.row]]},
        fingerprint=fingerprint,
        left_out=left_out + [LeftOut(row, "training", "no healthy slice") for row in slices if not slices[row]],
        notes=notes,
        mask_columns=[mask, settings.roi],
        mask=mask,
        healthy_slices=sum(slices.values()),
        has_lesions=has_lesions,
    )


def marked_healthy(row: Row, column: str | None) -> bool | None:
    """Read whether a row is marked as healthy, or give None if it does not say."""
    mark = normalised_value(row[column]) if column else ""
    if mark not in (*HEALTHY_MARKS, *OTHER_MARKS, *UNKNOWN_MARKS):
        raise InputError(f"{row.place(column)}: '{mark}' is not clear. Write yes or no, or leave it empty if unknown.")
    return None if mark in UNKNOWN_MARKS else mark in HEALTHY_MARKS


def _count_healthy_slices(case: CaseFingerprint, mark: bool | None, plane: int | None) -> int:
    """Count the slices with no lesion. A scan marked as not healthy whose mask is empty has none that are known."""
    slices = round(case.regions[plane].extent[0] / case.regions[plane].voxel[0])
    if not case.mask or not case.labels:
        return 0 if mark is False else slices
    return max(0, slices - int(case.mask.drawn[plane].sum())) if case.mask.drawn and plane is not None else 0


def training_arrays(row: Row, scans: Preprocessing, plan: SearchRegion, roi: str | None, mask: str | None) -> Arrays:
    """Give what the cache holds of a case. A mask leaves only `healthy_area`, which is 0 on a lesion's slices."""
    case = load_cropped(row, scans, plan, roi, mask)
    is_healthy = ~case.from_native(~case.native_healthy).any(axis=(1, 2))
    return {SCANS: case.scans, "region": case.region, "healthy_area": case.region.sum(axis=(1, 2)) * is_healthy}


def validation_split(cases: Sequence[Case], cache: Cache, share: float, seed: int) -> tuple[list[Case], list[Case]]:
    """Split the cases that have healthy slices by patient, into those to train on and a `share` for validation."""
    usable = [case for case in cases if cache.part("healthy_area")[case].any()]
    patient = link_patients(usable).of if usable else {}
    if (count := len(set(patient.values()))) < 2:
        lacking = [case.row.case for case in cases if case not in patient]
        raise InputError(
            f"Training needs healthy slices of two patients, and a fold has those of {count}"
            + (f": {quoted_list(lacking)} have none inside their regions" if lacking else "")
            + ". Add healthy scans, or raise --folds."
        )
    held = np.random.default_rng(seed).permutation(count)[: min(math.ceil(share * count), count - 1)]
    return [case for case in usable if patient[case] not in held], [case for case in usable if patient[case] in held]


class HealthyPatchSampler:
    """Draws patches of healthy slices with a margin, so that rotation and scaling find pixels at the corners."""

    def __init__(self, cases: Sequence[Case], cache: Cache, plan: AnomalyPlan) -> None:
        self._cache, self._context, self._side = cache, plan.network.context, plan.training.patch_side
        self._size = plan.augmentation.with_margin(self._side)
        self._areas = {case: np.array(cache.part("healthy_area")[case]) for case in cases}
        self._slices = [(case, index) for case, area in self._areas.items() for index in np.flatnonzero(area)]
        # An organ's small ends are healthy far more often, and crowd out its middle unless slices are drawn by area.
        weights = np.array([self._areas[case][index] / len(self._areas[case]) for case, index in self._slices])
        weights = weights if plan.training.by_area else np.ones(len(weights))
        self._probabilities = weights / weights.sum()

    def draw(self, random: np.random.Generator, batch_size: int) -> dict[str, np.ndarray]:
        """Give `scans` (batch × sequences × slices × rows × columns) and the middle slice's `region`."""
        scans, regions = [], []
        for number in random.choice(len(self._slices), batch_size, p=self._probabilities):
            case, index = self._slices[number]
            region, near = self._cache.part("region")[case][index : index + 1], self._near(case, index)
            spare = np.array(region.shape[1:]) - self._side
            start = np.where(spare < 0, spare // 2, random.integers(spare.clip(0) + 1)) - (self._size - self._side) // 2
            corner, shape = np.array([0, *start]), np.array([1, self._size, self._size])
            scans.append(crop_or_pad(self._cache[case][:, near], corner, shape * (len(near), 1, 1)))
            regions.append(crop_or_pad(region, corner, shape, outside=0))
        return {"scans": np.stack(scans), "region": np.stack(regions)}

    def whole_sources(self, batch_size: int) -> Iterator[np.ndarray]:
        """Yield every healthy slice once, padded as in prediction, as batch × sources × slices × rows × columns."""
        for case, area in self._areas.items():
            sources, healthy = self._cache[case][1:], np.flatnonzero(area)
            shape = np.array([2 * self._context + 1, *map(round_up_side, sources.shape[2:])])
            for start in range(0, len(healthy), batch_size):
                batch = np.stack([sources[:, self._near(case, index)] for index in healthy[start : start + batch_size]])
                yield crop_or_pad(batch, np.zeros(3, int), shape)

    def _near(self, case: Case, index: int) -> np.ndarray:
        """Give the indices of a slice and its neighbours. It stands in for any neighbour that has a lesion."""
        area = self._areas[case]
        near = (index + np.arange(-self._context, self._context + 1)).clip(0, len(area) - 1)
        return np.where(area[near] > 0, near, index)
