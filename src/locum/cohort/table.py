"""Reading of the user's table of cases. Every cell stays text, so that `007` and `NA` are ids like any other."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import charset_normalizer

from locum.cohort.datasets import TEST_IMAGES, dataset_lines, find_dataset_json
from locum.cohort.ids import id_column
from locum.errors import InputError, Problems, error_location, quoted_list, suggestion

SEPARATORS = ",;\t|"
# What Excel writes. With every encoding allowed, a table's few accents are mostly taken for another alphabet's.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
Line = tuple[int, list[str]]  # The row number, and the cells.


def normalised_name(text: str) -> str:
    """Normalise a name for comparison, so that letter case, spacing and Unicode composition are ignored."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def normalised_value(text: str) -> str:
    """Normalise a cell like a name, and turn the `1.0` that a spreadsheet makes of `1` back into `1`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalised_name(text))


@dataclass(frozen=True, eq=False)
class Row:
    table: Path
    number: int | None  # The row number in an editor or spreadsheet. None for scans given without a table.
    cells: Mapping[str, str]
    id_column: str = "patient"  # The table's column of patient ids, or "" if it has none.

    def __getitem__(self, column: str) -> str:
        return self.cells.get(normalised_name(column), "")

    @property
    def case(self) -> str:
        return self["case"]

    @property
    def patient(self) -> str:
        """Give the id in the table, or else the case's name. `Case.patient` also knows the id in the scans."""
        return (self.id_column and self[self.id_column]) or self.case

    def path(self, column: str) -> Path:
        """Resolve a cell's path against the table's folder. Both Unicode forms are tried, as macOS splits accents."""
        written = self[column].replace("\\", "/")
        spellings = (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
        forms = [self.table.parent / each for each in spellings]
        return next((path for path in forms if os.path.exists(str(path).partition("#")[0])), forms[0])  # noqa: PTH110

    def place(self, column: str | None = None) -> str:
        """Describe where this row, or one of its cells, is in the table, for error messages."""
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
        """Return an error message for each of these columns that the table lacks."""
        return [
            f"{self.path} has no column '{column}'. {suggestion(normalised_name(column), self.columns)}"
            for column in columns
            if not self.has(column)
        ]

    def no_row_with(self, columns: Iterable[str]) -> str:
        return f"{self.path} has no row with all of {', '.join(columns)}. Fill them in, or name other columns."


@dataclass(frozen=True)
class LeftOut:
    row: Row
    table: str  # The table's name in the report, which must not show paths.
    reason: str


def rows_with_cells(rows: Iterable[Row], columns: Sequence[str], table: str) -> tuple[list[Row], list[LeftOut]]:
    """Split rows into those with all of these columns filled in, and those left out."""
    complete, lacking = [], []
    for row in rows:
        if empty := [column for column in columns if not row[column]]:
            lacking.append(LeftOut(row, table, f"nothing in column '{empty[0]}'"))
        else:
            complete.append(row)
    return complete, lacking


def row_of_scans(paths: Mapping[str, str | Path]) -> Row:
    """Build the row for a single case given without a table, named after its first file."""
    cells = {normalised_name(column): str(path) for column, path in paths.items()}
    first = Path(next(iter(cells.values())).partition("#")[0].removesuffix(".gz"))
    return Row(Path(), None, {"case": first.stem or "case"} | cells)


def read_table(path: Path, problems: Problems, *, needs_patients: bool = True) -> Table:
    """Read a CSV, TSV or XLSX table, or an nnU-Net data set. Errors in single rows go to `problems`; others raise."""
    remedy = "Add one, with a name for each row."
    if dataset_json := find_dataset_json(path):
        lines = dataset_lines(dataset_json, test=path.name == TEST_IMAGES)
        names, body = _split_header(dataset_json, [lines], "case", remedy)
        path = dataset_json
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
    columns, ids = [name for name in names if name], ""
    with (problems if needs_patients else Problems()).collecting(), error_location(str(path)):
        ids = id_column({name: [normalised_value(row[name]) for row in rows.values()] for name in columns})
    return Table(path, columns, [replace(row, id_column=ids) for row in rows.values()])


def read_sheet(path: Path, key: str, remedy: str) -> tuple[list[str], list[Line]]:
    """Return the normalised column names and the lines below them. The header is the first line with `key` in it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Correct the path; in a table it is relative to the table.")
    return _split_header(path, _parse_xlsx(path) if path.suffix.lower() == ".xlsx" else _parse_csv(path), key, remedy)


def parse_number(cell: str) -> float:
    """Parse a number written with a decimal point or a decimal comma."""
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", cell):
        raise InputError(f"'{cell}' is not a number. Write one such as 12.5.")
    return float(cell.replace(",", "."))


def _split_header(path: Path, parses: list[list[list[str]]], key: str, remedy: str) -> tuple[list[str], list[Line]]:
    """Split the header from the body. `parses` has one grid of cells for each worksheet or candidate separator."""
    candidates = [lines for grid in parses if (lines := _lines_from_header(grid, key))]
    if not candidates:
        raise InputError(f"{path} has no header with a column '{key}'. {remedy}")
    if path.suffix.lower() == ".xlsx" and len(candidates) > 1:
        raise InputError(f"{path} has several sheets with a column '{key}'. Save the one to use as its own file.")
    (_, header), *body = max(candidates, key=lambda lines: len(lines[0][1]))
    names = [normalised_name(name) for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {quoted_list(repeated)}. Rename or remove one.")
    return names, body


def _lines_from_header(lines: list[list[str]], key: str) -> list[Line]:
    """Return the numbered, non-blank lines from the header on. Anything above the header is taken to be a title."""
    stripped = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(lines, 1)]
    filled = [line for line in stripped if any(line[1])]
    start = next((index for index, (_, cells) in enumerate(filled) if key in map(normalised_name, cells)), len(filled))
    return filled[start:]


def _parse_csv(path: Path) -> list[list[list[str]]]:
    """Parse the text once with each separator. Only the right one yields the header."""
    remedy = "Save it as 'CSV UTF-8' or as XLSX."
    # By default the library rejects text that is unlike prose, as a column of units or of short names is.
    readings = charset_normalizer.from_path(
        path, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    # The library's own ranking can put Windows-1252 above valid UTF-8.
    if (text := min(readings, key=lambda each: ENCODINGS.index(each.encoding), default=None)) is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Western European text. {remedy}")
    lines = io.StringIO(str(text), newline=None).readlines()
    try:
        return [list(csv.reader(lines, delimiter=sep, skipinitialspace=True)) for sep in SEPARATORS]
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}). {remedy}") from error


def _parse_xlsx(path: Path) -> list[list[list[str]]]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except Exception as error:  # A damaged workbook fails in zipfile, the XML parser or openpyxl.
        raise InputError(f"{path} cannot be opened as a workbook ({error}). Save it again as XLSX.") from error
    return [[["" if cell is None else str(cell) for cell in cells] for cells in sheet.values] for sheet in book]
