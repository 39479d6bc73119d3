"""Finds the cases that are one person: by patient id, and by showing the same image."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from locum.cohort.table import Row, folded_value
from locum.images.signature import Signature

NEAR_COPY_DISTANCE = 0.03  # One minus the correlation of two sketches.
# Aligned scans and phantoms all look alike, so a copy must also be far nearer than the scan's other neighbours.
NEAR_COPY_RATIO = 0.2
NEIGHBOURS = 5


@dataclass(frozen=True, eq=False)
class Case:
    """A row whose scans were read and found usable."""

    row: Row
    signatures: tuple[Signature, ...]
    stratum: int | None  # What folds are balanced on, such as the class. None: it has no answer to be scored on.


@dataclass(frozen=True)
class Patients:
    of: dict[Case, int]
    copies: list[tuple[Row, Row]]  # Pairs that show the same image under different patient ids.


def link_patients(cases: Sequence[Case], *, ids_span_tables: bool = True) -> Patients:
    """Numbers the people behind the cases, in order of appearance."""
    people = DisjointSet(range(len(cases)))
    first_with_id: dict[Hashable, int] = {}
    for index, case in enumerate(cases):
        identity = (folded_value(case.row.patient), None if ids_span_tables else case.row.table)
        people.merge(first_with_id.setdefault(identity, index), index)
    copies = [(cases[one].row, cases[other].row) for one, other in _same_images(cases) if people.merge(one, other)]
    numbers: dict[int, int] = {}
    return Patients({case: numbers.setdefault(people[index], len(numbers)) for index, case in enumerate(cases)}, copies)


def _same_images(cases: Sequence[Case]) -> Iterator[tuple[int, int]]:
    owners: dict[str, int] = {}
    sketches = []
    for index, case in enumerate(cases):
        for signature in case.signatures:
            if signature.digest in owners:
                yield owners[signature.digest], index
            else:
                owners[signature.digest] = index
                sketches.append(signature.sketch)
    if len(sketches) <= NEIGHBOURS:
        return

    from sklearn.neighbors import NearestNeighbors

    owner = list(owners.values())
    distance, neighbour = NearestNeighbors(n_neighbors=NEIGHBOURS, metric="cosine").fit(sketches).kneighbors()
    is_copy = distance < np.minimum(NEAR_COPY_DISTANCE, NEAR_COPY_RATIO * distance[:, -1:] - 1e-6)
    for scan, rank in np.argwhere(is_copy):
        yield owner[scan], owner[neighbour[scan, rank]]
