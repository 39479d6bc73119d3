"""Sorts the rows of a study's tables into the cohorts that its stages read and its arms are scored on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.scans import survey_rows
from locum.cohort.survey import Surveyed, find_drawn_plane, look_at, require_one_kind, survey_notes
from locum.cohort.table import LeftOut, Row, Table, normalised_name, normalised_value, read_table
from locum.errors import InputError, Problems, error_location
from locum.progress import Progress
from locum.tasks.segment.description import Description
from locum.tasks.segment.labels import Labels
from locum.tasks.segment.layout import Layout, as_the_teachers, plan_layout
from locum.tasks.segment.presets import PRESETS
from locum.tasks.segment.settings import SegmentSettings
from locum.training.weights import saved_description

SCORED = "with a mask"
TEACHER_SCORED = "with a mask and the teacher's scans"
LABELLED = "labelled"
TEACHER = "teacher"
PARTIAL = "teacher, lacking a scan"
TAUGHT = "labelled by the teacher"


@dataclass
class Data:
    layout: Layout  # Of every column that any network reads.
    labels: Labels
    cohorts: dict[str, list[Case]]
    combinations: dict[str, tuple[str, ...]]  # The optional inputs that each of these cohorts has.
    left_out: list[LeftOut]
    notes: list[str]
    trained_teacher: Description | None


def has_all(row: Row, columns: Iterable[str]) -> bool:
    return all(row[column] for column in columns)


def read_data(settings: SegmentSettings, problems: Problems, progress: Progress) -> Data:
    named = [*settings.inputs, *settings.optional_inputs, *settings.teacher_inputs]
    columns = list({normalised_name(column): column for column in reversed(named)}.values())
    columns.sort(key=named.index)
    surveyed: dict[Row, Surveyed] = {}
    left_out: list[LeftOut] = []

    def survey(title: str, table: Table, required: Sequence[str], mask: str | None) -> None:
        problems.add(*table.missing(required))
        reasons = {row: _why_unused(row, settings, mask) for row in table.rows}
        left_out.extend(LeftOut(row, title, reason) for row, reason in reasons.items() if reason)
        rows = [row for row in table.rows if not reasons[row] or table.missing(required)]
        rows = [row for row in rows if any(row[column] for column in columns)]
        surveyed.update(
            survey_rows(f"Reading {title}", rows, lambda row: look_at(row, columns, mask), problems, progress)
        )

    with problems.collecting():
        table = read_table(settings.table, problems)
        survey("the cases", table, [*columns, settings.mask, *settings.subgroups], settings.mask)
    if settings.unlabelled:
        with problems.collecting():
            required = [*settings.inputs, *settings.teacher_inputs]
            survey("the unlabelled cases", read_table(settings.unlabelled, problems), required, None)
    require_one_kind(surveyed, problems)
    problems.raise_any()

    cases = [
        Case(row, each.signatures, None if each.values is None else int(not each.values))
        for row, each in surveyed.items()
    ]
    cohorts = _cohorts(cases, settings)
    if empty := [column for column in columns if not any(row[column] for row in surveyed)]:
        raise InputError(f"{settings.table}: no usable row has a scan in column '{empty[0]}'. Fill it in.")
    found = list(surveyed.values())
    with error_location(f"{settings.table}, column '{settings.mask}'"):
        drawn_plane = find_drawn_plane(found, settings.mask_slices)
        labels = Labels.of((each.values for each in found if each.values is not None), drawn_plane)
    dimensions = settings.dimensions or PRESETS[settings.preset].dimensions
    has_gpu = settings.plan_for == "gpu"
    layout = plan_layout(found, columns, settings, dimensions, drawn_plane, has_gpu=has_gpu)
    teacher = Description(**saved_description(settings.teacher_model)) if settings.teacher_model else None
    if teacher:
        with error_location("--teacher-model"):
            layout = as_the_teachers(layout, labels, teacher, settings)
    data = Data(layout, labels, cohorts, {}, left_out, survey_notes(surveyed), teacher)
    if settings.keep_masks < 1:
        share = f"{settings.keep_masks:.0%}"
        data.notes.append(f"Training used the masks of only {share} of the patients. All were tested on.")
    _add_combinations(data, settings)
    return data


def _why_unused(row: Row, settings: SegmentSettings, mask: str | None) -> str | None:
    needed = [*settings.inputs]
    if mask and row[mask]:
        enough = any if PRESETS[settings.preset].partial_teaching else all
        if settings.teacher_inputs and enough(row[column] for column in settings.teacher_inputs):
            return None
    elif settings.teacher_inputs:
        needed += settings.teacher_inputs
    else:
        return "no mask, and no teacher to label it"
    empty = [column for column in needed if not row[column]]
    return f"{'' if mask and row[mask] else 'no mask, and '}nothing in column '{empty[0]}'" if empty else None


def _cohorts(cases: Sequence[Case], settings: SegmentSettings) -> dict[str, list[Case]]:
    masked = [case for case in cases if case.stratum is not None]
    kept = _with_kept_masks(masked, settings)

    def having(among: Iterable[Case], columns: Sequence[str]) -> list[Case]:
        if not (found := [case for case in among if has_all(case.row, columns)]):
            raise InputError(f"{settings.table} has no row with a mask and all of {', '.join(columns)}. Fill them in.")
        return found

    cohorts = {SCORED: having(masked, settings.inputs), LABELLED: having(kept, settings.inputs)}
    if theirs := settings.teacher_inputs:
        cohorts |= {TEACHER_SCORED: having(masked, theirs), TEACHER: having(kept, theirs)}
        partial = [case for case in kept if 0 < sum(bool(case.row[column]) for column in theirs) < len(theirs)]
        cohorts[PARTIAL] = partial if PRESETS[settings.preset].partial_teaching else []
        is_kept = set(kept).__contains__
        cohorts[TAUGHT] = [case for case in cases if not is_kept(case) and has_all(case.row, settings.inputs + theirs)]
    return cohorts


def kept_numbers(patients: int, share: float, seed: int) -> list[int]:
    """Whose masks are trained on, counting patients in the order of their ids."""
    return np.random.default_rng(seed).permutation(patients)[: max(2, round(share * patients))].tolist()


def _with_kept_masks(masked: Sequence[Case], settings: SegmentSettings) -> list[Case]:
    patients = sorted({normalised_value(case.row.patient) for case in masked})
    kept = {patients[number] for number in kept_numbers(len(patients), settings.keep_masks, settings.seed)}
    return [case for case in masked if normalised_value(case.row.patient) in kept]


def _add_combinations(data: Data, settings: SegmentSettings) -> None:
    optional = settings.optional_inputs
    for extras in (each for count in range(len(optional)) for each in combinations(optional, count + 1)):
        name = f"{SCORED} and {', '.join(extras)}"
        if cases := [case for case in data.cohorts[SCORED] if has_all(case.row, extras)]:
            data.cohorts[name], data.combinations[name] = cases, extras
        else:
            data.notes.append(f"No case with a mask has {' and '.join(extras)}, so that was not scored.")
