"""Stored models open, those of format 1 through the migration. Never regenerate them: they stand for users' own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import blob, saved

import locum
from locum.model.manifest import MODEL_FORMAT, open_model
from locum.report.pages import write_report
from locum.tasks import TASKS

STORED = Path(__file__).parent / "stored"
OTHERS = json.loads((STORED / "other-format-1/expected.json").read_text())


@pytest.fixture(autouse=True)
def manuals_task(monkeypatch):
    monkeypatch.setitem(TASKS, "regression", "regression")
    monkeypatch.syspath_prepend(STORED.parents[1] / "docs/examples")


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*/model.json")), ids=lambda path: "/".join(path.parts[-3:-1]))
def test_a_stored_model_takes_no_number_from_the_code(file):
    before, model = file.read_bytes(), open_model(file.parent)
    assert model.manifest.format == MODEL_FORMAT
    assert json.loads(json.dumps(model.manifest.config)) == model.config.model_dump(mode="json")
    assert file.read_bytes() == before


@pytest.mark.parametrize("name", OTHERS)
def test_an_export_a_narrow_video_network_and_a_model_with_no_network_predict_as_they_did(name, tmp_path):
    model = locum.load_model(STORED / "other-format-1" / name, precision="fp32")
    scan = saved(tmp_path / "a.nii", blob(6), np.diag([4.0, 4, 8, 1]))
    [row] = model.predict(dict.fromkeys(model.predictor.reads, scan))
    assert {column: row[column] for column in OTHERS[name]} == pytest.approx(OTHERS[name], rel=0.02, abs=1e-4)
    assert len(model.networks) == (name != "anomaly-baseline")


@pytest.mark.parametrize(
    ("task", "expected"), [("match", (-2.678709, 0.0012193, -2.678323)), ("anomaly", (0.104082, 0.183818, 0.221761))]
)
def test_a_network_of_format_1s_paper_preset_keeps_its_layers(task, expected):
    """The figures are the mean, the deviation and one pixel of what the release that trained it gave."""
    pixels = np.sin(np.arange(64 * 64) ** 1.5 / 50).reshape(1, 1, 64, 64)
    inputs = [pixels] if task == "match" else [pixels[None], np.ones((1, 1, 256)), np.array(1)]
    output = locum.load_model(STORED / f"other-format-1/{task}-paper", precision="fp32").networks[0](*inputs)[0]
    assert (output.mean(), output.std(), output.ravel()[2000]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("task", "expected"), json.loads((STORED / "format-2/expected.json").read_text()).items())
def test_a_model_and_a_run_of_format_2_give_what_they_did(task, expected, tmp_path):
    model = locum.load_model(STORED / "format-2" / task, precision="fp32")
    scans = {name: STORED / f"match-format-1/{name}.jpg" for name in ("fixed", "moving")}
    for name, radius in {"flair": 6, "t1": 0}.items():
        scans[name] = saved(tmp_path / f"{name}.nii", blob(radius), np.diag([4.0, 4, 8, 1]))
    [row] = model.predict({column: scans[column] for column in model.predictor.reads})
    assert {column: row[column] for column in expected} == pytest.approx(expected, rel=0.1 if task == "match" else 0.02)
    shutil.copy(STORED / "format-2" / task / "metrics.json", tmp_path)
    assert "ood warnings" in write_report(tmp_path).read_text(encoding="utf-8").lower()


@pytest.mark.parametrize(("old", "new"), [('"preparation"', '"lost"'), ('"networks": 2', '"networks": "two"')])
def test_a_damaged_model_of_format_1_is_named_as_such(tmp_path, old, new):
    file = shutil.copytree(STORED / "segment-format-1/model", tmp_path / "model") / "model.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(locum.InputError, match="is damaged"):
        locum.load_model(file.parent)
