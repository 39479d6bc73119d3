"""Sorts the rows of a study's tables into the cohorts that its stages read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import LeftOut, Row, Table, normalised_name, normalised_value, read_table, rows_with_cells
from locum.errors import Problems
from locum.progress import Progress
from locum.tasks.classify.labels import class_numbers, find_classes, map_teacher_classes, scarce_classes
from locum.tasks.classify.preparation import Crop, Preparation
from locum.tasks.classify.presets import PRESETS
from locum.tasks.classify.settings import ClassifySettings
from locum.tasks.classify.survey import Surveyed, plan_preparation, survey
from locum.tasks.classify.teachers import TrainedTeacher

LABELLED = "labelled"
TEACHER = "teacher"
TAUGHT = "labelled by the teacher"
PRETRAINING = "pre-training"


@dataclass
class Data:
    classes: list[str]
    student: Preparation
    teacher: Preparation | None = None
    trained_teacher: TrainedTeacher | None = None
    cohorts: dict[str, list[Case]] = field(default_factory=dict)
    partners: dict[Case, Case] = field(default_factory=dict)  # The teacher's scans of the same row, if paired.
    uncropped: set[Case] = field(default_factory=set)  # Pre-trained on in random crops, at the preset's spacing.
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _Side:
    """One table's rows that have all the scans of one network."""

    title: str
    table: Table
    rows: list[Row]
    lacking: list[LeftOut]
    surveyed: dict[Row, Surveyed]
    labels: dict[Row, int] = field(default_factory=dict)

    def cases(self) -> dict[Row, Case]:
        return {row: Case(row, found.signatures, self.labels.get(row)) for row, found in self.surveyed.items()}


class _Reader:
    """Goes on past every fault for as long as anything is left to check."""

    def __init__(self, settings: ClassifySettings, problems: Problems, progress: Progress) -> None:
        self.settings, self.problems, self.progress = settings, problems, progress

    def table(self, path: Path | None) -> Table | None:
        with self.problems.collecting():
            return read_table(path, self.problems) if path else None
        return None

    def side(self, title: str, table: Table | None, columns: list[str], crop: Crop, *, cropped: bool) -> _Side | None:
        if table is None or not columns:
            return None
        required = columns + (crop.columns if cropped else [])
        self.problems.add(*table.missing(required))
        required = [column for column in required if table.has(column)]
        rows, lacking = rows_with_cells(table.rows, required, title)
        if not rows:
            self.problems.add(table.no_row_with(required))
        present = [column for column in columns if table.has(column)]
        surveyed = survey(f"Reading {title}", rows if present else [], present, crop, self.problems, self.progress)
        return _Side(title, table, rows, lacking, surveyed)

    def has_labels(self, side: _Side, column: str) -> bool:
        self.problems.add(*side.table.missing([column]))
        return side.table.has(column)

    def label(self, side: _Side, column: str, numbers: Mapping[str, int], classes: Sequence[str]) -> None:
        for row in side.rows:
            if normalised_value(row[column]) in numbers:
                side.labels[row] = numbers[normalised_value(row[column])]
            elif row[column]:
                self.problems.add(
                    f"{row.place(column)}: no case with the student's scans is '{row[column]}'. Correct it."
                )
        folds = 2 if self.settings.split_by else self.settings.folds
        self.problems.add(*scarce_classes(side.table, side.labels, classes, folds))

    def classes(self, student: _Side | None, teacher: _Side | None, trained: TrainedTeacher | None) -> list[str]:
        settings, classes = self.settings, None
        if student and self.has_labels(student, settings.label):
            with self.problems.collecting():
                classes = find_classes(student.table, student.rows, settings.label, settings.positive)
                self.label(student, settings.label, class_numbers(classes), classes)
        column = settings.teacher_label or settings.label
        if teacher and self.has_labels(teacher, column):
            with self.problems.collecting():
                if settings.teacher_cases:
                    numbers = map_teacher_classes(teacher.table, teacher.rows, column, settings, classes)
                else:
                    numbers = class_numbers(classes or [])
                if classes:
                    self.label(teacher, column, numbers, classes)
                if classes and trained:
                    trained.match_classes(class_numbers(classes), numbers)
        return classes or []


