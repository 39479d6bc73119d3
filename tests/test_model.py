"""Saved models: predicting, evaluating, and opening what earlier releases stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import movable_rows, read_rows, row_of, saved, write_rows
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import locum
from locum.model.saved import Model
from locum.report.pages import write_report

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def model(run):
    return locum.load_model(run.model)


def test_saved_networks_predict_what_they_did_before_saving(run, phantoms, tmp_path):
    moved = locum.load_model(shutil.copytree(run.model, tmp_path / "moved"))
    rows = [row for row in read_rows(run.folder / "out_of_fold.csv") if row["arm"] == moved.manifest.arm]
    config, cases = moved.folder.config, movable_rows(phantoms / "mri.csv")
    point, lows = config.operating_point, (1, *config.network.attenuations)
    for fold, network in enumerate(moved.networks):
        tested = [number for number, row in enumerate(rows) if row["fold"] == str(fold)]
        parts = np.array([moved.predictor.infer(row_of(mri=cases[each]["mri"]), [network]).logits for each in tested])
        # Each fold weights the mean and the peaks as the other folds suggest, and the saved model as all of them do.
        tried = [softmax(pair @ parts, axis=1)[:, 1] for low in lows for pair in np.array([(1, low), (low, 1)])]
        assert pytest.approx([float(rows[each]["score_reduced"]) for each in tested], abs=1e-4) in map(list, tried)
        predicted = Model(moved.folder, moved.predictor, [network]).predict(phantoms / "mri.csv")
        expected = softmax(point.scale * (point.part_weights @ parts) + point.bias, axis=1)[:, 1]
        assert [predicted[each]["p_reduced"] for each in tested] == pytest.approx(expected, abs=1e-4)


def test_one_bad_case_does_not_stop_the_others(model, phantoms, tmp_path):
    scan = phantoms / "volumes/new000.nii.gz"
    cells = {"../up": scan, "gone": "gone.nii", "empty": "", "clip": phantoms / "clips/echo000.avi", "=1+1": scan}
    table = write_rows(tmp_path / "cases.csv", [{"case": case, "mri": path} for case, path in cells.items()])
    model.predict(table, tmp_path / "out", saliency=True)
    rows = read_rows(tmp_path / "out/predictions.csv")
    assert list(rows[0]) == [
        "case",
        "status",
        "warning",
        "predicted",
        "p_preserved",
        "p_reduced",
        "uncertainty",
        "saliency",
    ]
    assert [row["status"] == "ok" for row in rows] == [True, False, False, False, True]
    assert rows[4]["case"] == "'=1+1"
    assert float(rows[0]["p_preserved"]) + float(rows[0]["p_reduced"]) == pytest.approx(1)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "predictions.csv",
        rows[0]["saliency"],
        rows[4]["saliency"],
    }


def test_evaluation_scores_the_models_own_predictions(run, model, phantoms, tmp_path):
    findings = locum.evaluate(run.model, phantoms / "new.csv", tmp_path, subgroups=["site"])
    truth = np.array([row["label"] == "reduced" for row in read_rows(phantoms / "new.csv")])
    predicted = model.predict(phantoms / "new.csv")
    figures = findings["arms"][model.manifest.arm]
    assert figures["auc"]["value"] == pytest.approx(roc_auc_score(truth, [row["p_reduced"] for row in predicted]))
    assert (
        figures["sensitivity"]["value"] == np.array([row["predicted"] == "reduced" for row in predicted])[truth].mean()
    )
    assert "external test" in (tmp_path / "report.html").read_text()


def test_evaluation_refuses_a_training_scan_under_any_name(run, phantoms, tmp_path):
    seen = locum.read(phantoms / "volumes/mri003.nii.gz")
    rows = movable_rows(phantoms / "new.csv")
    rows[5]["mri"] = saved(
        tmp_path / "renamed.nii", seen.array[::-1].astype(np.float32), seen.affine @ np.diag([-1, 1, 1, 1])
    )
    table = write_rows(tmp_path / "outside.csv", rows)
    with pytest.raises(locum.InputError, match=r"(?s)trained on 1 of these.*row 7"):
        locum.evaluate(run.model, table, tmp_path / "out")
    locum.evaluate(run.model, table, tmp_path / "out", allow_seen=True)
    assert "trained on 1 of these" in (tmp_path / "out/report.html").read_text()


def test_evaluation_of_one_class_gives_what_it_can(run, phantoms, tmp_path):
    rows = [row for row in movable_rows(phantoms / "new.csv") if row["label"] == "preserved"]
    [figures] = locum.evaluate(run.model, write_rows(tmp_path / "one.csv", rows), tmp_path / "out")["arms"].values()
    assert figures["auc"]["value"] is None
    assert 0 <= figures["specificity"]["value"] <= 1


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("model.json", b'"format": 2', b'"format": 99', "Upgrade Locum"),
        ("model.json", b'"resnet18"', b'"local-dir:elsewhere"', "no network named"),
        ("model.json", b'"classes": [', b'"kinds": [', "damaged"),
        ("network-1.safetensors", b"head.weight", b"tail.weight", "damaged"),
    ],
)
def test_a_strange_model_folder_is_refused(run, tmp_path, file, old, new, cause):
    path = shutil.copytree(run.model, tmp_path / "model") / file
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(locum.InputError, match=cause):
        locum.load_model(tmp_path / "model")


def ring(radius):
    """Made from a formula and kept here, so that the stored answers do not depend on the demo's phantoms."""
    x, y, z = np.indices((32, 32, 6))
    distance = np.hypot(x - 15, y - 17) / (1 - z / 12)
    return (
        160 + 240 * (distance < radius) - 100 * (abs(distance - radius - 1.3) < 1.3) + 9 * np.sin(x * y + z)
    ).astype("f4")


@pytest.mark.parametrize("stored", sorted(STORED.glob("classify-*")), ids=lambda path: path.name)
def test_stored_runs_still_open_and_predict_the_same(stored, tmp_path):
    """Never regenerate these folders: they stand for what users have kept."""
    model = locum.load_model(stored / "model")
    for radius, expected in json.loads((stored / "expected.json").read_text()).items():
        [result] = model.predict({"mri": saved(tmp_path / "ring.nii", ring(float(radius)))})
        assert result["p_reduced"] == pytest.approx(expected, abs=2e-3)
    shutil.copy(stored / "metrics.json", tmp_path)
    assert (
        json.loads((stored / "metrics.json").read_text())["verdict"]["headline"] in write_report(tmp_path).read_text()
    )
