"""Assigns patients to stratified folds, or to those that a column names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from locum.cohort.patients import Case, Patients, Stratum
from locum.cohort.table import normalised_value
from locum.errors import Problems


def assign_folds(
    cohorts: Iterable[Sequence[Case]],
    patients: Patients,
    folds: int,
    random: np.random.Generator,
    placed: Mapping[int, int],
) -> dict[int, int]:
    """Give the fold of each patient who can be scored, or who is `placed` in one already.

    Each cohort is stratified in turn, and a patient who is in several keeps one fold. scikit-learn's splitters
    can't take such prior placements, nor promise a rare class a patient in every fold.
    """
    fold_of = dict(placed)
    for cohort in cohorts:
        members: dict[Stratum, set[int]] = {}
        for case in cohort:
            if case.has_reference:
                members.setdefault(case.stratum, set()).add(patients.of[case])
        everyone = set().union(*members.values())
        sizes = Counter(fold_of[patient] for patient in everyone if patient in fold_of)
        for _, stratum in sorted(members.items(), key=lambda item: (len(item[1]), item[0])):
            counts = Counter(fold_of[patient] for patient in stratum if patient in fold_of)
            for patient in random.permutation(sorted(stratum - fold_of.keys())):
                *_, fold = min((counts[fold], sizes[fold], fold) for fold in range(folds))
                fold_of[int(patient)] = fold
                counts[fold] += 1
                sizes[fold] += 1
    return fold_of


def folds_by(
    column: str, tested: Sequence[Case], everyone: Iterable[Case], patients: Patients
) -> tuple[list[str], dict[int, int]]:
    """Give the column's values among the tested cases, and the fold of each patient of any table who has one."""
    problems = Problems()
    empty = [case.row for case in tested if not case.row[column]]
    problems.add(*(f"{row.place(column)}: the cell is empty. Fill it in." for row in empty))
    written = {normalised_value(case.row[column]): case.row[column] for case in tested if case.row[column]}
    values = sorted(written, key=lambda value: re.sub(r"\d+", lambda digits: digits[0].zfill(20), value))
    if len(values) < 2:
        problems.add(f"{tested[0].row.table}: --split-by needs two values in column '{column}'. Choose another column.")
    first: dict[int, Case] = {}
    for case in (case for case in everyone if normalised_value(case.row[column]) in written):
        other = first.setdefault(patients.of[case], case).row
        if normalised_value(other[column]) != normalised_value(case.row[column]):
            problems.add(
                f"{case.row.place(column)}: this is '{case.row[column]}', but the same patient or image is"
                f" '{other[column]}' in {other.place()}. Give both one value, so that they share a fold."
            )
    problems.raise_any()
    placed = {patient: values.index(normalised_value(case.row[column])) for patient, case in first.items()}
    return [written[value] for value in values], placed
