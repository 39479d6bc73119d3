"""Exports give what their models give, with no PyTorch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
import torch
from helpers import QUICK, read_rows, write_rows
from safetensors.torch import save_file

import locum
from locum.model.manifest import open_model
from locum.tasks.anomaly import demo as knees
from locum.tasks.classify import demo as hearts
from locum.tasks.match.config import Transformer
from locum.tasks.match.registration import detect
from locum.tasks.match.retina import Retina
from locum.tasks.segment import demo as heads

STORED = Path(__file__).parent / "stored"
TASKS = ("classify", "segment", "anomaly", "match")
WITHOUT_TRAINING_PACKAGES = """
import sys
from pathlib import Path

class Absent:
    def find_spec(name, *rest):
        if name in "torch timm monai safetensors onnx onnxscript sklearn matplotlib jinja2 einops tomlkit".split():
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent)
from locum.cli.app import main
for export in Path().glob("*/export"):
    sys.argv = ["locum", "predict", str(export), f"{export.parent}/cases.csv", "--out", f"{export.parent}/onnx"]
    try:
        main()
    except SystemExit as ended:
        assert not ended.code
sys.argv = ["locum", "predict", "shipped-retina", "match/cases.csv", "--out", "refused"]
main()
"""


def model_of(task):
    return STORED / f"{task}-format-1" / "model"


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Each task's export and cases, and what a process that cannot import PyTorch made of them."""
    folder, random = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0)
    for task in TASKS:
        locum.export(model_of(task), folder / task / "export")
    hearts.write_mri_cases(folder / "classify/cases.csv", 3, random)
    heads.write_cases(folder / "segment/cases.csv", 3, random)
    knees.write_cases(folder / "anomaly/cases.csv", 0, 2, random)
    pair = {name: STORED / f"match-format-1/{name}.jpg" for name in ("fixed", "moving")}
    write_rows(folder / "match/cases.csv", [{"case": "eye"} | pair])
    command = [sys.executable, "-c", WITHOUT_TRAINING_PACKAGES]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("task", TASKS)
def test_an_export_predicts_as_its_model_does(clinic, task):
    folder = clinic[0] / task
    expected = locum.load_model(model_of(task), precision="fp32").predict(folder / "cases.csv", folder / "torch")
    assert (folder / "onnx").exists(), clinic[1].stderr
    for ours, theirs in zip(expected, read_rows(folder / "onnx/predictions.csv"), strict=True):
        assert ours["status"] == "ok"
        for name, cell in ours.items():
            if isinstance(cell, str):
                assert theirs[name] == cell
            else:
                assert float(theirs[name]) == pytest.approx(cell, rel=0.01, abs=1e-4)
        if "transform" in ours:
            one, other = (locum.load_transform(folder / each / ours["transform"]) for each in ("torch", "onnx"))
            assert one.to_fixed([[90, 120]]) == pytest.approx(other.to_fixed([[90, 120]]), abs=0.05)
    for path in (folder / "torch").glob("*.nii.gz"):
        one, other = (nibabel.load(each).get_fdata() for each in (path, folder / "onnx" / path.name))
        assert (np.abs(one - other) > 1e-3).mean() < 1e-3


def test_a_model_that_needs_pytorch_says_so(clinic):
    assert (clinic[1].returncode, "Traceback" in clinic[1].stderr) == (2, False)
    assert "with a folder from 'locum export'" in clinic[1].stderr


def test_onnx_runtimes_telemetry_is_off_before_anything_can_load_it():
    script = "import os, sys, locum; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"1", b"False"]


def test_an_export_names_its_packages_and_no_path(clinic):
    needed = (clinic[0] / "segment/export/requirements.txt").read_text()
    assert "onnxruntime" in needed and "charset-normalizer" in needed
    assert "torch" not in needed and "pytest" not in needed
    for path in clinic[0].glob("*/export/*"):
        assert b'.py"' not in path.read_bytes() and str(Path(torch.__file__).parent).encode() not in path.read_bytes()


def test_the_transformer_finds_the_same_keypoints_at_any_zoom(tmp_path):
    stored = open_model(model_of("match"))
    config = stored.config.replace(network=Transformer(width=12))
    config = config.replace(preprocessing=config.preprocessing.replace(side=128))
    stored.manifest.model_copy(update={"config": config.model_dump(mode="json")}).write(tmp_path)
    torch.manual_seed(0)
    save_file(stored.task.network(config).state_dict(), tmp_path / "network-0.safetensors")
    models = [locum.load_model(folder) for folder in (tmp_path, locum.export(tmp_path, tmp_path / "export"))]
    pixels = locum.read(STORED / "match-format-1/fixed.jpg").array
    retina = Retina.of(pixels, config.preprocessing.replace(side=180))
    ours, theirs = (detect(retina, each.networks, config) for each in models)
    assert ours.points.max() > 128
    assert len(set(map(tuple, ours.points)) & set(map(tuple, theirs.points))) > 0.95 * len(ours.points)


def test_an_ensemble_of_3d_networks_gives_the_same_logits(phantoms, tmp_path):
    run = locum.train("classify", phantoms / "new.csv", **QUICK, network="video", out=tmp_path / "run")
    ours, theirs = (locum.load_model(folder) for folder in (run.model, locum.export(run.model, tmp_path / "export")))
    scans = np.random.default_rng(0).standard_normal((3, *ours.predictor.input_shapes[0][1:]))
    logits = [[network(scans)[0] for network in model.networks] for model in (ours, theirs)]
    np.testing.assert_allclose(*logits, atol=1e-5)
    assert not np.allclose(*logits[1], atol=1e-3)


def test_a_damaged_export_or_one_that_reads_elsewhere_is_refused(clinic, tmp_path):
    folder = shutil.copytree(clinic[0] / "classify/export", tmp_path / "export")
    graph = onnx.load(file := folder / "network-0.onnx")
    weights = max(graph.graph.initializer, key=lambda each: len(each.raw_data))
    (tmp_path / "private").write_bytes(weights.raw_data)
    damaged = [file.read_bytes()[:1000]]
    for location in ("../private", str(tmp_path / "private")):
        weights.raw_data = b"0"
        onnx.external_data_helper.set_external_data(weights, location)
        weights.ClearField("raw_data")
        damaged.append(graph.SerializeToString())
    for content in damaged:
        file.write_bytes(content)
        with pytest.raises(locum.InputError, match="is damaged"):
            locum.load_model(folder)


def test_an_export_overwrites_nothing_and_is_not_exported_again(clinic, tmp_path):
    with pytest.raises(locum.InputError, match="is in use"):
        locum.export(model_of("segment"), clinic[0] / "segment/export")
    with pytest.raises(locum.InputError, match="an export already"):
        locum.export(clinic[0] / "segment/export", tmp_path)
    assert json.loads((clinic[0] / "segment/export/model.json").read_text())["runtime"] == "onnx"
