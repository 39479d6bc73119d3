"""Folds from nnU-Net's splits_final.json."""

import json

import numpy as np
import pytest
from helpers import QUICK, blob, movable_rows, opened, saved, write_rows

import locum

UNFOLDED = {name: value for name, value in QUICK.items() if name != "folds"}
NAMES = [f"mri{number:03}" for number in range(12)]


def folds_of(names, count=3):
    return [{"train": sorted(set(names) - set(names[at::count])), "val": names[at::count]} for at in range(count)]


@pytest.fixture
def rows(phantoms):
    return [
        row | {"label": ["reduced", "preserved"][at % 2]}
        for at, row in enumerate(movable_rows(phantoms / "mri.csv")[:12])
    ]


def study_of(rows, folds, folder, /, **settings):
    (folder / "splits.json").write_text(folds if isinstance(folds, str) else json.dumps(folds))
    given = {"table": write_rows(folder / "cases.csv", rows), "splits": folder / "splits.json", "out": folder / "run"}
    return UNFOLDED | given | settings


def test_the_files_folds_are_used_and_may_not_change_under_a_run(rows, tmp_path):
    run = locum.train("classify", **study_of(rows, folds_of([*NAMES, "not in the table"]), tmp_path))
    [folds] = json.loads((run.folder / "plan.json").read_text())["folds"]
    assert folds["labelled"] == {name: at % 3 for at, name in enumerate(NAMES)}
    assert "stratified" not in run.metrics["methods"]
    with pytest.raises(locum.InputError, match="has changed in 'fold'"):
        locum.train("classify", **study_of(rows, folds_of(NAMES[::-1]), tmp_path))


def test_the_file_is_found_beside_a_data_set_unless_folds_are_given(tmp_path):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    for at, name in enumerate(NAMES[:6]):
        saved(tmp_path / f"imagesTr/{name}_0000.nii.gz", np.random.default_rng(at).random((48, 48, 8), "f4"))
        saved(tmp_path / f"labelsTr/{name}.nii.gz", (blob(6) > 600).astype("u1"))
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "t2"}}))
    (tmp_path / "splits_final.json").write_text(json.dumps(folds_of(NAMES[:6])))
    given = {"table": tmp_path, "inputs": "t2", "weights": "none", "width": 4, "out": tmp_path / "run"}
    locum.train("segment", **given, dry_run=True)
    splits = opened("segment", tmp_path / "run/study.toml", out=tmp_path / "run").splits
    assert [splits.fold(case) for case in splits.cohorts["with a mask"]] == [0, 1, 2, 0, 1, 2]
    assert opened("segment", **given, folds=2).splits.folds == 2


@pytest.mark.parametrize("column", ["patient", "mri"])
def test_a_patient_or_an_image_in_two_folds_is_a_leak(rows, tmp_path, column):
    rows[1][column] = rows[0][column]
    with pytest.raises(locum.InputError, match=r"case mri001\) is in fold 1 .* fold 0, as case mri000. That is a leak"):
        opened("classify", **study_of(rows, folds_of(NAMES), tmp_path))


@pytest.mark.parametrize(
    ("folds", "settings", "cause"),
    [
        ("{", {}, "cannot be read as JSON"),
        ({"train": [], "val": []}, {}, "is not like nnU-Net's"),
        (folds_of(NAMES)[:1], {}, "needs two"),
        (folds_of(NAMES[1:]), {}, "no fold validates on 'mri000'"),
        ([*folds_of(NAMES), folds_of(NAMES)[0]], {}, "as an earlier one does"),
        ([each | {"train": NAMES} for each in folds_of(NAMES)], {}, "both trains and validates on 'mri000'"),
        ([each | {"train": each["train"][1:]} for each in folds_of(NAMES)], {}, "fold 0 leaves out 'mri001'"),
        ([*folds_of(NAMES), {"train": NAMES, "val": ["other"]}], {}, "fold 3 validates on no case"),
        (folds_of(NAMES), {"folds": 3}, "--splits and --folds both set the folds"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(rows, tmp_path, folds, settings, cause):
    with pytest.raises(locum.InputError, match=cause):
        opened("classify", **study_of(rows, folds, tmp_path, **settings))
