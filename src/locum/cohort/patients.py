"""Cases, and the patients that they belong to."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from locum.cohort.copies import same_images
from locum.cohort.ids import DICOM, REMEDY, doubtful_ids
from locum.cohort.scans import mixed_patients
from locum.cohort.table import Row, normalised_value
from locum.errors import quoted_list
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

    @property
    def id_source(self) -> str:
        """Give the column that holds the case's patient id, or `DICOM`, or "" if it has no id."""
        source = self.row.id_column or DICOM
        return source if self.id_in(source) else ""

    @property
    def patient(self) -> str:
        return self.id_in(self.row.id_column or DICOM) or self.row.case

    def id_in(self, source: str) -> str:
        if source != DICOM:
            return self.row[source]
        return next((scan.patient[0] for scan in self.signatures.values() if scan.patient[0]), "")


@dataclass(frozen=True)
class Patients:
    """Which person each case belongs to."""

    of: dict[Case, int]
    copies: list[tuple[Row, Row]]  # Pairs that show the same image under different patient ids.


def patient_weights(cases: Sequence[Case]) -> np.ndarray:
    """Weight the cases so that each patient counts once, however many cases they have."""
    patients = [normalised_value(case.patient) for case in cases]
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])


def describe_ids(cases: Iterable[Case]) -> str:
    """Say in a sentence where the patient ids come from."""
    sources = dict.fromkeys(case.id_source for case in cases)
    if not (named := [source if source == DICOM else f"the column '{source}'" for source in sources if source]):
        return "With no patient ids, each case counts as a patient of its own."
    rest = "; a case with none counts as a patient of its own" if "" in sources else ""
    return f"Patient ids are from {' and '.join(named)}{rest}."


def dicom_id_problems(cases: Iterable[Case]) -> Iterator[str]:
    """Name the rows that mix patients, and the reasons not to trust PatientID in tables that have no column of ids."""
    scans: dict[Row, dict[str, Signature]] = defaultdict(dict)
    for case in cases:
        scans[case.row] |= {column: scan for column, scan in case.signatures.items() if scan.patient[0]}
    for row, own in scans.items():
        yield from mixed_patients(row, {column: scan.patient[0] for column, scan in own.items()})
    for table in dict.fromkeys(row.table for row in scans if not row.id_column):
        rows = [list(own.values()) for row, own in scans.items() if row.table == table and not row.id_column and own]
        yield from doubtful_ids([normalised_value(own[0].patient[0]) for own in rows], f"{table}: {DICOM}")
        tags = [scan.patient for own in rows for scan in own]
        for tag, what in ((1, "birth dates"), (2, "sexes")):
            counts = Counter(name for name, _ in dict.fromkeys((each[0], each[tag]) for each in tags if each[tag]))
            if shared := [name for name, count in counts.items() if count > 1]:
                yield f"{table}: scans with {DICOM} {quoted_list(shared)} have different {what}. {REMEDY}"


def link_patients(cases: Sequence[Case], *, ids_span_tables: bool = True) -> Patients:
    """Number the patients in order of appearance. Cases with one id, or with the same image, are one patient."""
    people = DisjointSet(range(len(cases)))
    first_with_id: dict[Hashable, int] = {}
    for index, case in enumerate(cases):
        identity = (normalised_value(case.patient), None if ids_span_tables else case.row.table)
        for key in (identity, case.row):  # Of a row's two cases, the student's and the teacher's, one may lack DICOM.
            people.merge(first_with_id.setdefault(key, index), index)
    # One table may go by an id that another has too, beside the one that it goes by.
    for source in {case.id_source for case in cases if ids_span_tables} - {"", "patient"}:
        known = {normalised_value(case.patient): index for index, case in enumerate(cases) if case.id_source == source}
        for index, case in enumerate(cases):
            people.merge(known.get(normalised_value(case.id_in(source)), index), index)
    owners = [index for index, case in enumerate(cases) for _ in case.signatures]
    same = same_images([signature for case in cases for signature in case.signatures.values()])
    pairs = sorted((owners[one], owners[other]) for one, other in same)
    copies = [(cases[one].row, cases[other].row) for one, other in pairs if people.merge(one, other)]
    numbers: dict[int, int] = {}
    return Patients({case: numbers.setdefault(people[index], len(numbers)) for index, case in enumerate(cases)}, copies)
