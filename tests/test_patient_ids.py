"""Patient ids are found under other names and in DICOM, and doubtful ones stop the study."""

import numpy as np
import pytest
from dicom_files import export, slices
from helpers import QUICK, movable_rows, opened, read_rows, write_rows

import locum
from locum.cohort.patients import Case, link_patients, patient_weights
from locum.cohort.table import read_table
from locum.errors import Problems
from locum.progress import Progress
from locum.study.checking import check_table


def table_of(path, **columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    problems = Problems()
    table = read_table(write_rows(path, [{"case": f"{path.stem}{n}"} | row for n, row in enumerate(rows)]), problems)
    problems.raise_any()
    return table


def dicom_rows(folder, ids, **tags):
    random, rows = np.random.default_rng(0), []
    for number, name in enumerate(ids):
        own = {tag: values[number] for tag, values in tags.items()}
        scan = export(
            folder / f"s{number}", slices(random.integers(0, 999, (16, 16, 3), np.int16), PatientID=name, **own)
        )
        rows.append({"case": f"c{number}", "mri": scan, "label": ["reduced", "normal"][number // 2 % 2]})
    return rows


@pytest.mark.parametrize(
    "name",
    ["patient_id", "PatientID", "Subject ID", "subject", "participant_id", "pid", "MRN", "Pat. No.", "Patient #"],
)
def test_usual_names_hold_ids(tmp_path, name):
    assert [row.patient for row in table_of(tmp_path / "t.csv", **{name: "aab"}).rows] == list("aab")


@pytest.mark.parametrize("name", ["patient_age", "patient_sex", "subject_group", "pt", "sub", "study_id", "lipid"])
def test_other_columns_do_not(tmp_path, name):
    assert [row.patient for row in table_of(tmp_path / "t.csv", **{name: "aab"}).rows] == ["t0", "t1", "t2"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"pid": "aab", "mrn": "122"}, "'mrn', 'pid' look like patient ids"),
        ({"pid": "aaa"}, "'a' in 3 of 3 rows"),
        ({"pid": ["N/A", "N/A", "b"]}, "'n/a' in 2 of 3 rows"),
        ({"subject": ["control", "case"] * 10}, "'control' in 10 of 20 rows"),
    ],
)
def test_doubtful_columns_are_refused_until_one_is_named_patient(tmp_path, columns, cause):
    with pytest.raises(locum.InputError, match=f"{cause}.*'patient'"):
        table_of(tmp_path / "t.csv", **columns)
    read_table(tmp_path / "t.csv", problems := Problems(), needs_patients=False)
    assert problems.found == []
    first = next(iter(columns.values()))
    assert [row.patient for row in table_of(tmp_path / "t.csv", **columns, patient=first).rows] == list(first)


def test_tables_are_linked_by_any_id_that_they_share(tmp_path):
    tables = table_of(tmp_path / "t.csv", patient="ab", mrn="12"), table_of(tmp_path / "u.csv", mrn="23", pid="yz")
    cases = [Case(row, {}) for table in tables for row in table.rows]
    assert list(link_patients(cases).of.values()) == [0, 1, 1, 2]
    assert list(link_patients(cases, ids_span_tables=False).of.values()) == [0, 1, 2, 3]


def test_dicom_ids_keep_patients_in_one_fold(tmp_path):
    table = write_rows(tmp_path / "cases.csv", dicom_rows(tmp_path, [f"id{n // 2}" for n in range(16)]))
    assert check_table(table, None, [], Progress()).sections["Cases"] == [
        "16 cases of 8 patients",
        "Patient ids are from DICOM's PatientID.",
    ]
    run = locum.train("classify", table, **QUICK, out=tmp_path / "run")
    assert len({(row["patient"], row["fold"]) for row in read_rows(run.folder / "out_of_fold.csv")}) == 8
    card = (run.model / "README.md").read_text()
    assert "by patient" in card and "PatientID" in card and "id3" not in card
    tested = locum.evaluate(run.model, table, tmp_path / "test", allow_seen=True)
    assert tested["cohorts"]["tested"]["patients"] == 8


def test_dicom_ids_reach_weights_and_other_tables(tmp_path):
    rows = dicom_rows(tmp_path, [f"id{n // 2}" for n in range(8)] + ["id0", "new"])
    extra = write_rows(tmp_path / "extra.csv", [row | {"label": ""} for row in rows[8:]])
    for named in ([{}] * 8, [{"patient": f"p{n // 2}"} for n in range(8)]):
        table = write_rows(tmp_path / "cases.csv", [row | name for row, name in zip(rows, named, strict=False)])
        study = opened("classify", table=table, unlabelled=extra, **QUICK, out=tmp_path / "run")
        assert patient_weights(study.cohorts["labelled"]).tolist() == [0.5] * 8
        assert [study.splits.fold(case) is None for case in study.cohorts["pre-training"]] == [False, True]


@pytest.mark.parametrize(
    ("ids", "tags", "cause"),
    [
        (["7"] * 8, {}, "'7' in 8 of 8 rows"),
        ([*"abcdef", "ANONYMOUS", "ANONYMOUS"], {}, "'anonymous' in 2 of 8 rows"),
        ("aacdefgh", {"PatientSex": "FM" * 4}, "'a' have different sexes"),
    ],
)
def test_doubtful_dicom_ids_are_refused_until_there_is_a_patient_column(tmp_path, ids, tags, cause):
    table = write_rows(tmp_path / "cases.csv", rows := dicom_rows(tmp_path, ids, **tags))
    assert cause in check_table(table, None, [], Progress()).problems[0]
    with pytest.raises(locum.InputError, match=cause):
        opened("classify", table=table, **QUICK, out=tmp_path / "run")
    write_rows(table, [row | {"patient": row["case"]} for row in rows])
    assert len(set(opened("classify", table=table, **QUICK, out=tmp_path / "run").splits.patients.of.values())) == 8


def test_a_row_with_two_patients_scans_is_refused(tmp_path):
    first, second = dicom_rows(tmp_path, "ab")
    table = write_rows(tmp_path / "cases.csv", [first | {"t2": second["mri"]}])
    assert "PatientIDs ('a' in 'mri', 'b' in 't2')" in check_table(table, None, [], Progress()).problems[0]


def test_another_id_column_gives_the_same_folds_as_patient(phantoms, tmp_path):
    rows, folds = [row | {"patient": n // 2} for n, row in enumerate(movable_rows(phantoms / "mri.csv"))], []
    for name in ("patient", "Subject ID"):
        renamed = [{name if key == "patient" else key: cell for key, cell in row.items()} for row in rows]
        splits = opened("classify", table=write_rows(tmp_path / "t.csv", renamed), **QUICK, out=tmp_path / "run").splits
        folds.append((list(splits.patients.of.values()), splits.fold_of))
    assert folds[0] == folds[1]


def test_with_no_ids_nothing_claims_folds_by_patient(phantoms, tmp_path):
    rows = [{key: row[key] for key in ("case", "mri", "label")} for row in movable_rows(phantoms / "mri.csv")]
    run = locum.train("classify", write_rows(tmp_path / "cases.csv", rows), **QUICK, out=tmp_path / "run")
    for text in (run.report.read_text(), (run.model / "README.md").read_text()):
        assert "cross-validation by case" in text and "no patient ids" in text and "by patient" not in text
