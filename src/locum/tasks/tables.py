"""Reads the rows of a table that have every scan a network needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from locum.cohort.table import LeftOut, Row, Table, rows_with_cells
from locum.errors import Problems
from locum.preprocessing.fingerprint import Fingerprint
from locum.preprocessing.loading import Columns
from locum.progress import Progress


@dataclass(frozen=True)
class CompleteRows:
    """A table's rows that have all the required cells, with the fingerprint of those whose scans are usable."""

    title: str  # What the report calls the table.
    table: Table
    rows: list[Row]
    left_out: list[LeftOut]
    fingerprint: Fingerprint


def read_complete_rows(
    title: str, table: Table, columns: Columns, also_required: Sequence[str], problems: Problems, progress: Progress
) -> CompleteRows:
    """Read the rows that have all their scans and the other required cells. Faults are added to `problems`."""
    problems.add(*table.missing(required := [*columns.scans, *also_required]))
    required = [column for column in required if table.has(column)]
    rows, left_out = rows_with_cells(table.rows, required, title)
    if not rows:
        problems.add(table.no_row_with(required))
    columns = replace(columns, scans=tuple(filter(table.has, columns.scans)))
    fingerprint = Fingerprint.measure(title, rows if columns.scans else [], columns, problems, progress)
    return CompleteRows(title, table, rows, left_out, fingerprint)
