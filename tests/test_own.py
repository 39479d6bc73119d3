"""A user's own folds, encoder, teacher and task."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import QUICK, cli, movable_rows, opened, read_rows, saved, write_rows
from safetensors.torch import load_file, save_file
from survival import tiny_study

import locum
from locum.networks.slices import SliceEncoder
from locum.networks.unet import TimmEncoder, UNet
from locum.tasks.segment.demo import write_cases

STORED = Path(__file__).parent / "stored"
BY_SITE = {name: value for name, value in QUICK.items() if name != "folds"} | {"split_by": "Site"}


@pytest.fixture
def sited(phantoms):
    sites = ["site 10", "Site 2", "site 2", "site 1"] * 10
    rows = [row | {"site": site} for row, site in zip(movable_rows(phantoms / "mri.csv"), sites, strict=True)]
    return [*rows[:-1], rows[-1] | {"site": "tiny"}]


def test_each_site_is_left_out_in_turn(sited, tmp_path):
    run = locum.train("classify", write_rows(tmp_path / "cases.csv", sited), **BY_SITE, out=tmp_path / "run")
    folds = {row["case"]: int(row["fold"]) for row in read_rows(run.folder / "out_of_fold.csv")}
    assert folds == {row["case"]: ["site 1", "site 2", "site 10", "tiny"].index(row["site"].lower()) for row in sited}
    assert "leaving out each Site in turn" in run.report.read_text()
    assert "tiny" not in run.report.read_text()  # Its name could point to its one patient.
    assert run.metrics["subgroups"]["Site"]["site 10"]["cases"] == 10
    sited[0]["site"] = "site 1"
    with pytest.raises(locum.InputError, match="mri000 has changed in 'fold'"):
        locum.train("classify", write_rows(tmp_path / "cases.csv", sited), **BY_SITE, out=tmp_path / "run")


def test_a_left_out_site_is_left_out_of_the_teachers_table_too(sited, taught, tmp_path):
    echoes = movable_rows(taught["teacher_cases"])
    echoes = [row | {"site": "SITE 1" if number < 6 else "elsewhere"} for number, row in enumerate(echoes)]
    tables = {"table": write_rows(tmp_path / "a.csv", sited), "teacher_cases": write_rows(tmp_path / "b.csv", echoes)}
    study = opened("classify", **taught | tables | {"folds": None, "split_by": "site"}, out=tmp_path / "run")
    for stage in study.stages:
        cohorts = study.splits.training(stage, study.splits.all[0]).values()
        assert "site 1" not in {case.row["site"].lower() for cases in cohorts for case in cases}


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        ({"site": ""}, {}, r"row 2 \(case mri000\), column 'Site': the cell is empty"),
        ({"patient": "mri001"}, {}, "the same patient or image is 'site 10'"),
        ({}, {"split_by": "sight"}, "no column 'sight'. Did you mean 'site'"),
        ({}, {"split_by": "label"}, "in 1 of the 2 folds"),
        ({}, {"folds": 3}, "Give one"),
    ],
)
def test_folds_that_cannot_be_are_refused(sited, tmp_path, change, settings, cause):
    table = write_rows(tmp_path / "cases.csv", [sited[0] | change, *sited[1:12]])
    with pytest.raises(locum.InputError, match=cause):
        opened("classify", table=table, **BY_SITE | settings, out=tmp_path / "run")


@pytest.mark.parametrize(
    "name", ["test_efficientnet", "test_convnext", "test_vit", "densenet121", "swin_tiny_patch4_window7_224"]
)
def test_timms_families_serve_as_encoders(name):
    scans = torch.randn(2, 1, 3, 32, 48)
    assert UNet(TimmEncoder(name, 3, None), 2, is_3d=False, light_width=128)(scans)[0].shape == (2, 2, 1, 32, 48)
    encoder = SliceEncoder(name, 1, (32, 48), None, 2)
    assert encoder(scans).mean((2, 3, 4)).shape == (2, encoder.width)


def test_a_network_of_one_size_classifies_at_that_size():
    encoder = SliceEncoder("levit_conv_128s", 1, (224, 224), None, 0)
    assert encoder(torch.randn(2, 1, 1, 224, 224)).mean((2, 3, 4)).shape == (2, encoder.width)
    with pytest.raises(locum.InputError, match="--size SLICES,224,224"):
        SliceEncoder("levit_conv_128s", 1, (64, 64), None, 2)


def test_an_encoder_starts_from_a_file_of_its_own_weights(tmp_path):
    weights = timm.create_model("test_convnext").state_dict()
    save_file(weights, file := tmp_path / "own.safetensors")
    given = tiny_study("segment", tmp_path) | {"width": None, "weights": file, "steps": 1, "learning_rate": 1e-9}
    run = locum.train("segment", **given | {"folds": 1}, encoder="test_convnext", out=tmp_path / "run")
    name = "stages.1.blocks.0.mlp.fc1.weight"
    torch.testing.assert_close(
        load_file(run.model / "network-0.safetensors")[f"unet.encoder.backbone.{name}"], weights[name]
    )
    assert locum.load_model(run.model).predict(given["table"])[0]["status"] == "ok"
    for encoder, cause in [
        (None, "do not fit"),
        ("resnet81", "Did you mean"),
        ("maxvit_tiny_tf_224", "one picture size only"),
    ]:
        with pytest.raises(locum.InputError, match=cause):
            locum.train("segment", **given, encoder=encoder, out=tmp_path / "refused")


def test_a_saved_segmenter_teaches_unchanged_and_scores_as_it_does_alone(tmp_path):
    teacher = shutil.copytree(STORED / "segment-format-1/model", tmp_path / "teacher")
    write_cases(table := tmp_path / "cases.csv", 6, np.random.default_rng(5))
    given = {"inputs": "t1", "weights": "none", "width": 4, "steps": 2, "folds": 2, "arms": "teacher,student"}
    run = locum.train("segment", table, **given, keep_masks=0.8, teacher_model=teacher, out=tmp_path / "run")
    assert run.metrics["arm_details"]["teacher"]["steps"] == []
    assert run.metrics["arms"]["teacher"]["dice"]["value"] > 0.6
    assert run.metrics["cohorts"]["labelled by the teacher"]["cases"] == 1
    assert str(tmp_path) not in run.report.read_text()
    with pytest.raises(locum.InputError, match="saw 6 scan"):
        locum.train("segment", table, **given, teacher_model=run.model, out=tmp_path / "leaky")
    with pytest.raises(locum.InputError, match="is of another task"):
        locum.train("segment", table, **given, teacher_model="shipped-retina", out=tmp_path / "wrong")


@pytest.mark.parametrize("positive", ["reduced", "preserved"])
def test_a_saved_classifier_teaches_the_classes_that_are_meant(run, phantoms, tmp_path, positive):
    rows = [row | {"cine": row["mri"]} for row in movable_rows(phantoms / "new.csv")]
    given = QUICK | {"positive": positive, "teacher_inputs": "cine", "teacher_model": run.model}
    taught = locum.train("classify", write_rows(tmp_path / "cases.csv", rows), **given, out=tmp_path / "run")
    assert taught.metrics["arms"]["teacher"]["auc"]["value"] > 0.75
    seen = json.loads((run.model / "model.json").read_text())["seen"]
    assert json.loads((taught.model / "model.json").read_text())["seen_before"] == [seen]


def test_an_unpaired_teacher_may_bring_the_table_that_it_learned_from(taught, tmp_path):
    own = QUICK | {"inputs": "ultrasound", "folds": 1}
    teacher = locum.train("classify", taught["teacher_cases"], **own, out=tmp_path / "teacher")
    given = taught | dict.fromkeys(["teacher_inputs", "teacher_weights", "teacher_width"])
    run = locum.train("classify", **given, teacher_model=teacher.model, out=tmp_path / "run")
    assert list(run.metrics["arms"]) == ["baseline", "student", "control"]


def test_the_shipped_matcher_teaches(tmp_path):
    given = tiny_study("match", tmp_path) | {"steps": 1, "teacher_width": None, "weights": None}
    run = locum.train("match", **given, teacher_model="shipped-retina", out=tmp_path / "run")
    shipped = load_file(Path(locum.__file__).parent / "model/retina/network-0.safetensors")
    [student] = opened("match", **given, teacher_model="shipped-retina", out=run.folder).arms
    torch.testing.assert_close(student.stage.teacher.network().state_dict(), shipped)
    assert list(run.metrics["arms"]) == ["student"]


def test_the_manuals_task_learns_and_is_a_command_once_it_is_installed(tmp_path):
    site = tmp_path / "site"
    (record := site / "regression-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: regression\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[locum.tasks]\nregression = regression\n")
    shutil.copy(Path(__file__).parents[1] / "docs/examples/regression.py", site)
    random, distance = np.random.default_rng(0), np.hypot(*np.indices((32, 32, 8))[:2] - 16)
    rows = [
        {
            "case": age,
            "age": age,
            "mri": saved(tmp_path / f"{age}.nii", (distance < age / 6) + random.random(distance.shape)),
        }
        for age in range(20, 80, 2)
    ]
    options = ["--inputs", "mri", "--label", "age", "--folds", "2", "--steps", "150", "--out", tmp_path / "run"]
    trained = cli("train", "regression", write_rows(tmp_path / "ages.csv", rows), *options, PYTHONPATH=str(site))
    assert trained.returncode == 0, trained.stderr
    found = np.array(
        [[float(row[name]) for name in ("predicted", "truth")] for row in read_rows(tmp_path / "run/out_of_fold.csv")]
    )
    expected = 1 - np.square(found[:, 0] - found[:, 1]).mean() / found[:, 1].var()
    assert json.loads((tmp_path / "run/metrics.json").read_text())["arms"]["baseline"]["r2"]["value"] == pytest.approx(
        expected
    )
    assert expected > 0.7

    def ran(*arguments):
        result = cli(*arguments, cwd=tmp_path, PYTHONPATH=str(site))
        assert result.returncode == 0, result.stderr

    ran("export", "run/model", "--out", "export")
    ran("evaluate", "export", "ages.csv", "--allow-seen", "--out", "scores")
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["arms"]["baseline"]["r2"]["value"] > 0.7


def test_the_manuals_task_is_short_and_imports_one_module_of_locum():
    text = (Path(__file__).parents[1] / "docs/examples/regression.py").read_text()
    assert len(text.splitlines()) < 70
    assert [line for line in text.splitlines() if "locum" in line] == ["from locum import extend"]
