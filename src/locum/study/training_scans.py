"""What a study learns of its training scans, so that wrong scans get a warning."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from locum.cohort.patients import Case
from locum.cohort.table import Row, normalised_name
from locum.inference.ood import training_ranges
from locum.inference.swaps import fit_column_pairs, swapped_rows
from locum.preprocessing.plan import OodMargins
from locum.tasks.contract import Json

INTERCHANGEABLE = {"fixed", "moving"}  # Either photograph of a pair may take either place, or both.


def ood_fields(cases: Sequence[Case], plan: OodMargins) -> Json:
    """Give the manifest's fields that describe the training scans."""
    # Only the first case's table counts, since an unpaired teacher's may use the same column for other scans.
    cases = [case for case in cases if case.row.table == cases[0].row.table]
    by_column = defaultdict(list)
    for case in cases:
        for column, each in case.signatures.items():
            by_column[normalised_name(column)].append(each.stats)
    ranges = {column: training_ranges(stats) for column, stats in by_column.items()}
    return {"ood_ranges": ranges, "column_pairs": fit_column_pairs(cases, plan)}


def misplaced_scans(cases: Sequence[Case], plan: OodMargins) -> Iterator[tuple[Row, str]]:
    """Find the rows of each table that look swapped or hold one image twice, with their warnings."""
    rows: dict[Row, Case] = {}
    for case in cases:  # A student and its teacher may each have a case for the row, with their own columns.
        scans = {normalised_name(column): each for column, each in case.signatures.items()}
        if scans.keys() != INTERCHANGEABLE:
            earlier = rows[case.row].signatures if case.row in rows else {}
            rows[case.row] = replace(case, signatures={**earlier, **scans})
    for table in dict.fromkeys(row.table for row in rows):
        yield from swapped_rows([case for row, case in rows.items() if row.table == table], plan)
