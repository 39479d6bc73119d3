"""Finds the cases that are one person: by patient id, and by showing the same image."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from locum.cohort.copies import same_images
from locum.cohort.table import Row, normalised_value
from locum.images.signature import Signature


@dataclass(frozen=True, eq=False)
class Case:
    """A row whose scans were read and found usable."""

    row: Row
    signatures: Mapping[str, Signature]  # By column.
    stratum: int | None  # What folds are balanced on, such as the class. None: it has no answer to be scored on.


@dataclass(frozen=True)
class Patients:
    of: dict[Case, int]
    copies: list[tuple[Row, Row]]  # Pairs that show the same image under different patient ids.


def patient_weights(cases: Sequence[Case]) -> np.ndarray:
    """So that each patient counts once, however many cases they have."""
    patients = [normalised_value(case.row.patient) for case in cases]
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])


def link_patients(cases: Sequence[Case], *, ids_span_tables: bool = True) -> Patients:
    """Numbers the people behind the cases, in order of appearance."""
    people = DisjointSet(range(len(cases)))
    first_with_id: dict[Hashable, int] = {}
    for index, case in enumerate(cases):
        identity = (normalised_value(case.row.patient), None if ids_span_tables else case.row.table)
        people.merge(first_with_id.setdefault(identity, index), index)
    owners = [index for index, case in enumerate(cases) for _ in case.signatures]
    same = same_images([signature for case in cases for signature in case.signatures.values()])
    pairs = sorted((owners[one], owners[other]) for one, other in same)
    copies = [(cases[one].row, cases[other].row) for one, other in pairs if people.merge(one, other)]
    numbers: dict[int, int] = {}
    return Patients({case: numbers.setdefault(people[index], len(numbers)) for index, case in enumerate(cases)}, copies)
