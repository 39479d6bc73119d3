"""Reads the scans that rows name, with every fault placed by its row and column."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from locum.cohort.table import Row
from locum.errors import InputError, Problems, error_location
from locum.images.reading import read_checked_scan
from locum.images.scan import Scan
from locum.progress import Progress

Found = TypeVar("Found")


def read_scans(row: Row, columns: Sequence[str]) -> dict[str, Scan]:
    problems, scans = Problems(), {}
    for column in columns:
        with problems.collecting(), error_location(row.place(column)):
            scans[column] = read_checked_scan(row.path(column))
    problems.raise_any()
    return scans


def survey_rows(
    label: str, rows: Sequence[Row], look: Callable[[Row], Found], problems: Problems, progress: Progress
) -> dict[Row, Found]:
    """What `look` finds in each usable row. The others' faults go to `problems`, in the table's order."""

    def attempt(row: Row) -> Found | InputError:
        try:
            return look(row)
        except InputError as error:
            return InputError(*error.problems)  # Without its traceback, which holds the pixels.

    usable = {}
    for row, found in zip(rows, progress.in_parallel(label, attempt, rows), strict=True):
        if isinstance(found, InputError):
            problems.add(*found.problems)
        else:
            usable[row] = found
    return usable
