"""Deals patients into stratified folds."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from locum.cohort.patients import Case, Patients


def assign_folds(
    cohorts: Iterable[Sequence[Case]], patients: Patients, folds: int, random: np.random.Generator
) -> dict[int, int]:
    """The fold of each patient who can be scored.

    Each cohort is stratified in turn, and a patient who is in several keeps one fold. scikit-learn's splitters
    can't take such prior placements, nor promise a rare class a patient in every fold.
    """
    fold_of: dict[int, int] = {}
    for cohort in cohorts:
        members: dict[int, set[int]] = {}
        for case in cohort:
            if case.stratum is not None:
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
