"""Cases, and the patients that they belong to."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from locum.cohort.copies import same_images
from locum.cohort.table import Row, normalised_value
from locum.images.signature import Signature


class Stratum(NamedTuple):
    """A group of cases that is spread evenly over the folds, and counted in the report."""

    rank: int
    name: str


@dataclass(frozen=True, eq=False)
class Case:
    """A row whose scans were read and found usable."""

    row: Row
    signatures: Mapping[str, Signature]  # By column.
    stratum: Stratum = Stratum(0, "cases")  # noqa: RUF009
    has_reference: bool = True  # Without a reference, such as a label or a mask, a case cannot be scored.
    label: int | None = None  # The number of its class, in classification.


@dataclass(frozen=True)
class Patients:
    """Which person each case belongs to."""

    of: dict[Case, int]
    copies: list[tuple[Row, Row]]  # Pairs that show the same image under different patient ids.


def patient_weights(cases: Sequence[Case]) -> np.ndarray:
    """Weight the cases so that each patient counts once, however many cases they have."""
    patients = [normalised_value(case.row.patient) for case in cases]
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])


def link_patients(cases: Sequence[Case], *, ids_span_tables: bool = True) -> Patients:
    """Number the patients in order of appearance. Cases with one id, or with the same image, are one patient."""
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
