"""Sorts the rows of a classification study into cohorts, and preprocesses them for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from locum.cohort.cache import SCANS, Arrays
from locum.cohort.patients import Case, Stratum
from locum.cohort.table import LeftOut, Row, Table, normalised_name, normalised_value, read_table
from locum.errors import InputError, Problems, quoted_list
from locum.preprocessing.fingerprint import Fingerprint
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.plan import Preprocessing
from locum.preprocessing.resampling import preprocess
from locum.progress import Progress
from locum.tasks.classify.config import ClassifySettings
from locum.tasks.classify.labels import class_numbers, find_classes, map_teacher_classes, scarce_classes
from locum.tasks.contract import Dataset, SavedModel
from locum.tasks.tables import CompleteRows, read_complete_rows

# The cohorts, by the names that the report gives them.
LABELLED, TEACHER, PSEUDO_LABELLED, PRETRAINING = "labelled", "teacher", "labelled by the teacher", "pre-training"


@dataclass(frozen=True, kw_only=True)
class ClassifyData(Dataset):
    classes: list[str]
    columns: Columns
    teacher_columns: Columns
    teacher_fingerprint: Fingerprint | None
    unlabelled: Fingerprint | None  # Of the separate table for pre-training.
    partners: Mapping[Case, Case]  # If the teacher is paired, its scans of the same row.
    saved_teacher: SavedModel | None
    teacher_class_order: Sequence[int]  # The saved teacher's number for each of this study's classes.


def read_data(
    settings: ClassifySettings, saved: SavedModel | None, problems: Problems, progress: Progress
) -> ClassifyData:
    """Read and check the tables, and sort their rows into cohorts. It goes on past faults, to report them together."""

    def opened(path: Path | None) -> Table | None:
        with problems.collecting():
            return read_table(path, problems) if path else None
        return None

    def read(title: str, table: Table | None, columns: Columns, required: Sequence[str]) -> CompleteRows | None:
        if not (table and columns.scans):
            return None
        return read_complete_rows(title, table, columns, required, problems, progress)

    columns = Columns(tuple(settings.inputs), roi=settings.roi, centre=settings.centre)
    crop = saved.config if saved else columns if shares_crop(settings) else None
    roi, centre = (crop.roi, crop.centre) if crop else (settings.teacher_roi, settings.teacher_centre)
    theirs = Columns(tuple(settings.teacher_inputs), roi=roi, centre=centre)
    if table := opened(settings.table):
        problems.add(*table.missing(settings.subgroups))
    teacher_table = opened(settings.teacher_cases) if settings.teacher_cases else table
    student = read("the cases", table, columns, columns.crop_columns)
    teacher = read("the teacher's cases", teacher_table, theirs, theirs.crop_columns)
    extra = read("the unlabelled cases", opened(settings.unlabelled), columns, [])
    classes, labels, teacher_labels, class_order = _read_labels(settings, student, teacher, saved, problems)
    problems.raise_any()
    assert student

    def cases_of(side: CompleteRows | None, numbers: Mapping[Row, int]) -> dict[Row, Case]:
        unlabelled = (
            {row: Case(row, each.signatures, has_reference=False) for row, each in side.fingerprint.cases.items()}
            if side
            else {}
        )
        return {
            row: with_label(case, numbers[row], classes) if row in numbers else case for row, case in unlabelled.items()
        }

    cases, teachers = cases_of(student, labels), cases_of(teacher, teacher_labels)
    partners = {cases[row]: case for row, case in teachers.items() if row in cases}
    cohorts = {LABELLED: [case for case in cases.values() if case.has_reference]}
    cohorts[PRETRAINING] = [case for case in cases.values() if not (extra and case.has_reference)]
    cohorts[PRETRAINING] += cases_of(extra, {}).values()
    if teacher:
        cohorts[TEACHER] = [case for case in teachers.values() if case.has_reference]
        cohorts[PSEUDO_LABELLED] = [case for pair in partners.items() if not pair[0].has_reference for case in pair]
    sides = [side for side in (student, teacher, extra) if side]
    labelled = teacher_labels | cases
    left_out = [LeftOut(row, "the teacher's cases", "no label") for row in teachers if row not in labelled]
    return ClassifyData(
        cohorts=cohorts,
        fingerprint=student.fingerprint.only(labels),
        left_out=[*left_out, *(each for side in sides for each in side.left_out)],
        notes=[note for side in sides for note in side.fingerprint.notes(side.title)],
        mask_columns=[columns.roi, theirs.roi],
        text_columns=[columns.centre, theirs.centre],
        classes=classes,
        columns=columns,
        teacher_columns=theirs,
        teacher_fingerprint=teacher.fingerprint.only(teacher_labels) if teacher else None,
        unlabelled=extra.fingerprint if extra else None,
        partners=partners,
        saved_teacher=saved,
        teacher_class_order=class_order,
    )


def shares_crop(settings: ClassifySettings) -> bool:
    """Say whether the teacher takes the student's crop. It does if it is paired, reads that scan, and has no crop."""
    overlaps = normalised_name(settings.inputs[0]) in map(normalised_name, settings.teacher_inputs)
    has_own_crop = settings.teacher_roi or settings.teacher_box or settings.teacher_centre
    return overlaps and not (settings.teacher_cases or has_own_crop)


