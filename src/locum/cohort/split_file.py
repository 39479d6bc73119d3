"""Reads the folds of a cross-validation from nnU-Net's splits_final.json."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from locum.cohort.patients import Case, Patients
from locum.errors import InputError, Problems, quoted_list

OWN_FOLDS = "or give --folds in its place"


def read_split_file(path: Path) -> list[tuple[set[str], set[str]]]:
    """Give the names of each fold's training cases and validation cases."""
    try:
        folds = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Correct it, or its path.") from error

    def is_names(names: object) -> bool:
        return isinstance(names, list) and all(isinstance(name, str) for name in names)

    if not isinstance(folds, list) or not all(
        isinstance(fold, dict) and is_names(fold.get("train")) and is_names(fold.get("val")) for fold in folds
    ):
        raise InputError(f'{path} is not like nnU-Net\'s: a list of {{"train": [names], "val": [names]}}. Correct it.')
    if len(folds) < 2:
        raise InputError(f"{path} has {len(folds)} fold(s), and cross-validation needs two. Add some, {OWN_FOLDS}.")
    return [(set(fold["train"]), set(fold["val"])) for fold in folds]


def folds_from_file(
    path: Path, tested: Sequence[Case], others: Iterable[Case], patients: Patients
) -> tuple[int, dict[int, int]]:
    """Give the number of folds, and the fold of each patient whom the file names. A leak between folds is refused.

    Args:
        tested: The cases that must each be in the validation set of one fold, and the training set of the rest.
        others: Further cases of the same table, which the file may name.
    """
    folds, problems = read_split_file(path), Problems()
    names, fold_of = {case.row.case for case in tested}, dict[str, int]()
    for number, (train, val) in enumerate(folds):
        if both := sorted(train & val):
            problems.add(f"{path}: fold {number} both trains and validates on {quoted_list(both)}. Correct it.")
        if again := sorted(name for name in val if fold_of.setdefault(name, number) != number):
            problems.add(
                f"{path}: fold {number} validates on {quoted_list(again)}, as an earlier one does. Correct it."
            )
    if absent := sorted(names - fold_of.keys()):
        problems.add(
            f"{path}: no fold validates on {quoted_list(absent)}. Name every case as the table does, {OWN_FOLDS}."
        )
    problems.raise_any()

    for number, (train, val) in enumerate(folds):
        if not names & val:
            problems.add(f"{path}: fold {number} validates on no case of this study. Remove it, {OWN_FOLDS}.")
        if unused := sorted(names - train - val):
            problems.add(
                f"{path}: fold {number} leaves out {quoted_list(unused)}, but Locum trains on every case that a fold"
                f" does not test. Add them to its 'train', {OWN_FOLDS}."
            )
    first: dict[int, Case] = {}
    for case in (case for case in (*tested, *others) if case.row.case in fold_of):
        other = first.setdefault(patients.of[case], case).row.case
        if fold_of[other] != fold_of[case.row.case]:
            problems.add(
                f"{case.row.place()} is in fold {fold_of[case.row.case]} of {path}, but the same patient or image is in"
                f" fold {fold_of[other]}, as case {other}. That is a leak. Put both in one fold, {OWN_FOLDS}."
            )
    problems.raise_any()
    return len(folds), {patient: fold_of[case.row.case] for patient, case in first.items()}