def read_data(settings: ClassifySettings, problems: Problems, progress: Progress) -> Data:
    reader = _Reader(settings, problems, progress)
    crop, teacher_crop = _crops(settings)
    trained = TrainedTeacher.of(settings.teacher_model, settings.teacher_inputs) if settings.teacher_model else None
    teacher_crop = trained.described.preparation.crop if trained else teacher_crop
    table = reader.table(settings.table)
    if table:
        problems.add(*table.missing(settings.subgroups))
    teacher_table = reader.table(settings.teacher_cases) if settings.teacher_cases else table
    student = reader.side("the cases", table, settings.inputs, crop, cropped=True)
    teacher = reader.side("the teacher's cases", teacher_table, settings.teacher_inputs, teacher_crop, cropped=True)
    extra = reader.side("the unlabelled cases", reader.table(settings.unlabelled), settings.inputs, crop, cropped=False)
    classes = reader.classes(student, teacher, trained)
    problems.raise_any()
    assert student

    preset = PRESETS[settings.preset]
    clahe = preset.clahe if settings.clahe is None else settings.clahe

    def plan(side: _Side, columns: list[str], crop: Crop, size: tuple[int, int, int] | None) -> Preparation:
        return plan_preparation([side.surveyed[row] for row in side.labels], columns, crop, preset.grids, size, clahe)

    data = Data(classes, plan(student, settings.inputs, crop, settings.size))
    cases = student.cases()
    data.cohorts[LABELLED] = [case for case in cases.values() if case.stratum is not None]
    data.cohorts[PRETRAINING] = [case for case in cases.values() if not extra or case.stratum is None]
    if trained:
        data.teacher, data.trained_teacher = trained.described.preparation, trained
    if teacher:
        data.teacher = data.teacher or plan(teacher, settings.teacher_inputs, teacher_crop, settings.teacher_size)
        _add_teacher(data, teacher, cases)
    if extra:
        _add_unlabelled(data, extra, preset.pretraining_spacing)
    for side in filter(None, (student, teacher, extra)):
        data.left_out += side.lacking
        if unnamed := sum(not row["patient"] for row in side.rows):
            data.notes.append(f"{unnamed} of {side.title} have no patient id, so each counts as a patient of its own.")
    return data


def _crops(settings: ClassifySettings) -> tuple[Crop, Crop]:
    """A paired teacher that also reads the student's scans looks at the same region, unless it has its own."""
    sector = not settings.keep_surround
    crop = Crop(roi=settings.roi, box=settings.box, centre=settings.centre, sector=sector)
    own = Crop(roi=settings.teacher_roi, box=settings.teacher_box, centre=settings.teacher_centre, sector=sector)
    overlaps = not settings.teacher_cases and normalised_name(settings.inputs[0]) in map(
        normalised_name, settings.teacher_inputs
    )
    return crop, crop if overlaps and own == Crop(sector=sector) else own


def _add_teacher(data: Data, side: _Side, students: Mapping[Row, Case]) -> None:
    cases = side.cases()
    data.partners = {students[row]: case for row, case in cases.items() if row in students}
    data.cohorts[TEACHER] = [case for case in cases.values() if case.stratum is not None]
    data.cohorts[TAUGHT] = [case for pair in data.partners.items() if pair[0].stratum is None for case in pair]
    data.left_out += [
        LeftOut(row, side.title, "no label")
        for row, case in cases.items()
        if case.stratum is None and row not in students
    ]


def _add_unlabelled(data: Data, side: _Side, spacing: float | None) -> None:
    as_whole_volumes = spacing and data.student.inputs[data.student.lead].kind == "volume"
    for row, case in side.cases().items():
        if spacing and as_whole_volumes:
            if (np.rint(side.surveyed[row].whole_extent / spacing) <= data.student.shape).any():
                data.left_out.append(LeftOut(row, side.title, f"no larger than the grid at {spacing:g} mm"))
                continue
            data.uncropped.add(case)
        data.cohorts[PRETRAINING].append(case)