def with_label(case: Case, label: int, classes: Sequence[str]) -> Case:
    return replace(case, stratum=Stratum(label, classes[label]), has_reference=True, label=label)


def _read_labels(
    settings: ClassifySettings,
    student: CompleteRows | None,
    teacher: CompleteRows | None,
    saved: SavedModel | None,
    problems: Problems,
) -> tuple[list[str], dict[Row, int], dict[Row, int], list[int]]:
    """Give the classes, the student's and the teacher's labels by row, and a saved teacher's class order."""
    classes, labels, teacher_labels, order = list[str](), dict[Row, int](), dict[Row, int](), list[int]()

    def has(side: CompleteRows, column: str) -> bool:
        problems.add(*side.table.missing([column]))
        return side.table.has(column)

    def numbered(side: CompleteRows, column: str, numbers: Mapping[str, int]) -> dict[Row, int]:
        found = {row: numbers[value] for row in side.rows if (value := normalised_value(row[column])) in numbers}
        for row in (row for row in side.rows if row[column] and row not in found):
            problems.add(f"{row.place(column)}: no case with the student's scans is '{row[column]}'. Correct it.")
        problems.add(*scarce_classes(side.table, found, classes, 2 if settings.has_own_folds else settings.folds))
        return found

    if student and has(student, settings.label):
        with problems.collecting():
            classes = find_classes(student.table, student.rows, settings.label, settings.positive)
            labels = numbered(student, settings.label, class_numbers(classes))
    if teacher and has(teacher, column := settings.teacher_label or settings.label):
        with problems.collecting():
            numbers = class_numbers(classes)
            if settings.teacher_cases:
                numbers = map_teacher_classes(teacher.table, teacher.rows, column, settings, classes or None)
            teacher_labels = numbered(teacher, column, numbers) if classes else {}
            if classes and saved:  # A study's teacher arm is saved with the classes of that study's student.
                order = _class_order(
                    saved.config.classes, class_numbers(classes) if saved.arm == "teacher" else numbers
                )
    return classes, labels, teacher_labels, order


def _class_order(saved_classes: Sequence[str], numbers: Mapping[str, int]) -> list[int]:
    meant = [numbers.get(normalised_value(name), -1) for name in saved_classes]
    if sorted(meant) != sorted(set(numbers.values())):
        raise InputError(
            f"--teacher-model knows the classes {quoted_list(saved_classes)}, and needs to know {quoted_list(numbers)}."
            " Rename them in the table."
        )
    return np.argsort(meant).tolist()


def training_arrays(row: Row, columns: Columns, plan: Preprocessing) -> Arrays:
    """Give a case on the plan's grid."""
    return {SCANS: preprocess(load_as_planned(row, columns, plan), plan)[0]}
