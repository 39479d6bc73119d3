"""Finds a study's classes, and maps an unpaired teacher's classes to them."""

from collections.abc import Mapping, Sequence

from locum.cohort.table import Row, Table, normalised_value
from locum.errors import InputError, quoted_list
from locum.tasks.classify.config import ClassifySettings

PLAINLY_POSITIVE = {("0", "1"): "1", ("no", "yes"): "yes", ("false", "true"): "true"}


def spellings(rows: Sequence[Row], column: str) -> dict[str, str]:
    """Map each label's normalised form to its most common spelling."""
    written: dict[str, list[str]] = {}
    for row in rows:
        if row[column]:
            written.setdefault(normalised_value(row[column]), []).append(row[column])
    commonest = {key: max(sorted(set(forms)), key=forms.count) for key, forms in sorted(written.items())}
    return {key: key if key.isdigit() else form for key, form in commonest.items()}


def find_classes(table: Table, rows: Sequence[Row], column: str, positive: str | None) -> list[str]:
    """List the classes in order. Of two, the second is the positive one."""
    found = spellings(rows, column)
    place = f"{table.path}, column '{column}'"
    if len(found) < 2:
        held = f"only the class {quoted_list(found.values())}" if found else "no label"
        raise InputError(f"{place} has {held} on the rows that have scans. Classifying needs two classes or more.")
    if len(found) > 2:
        if positive:
            firsts = [next(row for row in rows if normalised_value(row[column]) == key) for key in found]
            seen = ", ".join(f"'{row[column]}' (first in row {row.number})" for row in firsts[:20])
            raise InputError(f"{place} has {len(found)} classes: {seen}. Correct them, or leave --positive out.")
        return list(found.values())
    key = normalised_value(positive) if positive else PLAINLY_POSITIVE.get((min(found), max(found)))
    if key not in found:
        raise InputError(f"{place} has the classes {quoted_list(found.values())}. Name the finding with --positive.")
    return [found[other] for other in found if other != key] + [found[key]]


def class_numbers(classes: Sequence[str]) -> dict[str, int]:
    return {normalised_value(name): number for number, name in enumerate(classes)}


def map_teacher_classes(
    table: Table, rows: Sequence[Row], column: str, settings: ClassifySettings, classes: Sequence[str] | None
) -> dict[str, int]:
    """Give the student's class for each of an unpaired teacher's. Equal names may mean opposites, so none is assumed.

    `classes` is None if the student's could not be read. Then only the teacher's side is checked.
    """
    found = spellings(rows, column)
    place = f"{table.path}, column '{column}' has the classes {quoted_list(found.values()) or '(none)'}"
    if settings.teacher_classes:
        meanings = {normalised_value(theirs): ours for theirs, ours in settings.teacher_classes.items()}
        if meanings.keys() != found.keys():
            mapped = quoted_list(settings.teacher_classes)
            raise InputError(f"{place}, but --teacher-classes maps {mapped}. Map each one.")
        if classes is None:
            return {}
        numbers = class_numbers(classes)
        if set(map(normalised_value, meanings.values())) != numbers.keys():
            mapped = quoted_list(meanings.values())
            raise InputError(f"--teacher-classes maps to {mapped}. Map to all of {quoted_list(classes)}.")
        return {theirs: numbers[normalised_value(ours)] for theirs, ours in meanings.items()}
    if len(found) != 2 or (classes and len(classes) != 2):
        raise InputError(f"{place}. Say which of the student's each means: --teacher-classes THEIRS=OURS,...")
    positive = normalised_value(settings.teacher_positive or "")
    if positive not in found:
        raise InputError(
            f"{place}. Name the one that means the student's positive class with --teacher-positive: equal names in two"
            " cohorts can mean opposites."
        )
    return {key: int(key == positive) for key in found}


def scarce_classes(table: Table, labels: Mapping[Row, int], classes: Sequence[str], folds: int) -> list[str]:
    """Give a problem for each class that cannot have a patient in every fold."""
    problems = []
    for number, name in enumerate(classes):
        rows = [row for row, label in labels.items() if label == number]
        patients = len({normalised_value(row.patient) for row in rows})
        if patients < folds:
            where = f" (rows {', '.join(str(row.number) for row in rows[:20])})" if rows else ""
            problems.append(
                f"{table.path}: the class '{name}' has {patients} patient(s){where}, fewer than the {folds} folds."
                " Lower --folds, add patients, or correct the label."
            )
    return problems
