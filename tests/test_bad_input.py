"""Faults are reported together, by row, before any training."""

import numpy as np
import pytest
from helpers import QUICK, movable_rows, saved, write_rows

import locum
from locum.tasks.classify.config import ClassifySettings


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.setattr("locum.study.study.Trainer", lambda *arguments: pytest.fail("training began"))

    def refused(**settings):
        with pytest.raises(locum.InputError) as caught:
            locum.train("classify", **settings, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return str(caught.value)

    return refused


def test_every_fault_comes_at_once(phantoms, taught, tmp_path, refusal):
    rows = movable_rows(phantoms / "mri.csv")
    rows = [row for row in rows if row["label"] == "preserved"] + rows[:2]
    (tmp_path / "cut.nii.gz").write_bytes((phantoms / "volumes/mri000.nii.gz").read_bytes()[:2000])
    faults = {
        "gone.nii": "does not exist",
        "cut.nii.gz": "cannot be read",
        saved(tmp_path / "nan.nii", np.full((8, 8, 8), np.nan)): "NaN",
        saved(tmp_path / "blank.nii", np.zeros((8, 8, 8))): "is blank",
        saved(tmp_path / "series.nii", np.ones((8, 8, 8, 2))): "#volume=0; #volume=1",
        phantoms / "clips/echo000.avi": "this is a clip",
    }
    for row, path in zip(rows, faults, strict=False):
        row["mri"] = path
    given = {
        "table": write_rows(tmp_path / "bad.csv", rows),
        "teacher_positive": None,
        "subgroups": "sight",
        "folds": 3,
    }
    lines = refusal(**taught | given).splitlines()
    expected = [(f"row {number} ", "column 'mri'", cause) for number, cause in enumerate(faults.values(), 2)]
    expected += [("no column 'sight'", "Did you mean 'site'?"), ("'reduced' has 2 patient",), ("--teacher-positive",)]
    assert len(lines) == len(expected)
    for parts in expected:
        assert any(all(part in line for part in parts) for line in lines), parts


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"table": "nowhere.csv"}, "nowhere.csv does not exist"),
        ({"inputs": "mr"}, "no column 'mr'. Did you mean 'mri'?"),
        ({"label": "grade"}, "no column 'grade'"),
        ({"positive": None}, "Name the finding with --positive"),
        ({"positive": "low"}, "has the classes 'preserved', 'reduced'"),
        ({"teacher_positive": None, "teacher_classes": "reduced=reduced"}, "Map each one"),
        ({"teacher_positive": None, "teacher_classes": "reduced=low,preserved=preserved"}, "Map to all of"),
        ({"teacher_inputs": None}, "--teacher-cases needs --teacher-inputs"),
        ({"arms": "studnet"}, "Did you mean 'student'?"),
        ({"minutes": 5}, "Give one"),
        ({"folds": 0}, "--folds 0"),
        ({"repeat": 3}, "Did you mean 'repeats'?"),
        ({"device": "cuda:63"}, "not available"),
        ({"weights": "gone.safetensors"}, "--weights: gone.safetensors is missing"),
        ({"weights": "resnet81"}, "resnet81"),
        ({"box": 50, "centre": "900,0,0"}, "not a point in the scan"),
        ({"teacher_box": 50}, "needs volumes"),
    ],
)
def test_a_wrong_setting_names_its_cause(taught, refusal, given, cause):
    assert cause in refusal(**taught | given)


def test_one_class_only(phantoms, tmp_path, refusal):
    table = write_rows(tmp_path / "one.csv", [row | {"label": "reduced"} for row in movable_rows(phantoms / "mri.csv")])
    assert "only the class 'reduced'" in refusal(table=table, **QUICK)


def test_copies_of_one_scan_are_one_patient(phantoms, tmp_path, refusal):
    rows = movable_rows(phantoms / "mri.csv")
    copied = [row | {"mri": rows[0]["mri"]} if row["label"] == "reduced" else row for row in rows]
    assert "'reduced' has 1 patient" in refusal(table=write_rows(tmp_path / "copied.csv", copied), **QUICK)


def test_unlabelled_scans_must_be_of_other_patients(phantoms, refusal):
    assert "No case is left" in refusal(table=phantoms / "mri.csv", unlabelled=phantoms / "mri.csv", **QUICK)


def test_a_folder_in_use_is_left_alone(taught, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(locum.InputError, match="in use"):
        locum.train("classify", **taught, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_settings_file_is_relative_to_itself_and_yields_to_options(tmp_path):
    config = tmp_path / "study.toml"
    config.write_text('table = "cases.csv"\ninputs = ["t1", "t2"]\nteacher-inputs = "us"\npositive = 1\nfolds = 3\n')
    settings = ClassifySettings.gather({"out": "run", "folds": "4", "seed": None}, config)
    assert (settings.table, settings.inputs, settings.teacher_inputs) == (tmp_path / "cases.csv", ["t1", "t2"], ["us"])
    assert (settings.positive, settings.folds, settings.seed) == ("1", 4, 0)
