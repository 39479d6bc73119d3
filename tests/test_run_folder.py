"""Who may read what a study writes, and how any arm becomes a model."""

import os
import shutil
import stat
import sys

import numpy as np
import pytest
from helpers import read_rows
from scipy.special import softmax

import locum


def readable_by_others(folder):
    def walk(path):
        if not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            return []
        return [each for child in path.iterdir() for each in walk(child)] if path.is_dir() else [path]

    return {path.relative_to(folder).as_posix() for path in walk(folder)}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_only_the_model_and_the_report_are_readable_by_others(taught, phantoms, tmp_path):
    before = os.umask(0o022)
    try:
        run = locum.train("classify", **taught, arms="baseline", out=tmp_path / "run")
        locum.load_model(run.model).predict(phantoms / "new.csv", tmp_path / "predictions")
        locum.evaluate(run.model, phantoms / "new.csv", tmp_path / "external")
    finally:
        os.umask(before)
    tmp_path.chmod(0o755)
    reports = {f"{folder}/{name}" for folder in ("run", "external") for name in ("report.html", "metrics.json")}
    for pattern in ("*/figures/*.svg", "*/tables/*.csv"):
        reports |= {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob(pattern)}
    assert readable_by_others(tmp_path) == reports | {f"run/model/{file.name}" for file in run.model.iterdir()}


def test_a_cut_schedule_is_reported(run):
    assert any("--steps cut training to" in note for note in run.metrics["notes"])
    assert "--steps cut training to" in (run.model / "README.md").read_text()


def test_the_better_arm_is_saved_and_the_choice_is_owned_up_to(run):
    aucs = {arm: run.metrics["arms"][arm]["auc"]["value"] for arm in ("student", "baseline")}
    assert run.metrics["model"]["arm"] == max(aucs, key=aucs.get)
    assert "flatters" in (run.model / "README.md").read_text() and "flatters" in run.report.read_text()


def test_any_arm_becomes_a_model_without_training_again(run, phantoms, tmp_path):
    teacher = locum.load_model(locum.export(run.folder, tmp_path / "teacher", arm="Teacher", pytorch=True))
    assert (teacher.manifest.arm, teacher.predictor.reads) == ("teacher", ["ultrasound"])
    assert "of the teacher arm" in (tmp_path / "teacher/README.md").read_text()

    control = locum.load_model(locum.export(run.model, tmp_path / "control", arm="control"))
    assert (control.manifest.arm, control.manifest.runtime) == ("control", "onnx")
    scored = next(row for row in read_rows(run.folder / "out_of_fold.csv") if row["arm"] == "control")
    case = next(row for row in control._rows(phantoms / "mri.csv") if row.case == scored["case"])
    logits = control.predictor.infer(case, [control.networks[int(scored["fold"])]]).logits
    lows = control.folder.config.network.attenuations
    weights = np.array([(1, 1), *((1, low) for low in lows), *((low, 1) for low in lows)])  # The fold chose one.
    scores = softmax(weights @ logits, axis=1)[:, 1]
    assert np.abs(scores - float(scored["score_reduced"])).min() < 1e-3


def test_an_arm_that_is_not_there_names_its_cause(run, tmp_path):
    with pytest.raises(locum.InputError, match="Did you mean 'teacher'"):
        locum.export(run.folder, tmp_path / "out", arm="teachr")
    shutil.copytree(run.model, tmp_path / "moved/model")
    with pytest.raises(locum.InputError, match="still has its 'stages' folder"):
        locum.export(tmp_path / "moved/model", tmp_path / "out", arm="teacher")
    assert not (tmp_path / "out").exists()
