"""A table as people save it gives the clean table's result, or names the cause."""

import openpyxl
import pytest
from helpers import read_rows
from hypothesis import given
from hypothesis import strategies as st

from locum import InputError
from locum.cohort.output import file_stems, write_csv
from locum.cohort.table import read_table
from locum.errors import Problems
from locum.tasks.classify.labels import find_classes

CLEAN = "case,mri,label\n007,é/a.nii,yes\nNA,b.nii,no\n"
VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "title": "Cohort, 2026; draft\n\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "spaces and quotes": CLEAN.replace(",", " , ").replace("b.nii ", '"b.nii"'),
    "header case": CLEAN.replace("case,mri,label", "Case,MRI,Label"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
}


def checked(path):
    problems = Problems()
    table = read_table(path, problems)
    problems.raise_any()
    return table


def table_of(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return checked(tmp_path / "cases.csv")


def assert_clean(table, folder):
    cells = [(row.case, row.patient, row.path("mri"), row["label"]) for row in table.rows]
    assert cells == [("007", "007", folder / "é/a.nii", "yes"), ("NA", "NA", folder / "b.nii", "no")]


@pytest.mark.parametrize("variant", VARIANTS)
def test_everyday_variants_match(tmp_path, variant):
    assert_clean(table_of(tmp_path, VARIANTS[variant]), tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_what_excel_saves_on_windows_matches(tmp_path, encoding):
    assert_clean(table_of(tmp_path, VARIANTS["windows"].encode(encoding)), tmp_path)


@pytest.mark.parametrize("note", ["→", "✓", "ª", "北京", "Süd"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, note):
    assert (
        table_of(tmp_path, f"case;scan;note\nc0;scans/0.nii.gz;{note}\nc1;scans/1.nii.gz;x\n").rows[0]["note"] == note
    )


@pytest.mark.parametrize("note", ["37 °C ± 1", "é", "½"])
def test_a_windows_table_full_of_symbols_is_read(tmp_path, note):
    text = "case;note\r\n" + "".join(f"{number};{note}\r\n" for number in range(40))
    assert table_of(tmp_path, text.encode("cp1252")).rows[0]["note"] == note


def test_a_workbook_matches(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for line in ["Our cohort", "", *CLEAN.splitlines()]:
        sheet.append(line.split(","))
    book.save(tmp_path / "cases.xlsx")
    assert_clean(checked(tmp_path / "cases.xlsx"), tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,mri\n1,a\n", "no header with a column 'case'"),
        ("case,mri\n", "no cases"),
        ("case,mri,MRI\n1,a,b\n", "more than one column named 'mri'"),
        ("case,mri\n1,a\n\n1,b\n", r"row 4 \(case 1\) has the same name as row 2"),
        ("case,mri\n,a\n", "row 2 has no name"),
        ("case,mri\n1,a,b\n", "more cells than the header"),
        (bytes(range(128, 256)), "not UTF-8"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        table_of(tmp_path, text)


@pytest.mark.parametrize(
    ("labels", "positive", "classes"),
    [
        (["Reduced", "reduced", "reduced ", "preserved"], "REDUCED", ["preserved", "reduced"]),
        (["1.0", "0", "1", "0.0"], None, ["0", "1"]),
        (["2", "3"], "2.0", ["3", "2"]),
        (["c", "a", "b", ""], None, ["a", "b", "c"]),
    ],
)
def test_spellings_of_a_label_are_one_class(tmp_path, labels, positive, classes):
    table = table_of(tmp_path, "case,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels)))
    assert find_classes(table, table.rows, "label", positive) == classes


@given(st.sets(st.text(min_size=1) | st.sampled_from(["a", "A", "../a", "a/", "a_", "."]), min_size=2))
def test_ids_never_share_a_file_or_leave_the_folder(ids):
    stems = {stem.lower() for stem in file_stems(ids).values()}
    assert len(stems) == len(ids)
    assert not any("/" in stem or "\\" in stem or stem.startswith(".") for stem in stems)


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "out.csv", [{"a": "=1+1", "b": -0.5, "c": "-1"}], ["a", "b", "c"])
    assert read_rows(tmp_path / "out.csv") == [{"a": "'=1+1", "b": "-0.5", "c": "-1"}]
