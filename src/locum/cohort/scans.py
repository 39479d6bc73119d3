"""Reads the scans that rows name, and reports each fault with its row and column."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from locum.cohort.table import Row, normalised_value
from locum.errors import InputError, Problems, error_location
from locum.images.reading import read_checked_scan
from locum.images.scan import Scan
from locum.progress import Progress

Result = TypeVar("Result")


def read_scans(row: Row, columns: Sequence[str]) -> dict[str, Scan]:
    """Read a row's scans by column, and raise all of their faults together."""
    problems, scans = Problems(), {}
    for column in columns:
        with problems.collecting(), error_location(row.place(column)):
            scans[column] = read_checked_scan(row.path(column))
    problems.add(*mixed_patients(row, {column: scan.tag("PatientID") for column, scan in scans.items()}))
    problems.raise_any()
    return scans


def mixed_patients(row: Row, ids: Mapping[str, str]) -> Iterator[str]:
    """Give the fault of a row whose DICOM series, given as each column's PatientID, are of different patients."""
    if len({normalised_value(each) for each in ids.values() if each}) > 1:
        listed = ", ".join(f"'{each}' in '{column}'" for column, each in ids.items() if each)
        yield f"{row.place()}: its series have different PatientIDs ({listed}). Correct the paths, or the headers."


def read_rows(
    title: str, rows: Sequence[Row], read: Callable[[Row], Result], problems: Problems, progress: Progress
) -> dict[Row, Result]:
    """Apply `read` to every row in parallel. Faults go to `problems` in the table's order, and their rows drop out."""

    def attempt(row: Row) -> Result | InputError:
        try:
            return read(row)
        except InputError as error:
            return InputError(*error.problems)  # The traceback is dropped, since it holds the pixels.

    results = dict(zip(rows, progress.in_parallel(f"Reading {title}", attempt, rows), strict=True))
    problems.add(*(problem for each in results.values() if isinstance(each, InputError) for problem in each.problems))
    return {row: result for row, result in results.items() if not isinstance(result, InputError)}
