"""Sorts a table's rows into the scans that have healthy slices to learn from, and those that can be scored."""

from dataclasses import dataclass

from locum.cohort.patients import Case
from locum.cohort.preparation import Preparation
from locum.cohort.scans import survey_rows
from locum.cohort.survey import Surveyed, look_at, plan_preparation, require_one_kind, survey_notes, thin_masks
from locum.cohort.table import LeftOut, Row, Table, normalised_value, read_table, rows_with_cells
from locum.errors import InputError, Problems, quoted_list
from locum.images.registration import LEAST_SIDE
from locum.progress import Progress
from locum.tasks.anomaly.references import CONTRADICTION, marked_healthy
from locum.tasks.anomaly.settings import AnomalySettings

SCORED = "healthy or with a mask"
HEALTHY = "with healthy slices"


@dataclass
class Data:
    preparation: Preparation  # The target comes first.
    mask: str | None
    cohorts: dict[str, list[Case]]
    healthy_slices: int
    has_lesions: bool
    has_gpu: bool
    left_out: list[LeftOut]
    notes: list[str]


def read_data(settings: AnomalySettings, problems: Problems, progress: Progress) -> Data:
    table, columns = read_table(settings.table, problems), [settings.target, *settings.inputs]
    mask, needed = _mask_column(settings, table), [*columns, *filter(None, [settings.roi])]
    if missing := table.missing(filter(None, [*needed, mask, settings.healthy, *settings.subgroups])):
        raise InputError(*problems.found, *missing)
    rows, left_out = rows_with_cells(table.rows, needed, "the cases")
    says: dict[Row, bool | None] = dict.fromkeys(rows)
    for row in rows:
        with problems.collecting():
            says[row] = marked_healthy(row, settings.healthy)
    known = dict.fromkeys(row for row in rows if says[row] or (mask and row[mask]))
    left_out += [LeftOut(row, "the cases", "no mask, and not marked healthy") for row in rows if row not in known]

    def look(row: Row) -> Surveyed:
        found = look_at(row, columns, mask, settings.roi)
        if says[row] and found.values:
            raise InputError(f"{row.place(mask)}: {CONTRADICTION}")
        return found

    surveyed = survey_rows("Reading the cases", list(known), look, problems, progress)
    require_one_kind(surveyed, problems)
    problems.raise_any()
    if not surveyed:
        raise InputError(
            f"{table.path} has no row with all of {quoted_list(needed)}, and a mask or a mark as healthy. Fill them in."
        )
    found = list(surveyed.values())
    if not settings.mask_slices and (thin := thin_masks(found)):
        raise InputError(
            f"{thin} masks are one slice thick. An empty slice counts as healthy, so a mask must hold whole lesions."
            " If these do, give --mask-slices all. If not, leave out --mask and mark healthy scans with --healthy."
        )

    notes = survey_notes(surveyed)
    registers = _registers(settings, found, notes)
    preparation, _ = plan_preparation(found, columns, None, register=registers, keep_surround=settings.keep_surround)
    for each in preparation.inputs:
        each.channels = 1
    cases = [Case(row, each.signatures, int(not each.values)) for row, each in surveyed.items()]
    slices = {case: _healthy_slices(surveyed[case.row], says[case.row], preparation.plane) for case in cases}
    unused = [case.row for case in cases if not slices[case]]
    if len(unused) == len(cases):
        raise InputError(
            f"No scan has a healthy slice to learn from: see the cases {quoted_list(row.case for row in unused)}. Add scans"
            " that are marked with --healthy, or whose masks have empty slices."
        )
    left_out += [LeftOut(row, "training", "no healthy slice") for row in unused]
    has_lesions = any(each.values for each in found)
    if not has_lesions:
        notes.append("No mask shows a lesion, so thresholds come from false positives on healthy scans alone.")
    if not mask and table.has("mask") and "mask" not in map(normalised_value, needed):
        notes.append("The column 'mask' was not used. If it holds lesion masks, give --mask mask.")
    cohorts = {SCORED: cases, HEALTHY: [case for case in cases if slices[case]]}
    has_gpu = settings.plan_for == "gpu"
    return Data(preparation, mask, cohorts, sum(slices.values()), has_lesions, has_gpu, left_out, notes)


def _mask_column(settings: AnomalySettings, table: Table) -> str | None:
    if settings.mask or settings.healthy:
        return settings.mask
    if table.has("mask") and normalised_value(settings.roi or "") != "mask":
        return "mask"
    raise InputError("Say which data are healthy: --healthy COLUMN for whole scans, --mask COLUMN for slices, or both.")


def _registers(settings: AnomalySettings, surveyed: list[Surveyed], notes: list[str]) -> bool:
    if settings.register_scans is not None:
        return settings.register_scans
    shapes = (scan.stats.shape for found in surveyed for scan in found.signatures.values())
    if surveyed[0].kind == "volume" and min(map(min, shapes)) >= LEAST_SIDE:
        return True
    notes.append(f"Scans were not registered, since that needs volumes of {LEAST_SIDE} slices or more.")
    return False


def _healthy_slices(found: Surveyed, says_healthy: bool | None, plane: int | None) -> int:
    """A scan that is marked as not healthy, though its mask is empty, has a fault that the mask does not place."""
    region = found.regions[plane]
    slices = round(region.extent[0] / region.voxel[0])
    if not found.values:
        return 0 if says_healthy is False else slices
    return max(0, slices - int(found.drawn[plane].sum())) if found.drawn and plane is not None else 0
