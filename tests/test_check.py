"""`locum check`, shortcuts to the label, and data set folders in place of tables."""

import json
import shutil
import unicodedata

import nibabel
import numpy as np
from helpers import QUICK, SHARED, cli, movable_rows, needs_shared_data, saved, write_rows

import locum
from locum.cohort.table import read_table
from locum.errors import Problems
from locum.evidence.shortcuts import shortcut_aucs
from locum.progress import Progress
from locum.study.checking import check_table

VOLUME = np.random.default_rng(0).integers(0, 99, (8, 8, 4)).astype(np.int16)


def test_check_counts_and_reports_every_problem(phantoms, tmp_path):
    rows = movable_rows(phantoms / "mri.csv")
    rows[1]["mri"], rows[2]["mri"], rows[3]["mri"], rows[4]["mri"] = "", "gone.nii", rows[0]["mri"], "also gone.nii"
    rows[5]["mask"] = saved(tmp_path / "empty.nii", np.zeros((32, 32, 6), np.uint8))
    rows[6]["mask"] = rows[6]["mri"]
    result = cli("check", write_rows(tmp_path / "cases.csv", rows), "--label", "label")
    assert result.returncode == 2
    for line in (
        "40 cases of 40 patients",
        "mri: 37 volume(s), 1 missing, 2 refused",
        "6 × 32 × 32",
        "10 × 4 × 4 mm",
        "mask: 1 mask(s), 1 empty, 38 missing, 1 refused",
        "mri000 and mri003: mri = mri; their patient ids differ",
        "reduced: 16 cases",
    ):
        assert line in result.stdout
    assert "3 problems" in result.stderr


def test_a_site_that_gives_the_label_away_is_in_the_report(phantoms, tmp_path):
    rows = [row | {"site": row["label"][0]} for row in movable_rows(phantoms / "mri.csv")]
    run = locum.train("classify", write_rows(tmp_path / "cases.csv", rows), **QUICK, out=tmp_path / "run")
    assert "site (AUC 1.00" in run.report.read_text()


def test_facts_that_say_nothing_are_seldom_called_a_shortcut():
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    lows = [shortcut_aucs({"a": random.normal(size=(60, 3))}, labels, np.arange(60))["a"]["low"] for _ in range(40)]
    assert np.mean(np.array(lows) > 0.5) <= 0.1


@needs_shared_data
def test_the_hearts_shortcut_and_duplicates_are_found():
    checked = check_table(SHARED / "heart/mri/cases.csv", "label", [], Progress())
    assert [line.partition(":")[0] for line in checked.sections["Duplicate images"]] == [
        "acdc055 and acdc150",
        "acdc074 and acdc076",
    ]
    assert "can be guessed" in checked.sections["Shortcuts"][0]


def test_an_nnunet_folder_is_a_table(tmp_path):
    for name in ("imagesTr/a_1_0000", "imagesTr/a_1_0001", "labelsTr/a_1", "imagesTr/b_0000", "imagesTs/c_0000"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        saved(tmp_path / f"{name}.nii.gz", VOLUME)
    described = {
        "channel_names": {"0": "T2", "1": "ADC"},
        "labels": {"background": 0, "gland": 1},
        "file_ending": ".nii.gz",
    }
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    first, second = read_table(tmp_path, Problems()).rows
    assert (first.case, first.path("adc"), first.path("mask")) == (
        "a_1",
        tmp_path / "imagesTr/a_1_0001.nii.gz",
        tmp_path / "labelsTr/a_1.nii.gz",
    )
    assert (second.case, second["adc"], second["mask"]) == ("b", "", "")
    assert [row.path("t2") for row in read_table(tmp_path / "imagesTs", Problems()).rows] == [
        tmp_path / "imagesTs/c_0000.nii.gz"
    ]


def test_a_decathlon_folder_is_a_table(tmp_path):
    (tmp_path / "imagesTr").mkdir()
    nibabel.save(nibabel.Nifti1Image(np.stack([VOLUME, VOLUME + 1], -1), np.eye(4)), tmp_path / "imagesTr/p_01.nii.gz")
    described = {
        "modality": {"0": "T2", "1": "ADC"},
        "training": [{"image": "./imagesTr/p_01.nii.gz", "label": "./labelsTr/p_01.nii.gz"}],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    [row] = read_table(tmp_path / "dataset.json", Problems()).rows
    assert row.case == "p_01"
    assert (locum.read(row.path("ADC")).array == VOLUME + 1).all()


def test_accents_are_found_however_they_were_composed(phantoms, tmp_path):
    shutil.copy(phantoms / "volumes/mri000.nii.gz", tmp_path / unicodedata.normalize("NFD", "cœur é.nii.gz"))
    table = write_rows(tmp_path / "cases.csv", [{"case": "a", "mri": unicodedata.normalize("NFC", "cœur é.nii.gz")}])
    assert check_table(table, None, [], Progress()).problems == []
