"""Reads the user's table of cases. Every cell stays text, so that `007` and `NA` are ids like any other."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from locum.cohort.datasets import TEST, dataset_lines, find_description
from locum.errors import InputError, Problems, quoted_list, suggestion

SEPARATORS = ",;\t|"
Line = tuple[int, list[str]]


def normalised_name(text: str) -> str:
    """The form in which names are compared: letter case, spacing and Unicode composition don't count."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def normalised_value(text: str) -> str:
    """As `folded`, and the `1.0` that a spreadsheet makes of `1` is `1`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalised_name(text))


@dataclass(frozen=True, eq=False)
class Row:
    table: Path
    number: int | None  # As an editor or spreadsheet shows it. None for scans named without a table.
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(normalised_name(column), "")

    @property
    def case(self) -> str:
        return self["case"]

    @property
    def patient(self) -> str:
        return self["patient"] or self.case

    def path(self, column: str) -> Path:
        """macOS stores an accent apart from its letter and other systems do not, so either spelling is found."""
        written = self[column].replace("\\", "/")
        forms = [
            self.table.parent / each
            for each in (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
        ]
        return next((path for path in forms if os.path.exists(str(path).partition("#")[0])), forms[0])  # noqa: PTH110

    def place(self, column: str | None = None) -> str:
        row = f"{self.table}, row {self.number} (case {self.case})" if self.number else f"case {self.case}"
        return f"{row}, column '{column}'" if column else row


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: list[Row]

    def has(self, column: str) -> bool:
        return normalised_name(column) in self.columns

    def missing(self, columns: Iterable[str]) -> list[str]:
        """A problem for each of these columns that the table lacks."""
        return [
            f"{self.path} has no column '{column}'. {suggestion(normalised_name(column), self.columns)}"
            for column in columns
            if not self.has(column)
        ]

    def no_row_with(self, columns: Iterable[str]) -> str:
        return (
            f"{self.path} has no row with all of {', '.join(columns)} filled in. Fill them in, or name other columns."
        )


@dataclass(frozen=True)
class LeftOut:
    row: Row
    table: str  # What the report calls the table, since it may not give its path.
    reason: str


def rows_with_cells(rows: Iterable[Row], columns: Sequence[str], table: str) -> tuple[list[Row], list[LeftOut]]:
    """The rows that have something in all of these columns, and the others."""
    complete, lacking = [], []
    for row in rows:
        if empty := [column for column in columns if not row[column]]:
            lacking.append(LeftOut(row, table, f"nothing in column '{empty[0]}'"))
        else:
            complete.append(row)
    return complete, lacking


def row_of_scans(paths: Mapping[str, str | Path]) -> Row:
    """One case without a table, named after its first file."""
    cells = {normalised_name(column): str(path) for column, path in paths.items()}
    first = Path(next(iter(cells.values())).partition("#")[0].removesuffix(".gz"))
    return Row(Path(), None, {"case": first.stem or "case"} | cells)


def read_table(path: Path, problems: Problems) -> Table:
    """Reads CSV, TSV, XLSX or a data set's folder. Raises if there is none; single rows' faults go to `problems`."""
    remedy = "Add one, with a name for each row."
    if description := find_description(path):
        names, body = _below_header(description, [dataset_lines(description, test=path.name == TEST)], "case", remedy)
        path = description
    elif not path.is_file():
        raise InputError(
            f"The table {path} does not exist, or is a folder with no dataset.json. Name a CSV, TSV or XLSX file;"
            " 'locum scan' drafts one from a DICOM export."
        )
    else:
        names, body = read_sheet(path, "case", remedy)
    if not body:
        raise InputError(f"{path} has a header but no cases. Add a row for each.")

    rows: dict[str, Row] = {}
    for number, cells in body:
        row = Row(path, number, dict(zip(names, cells, strict=False)))
        if any(cells[len(names) :]):
            problems.add(f"{row.place()} has more cells than the header. Put quotes around cells with a separator.")
        elif not row.case:
            problems.add(f"{path}, row {number} has no name in column 'case'. Name it, or remove the row.")
        elif row.case in rows:
            problems.add(f"{row.place()} has the same name as row {rows[row.case].number}. Give each its own.")
        else:
            rows[row.case] = row
    return Table(path, [name for name in names if name], list(rows.values()))


def read_sheet(path: Path, key: str, remedy: str) -> tuple[list[str], list[Line]]:
    """The folded names in the header, which is the first line to have the column `key`, and the lines below it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Correct the path; in a table it is relative to the table.")
    return _below_header(path, _sheets(path) if path.suffix.lower() == ".xlsx" else _splittings(path), key, remedy)


def parse_number(cell: str) -> float:
    """With a decimal point or a decimal comma."""
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", cell):
        raise InputError(f"'{cell}' is not a number. Write one such as 12.5.")
    return float(cell.replace(",", "."))


def _below_header(path: Path, readings: list[list[list[str]]], key: str, remedy: str) -> tuple[list[str], list[Line]]:
    candidates = [lines for reading in readings if (lines := _from_header(reading, key))]
    if not candidates:
        raise InputError(f"{path} has no header with a column '{key}'. {remedy}")
    if path.suffix.lower() == ".xlsx" and len(candidates) > 1:
        raise InputError(f"{path} has several sheets with a column '{key}'. Save the one to use as its own file.")
    (_, header), *body = max(candidates, key=lambda lines: len(lines[0][1]))
    names = [normalised_name(name) for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {quoted_list(twice)}. Rename or remove one.")
    return names, body


def _from_header(lines: list[list[str]], key: str) -> list[Line]:
    """The numbered lines from the header on, without blank ones. Whatever stands above the header is a title."""
    stripped = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(lines, 1)]
    filled = [line for line in stripped if any(line[1])]
    start = next((index for index, (_, cells) in enumerate(filled) if key in map(normalised_name, cells)), len(filled))
    return filled[start:]


def _splittings(path: Path) -> list[list[list[str]]]:
    """The text split by each separator in turn: the right one reveals the header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return [list(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in SEPARATORS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as 'CSV UTF-8' or as XLSX.") from error


def _sheets(path: Path) -> list[list[list[str]]]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except Exception as error:  # A damaged workbook fails in zipfile, the XML parser or openpyxl.
        raise InputError(f"{path} cannot be opened as a workbook ({error}). Save it again as XLSX.") from error
    return [[["" if cell is None else str(cell) for cell in cells] for cells in sheet.values] for sheet in book]
