"""The plan: what a dry run says and writes, what overrides it, and what a model and a report keep of it."""

import json
import re
import shutil
import tomllib

import numpy as np
import pytest
import tomlkit
from helpers import cli, opened, read_rows
from survival import STUDIES, results_of, tiny_study

import locum
from locum.study.plan_text import study_toml
from locum.tasks.classify.config import ClassifierNetwork


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    return {task: tiny_study(task, tmp_path_factory.mktemp(task)) | {"steps": 2} for task in STUDIES}


def nested(path, value):
    return {path[0]: nested(path[1:], value) if path[1:] else value}


def values_of(plan):
    return {entry.path: entry.value for entry in plan.entries()}


@pytest.mark.parametrize("task", STUDIES)
def test_the_dry_runs_file_repeats_the_study(task, studies, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("locum.study.study.Trainer", None)
        dry = locum.train(task, **studies[task], dry_run=True, out=tmp_path / "plan")
    assert [path.name for path in tmp_path.rglob("*")] == ["plan", "study.toml"]
    direct = locum.train(task, **studies[task], out=tmp_path / "direct")
    repeated = locum.train(task, config=dry.folder / "study.toml", out=dry.folder)
    assert results_of(repeated.folder) == results_of(direct.folder)
    assert repeated.metrics["plan"] == direct.metrics["plan"]


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("task", STUDIES)
def test_every_choice_has_a_reason_and_is_spelled_out(task, preset, studies, tmp_path):
    study = opened(task, **studies[task] | {"arms": None}, preset=preset, out=tmp_path / "run")
    (file := tmp_path / "study.toml").write_text(study_toml(study), encoding="utf-8")
    tables = tomllib.loads(file.read_text(encoding="utf-8"))["plan"]
    for path in values_of(study.plan):
        assert study.planner.reasons[path].endswith("."), path
        table = tables
        for name in path:
            table = table[name]
    # The file alone decides: under the other preset, it still gives this plan.
    other = {"default": "paper", "paper": "default"}[preset]
    file.write_text(file.read_text(encoding="utf-8").replace(f'preset = "{preset}"', f'preset = "{other}"'), "utf-8")
    assert values_of(opened(task, config=file, out=tmp_path / "run").plan) == values_of(study.plan)


@pytest.mark.parametrize("task", STUDIES)
def test_toml_overrides_every_number_and_switch(task, studies, tmp_path):
    study = opened(task, **studies[task], out=tmp_path / "run")
    settings = {name: value for name, value in studies[task].items() if name not in study.planner.shorthands}
    planned, options = values_of(study.plan), study.settings.gather(settings | {"out": tmp_path, "plan_for": "cpu"})
    for path, value in planned.items():
        if isinstance(value, bool | float) and value:
            other = False if value is True else value * 0.99 if value != 1 else 1.5 if "upscale" in path else 0.9
            planner = type(study.planner)(False, {}, planned | {path: other})
            assert values_of(study.task.make_plan(options, study.experiment.data, planner))[path] == other, path


def test_other_choices_follow_an_override_and_an_option_wins_over_it(studies, tmp_path):
    def planned(plan, **options):
        return opened("segment", **studies["segment"] | options, plan=plan, out=tmp_path / "run").plan

    assert planned({}).patch.size == (1, 32, 32)
    assert planned({"Preprocessing": {"grid": {"spacing": [8, 2]}}}).patch.size == (1, 48, 48)
    assert not planned({"augmentation": {"flip": False}, "sliding-window": {"flip-tta": True}}).sliding_window.flip_tta
    assert planned({"patch": {"size": [1, 48, 48]}}, patch="32,64").patch.size == (1, 32, 64)
    corrected = nested(("preprocessing", "inputs", "T1"), {"modality": "ct", "normalisation": "median_tissue"})
    assert planned(corrected).preprocessing.inputs["t1"].normalisation == "ct"


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"augmentation": {"flips": False}}, "has no 'augmentation.flips'. Did you mean 'augmentation.flip'"),
        ({"augmentation": {"rotation": -3}}, r"plan\.augmentation\.rotation -3: Input should be greater"),
        ({"patch": {"size": [1, 40, 40]}}, r"plan\.patch\.size .*multiples of 16"),
        ({"patch": {"dimensions": "3d", "size": [1, 32, 32]}}, "needs several slices"),
        ({"network": {"encoder": "resnet34", "weights": "resnet18.a1_in1k"}}, "not those of the encoder"),
    ],
)
def test_a_wrong_override_is_named(studies, tmp_path, plan, cause):
    with pytest.raises(locum.InputError, match=cause):
        opened("segment", **studies["segment"] | {"weights": None}, plan=plan, out=tmp_path / "run")


def test_the_command_line_prints_the_plan_and_the_report_states_what_was_chosen(studies, tmp_path):
    options = "--inputs t1 --weights none --width 4 --steps 1 --folds 2 --dry-run --out plan"
    dry = cli("train", "segment", studies["segment"]["table"], *options.split(), cwd=tmp_path)
    assert re.search(r"flipped left to right: yes +No label keeps to one side\.", dry.stdout), dry.stderr
    assert re.search(r"width: 4 +Set by --width\.", dry.stdout)
    assert "is in use" in cli("train", "segment", studies["segment"]["table"], *options.split(), cwd=tmp_path).stderr

    document = tomlkit.parse((file := tmp_path / "plan/study.toml").read_text(encoding="utf-8"))
    document["plan"]["augmentation"]["flip"] = False
    file.write_text(tomlkit.dumps(document), encoding="utf-8")
    with pytest.raises(locum.InputError, match="--preset would not change it"):
        locum.train("segment", config=file, preset="paper", out=tmp_path / "run")
    run = locum.train("segment", config=file, out=tmp_path / "run")
    for page in (run.report, run.model / "README.md"):
        assert "flipped left to right: no" in page.read_text(encoding="utf-8")
    with pytest.raises(locum.InputError, match=r"plan\.augmentation\.flip was False, and is now True"):
        locum.train("segment", config=file, plan={"augmentation": {"flip": True}}, out=tmp_path / "run")


def test_a_model_predicts_by_its_own_numbers_and_not_by_the_codes(run, phantoms, tmp_path, monkeypatch):
    def probability(model):
        return locum.load_model(model).predict({"mri": phantoms / "volumes/new000.nii.gz"})[0]["p_reduced"]

    before = probability(run.model)
    monkeypatch.setattr(ClassifierNetwork.model_fields["centre_in_plane"], "default", 0.1)
    assert probability(run.model) == before
    stored = json.loads((shutil.copytree(run.model, tmp_path / "model") / "model.json").read_text())
    stored["description"]["network"]["centre_in_plane"] = 0.1
    (tmp_path / "model/model.json").write_text(json.dumps(stored))
    assert probability(tmp_path / "model") != pytest.approx(before, abs=1e-3)


def test_no_path_of_initial_weights_leaves_the_hospital(studies, tmp_path):
    given = studies["classify"] | {"arms": "baseline", "folds": 1}
    first = locum.train(
        "pretrain", given["table"], inputs="mri", weights="none", width=4, steps=1, out=tmp_path / "mae"
    )
    plan = {"network": {"weights": str(first.model)}}
    run = locum.train("classify", **given | {"weights": None}, plan=plan, out=tmp_path / "run")
    for path in (run.report, run.folder / "metrics.json", *run.model.glob("*.[jm]*")):
        assert tmp_path.name not in path.read_text(encoding="utf-8")
    with pytest.raises(locum.InputError, match="saw 8 scan"):
        locum.train("classify", **given | {"weights": None, "folds": 2}, plan=plan, out=tmp_path / "leaky")


def test_a_fold_is_scored_by_the_predictor_that_users_run(studies, tmp_path, monkeypatch):
    monkeypatch.setattr("locum.tasks.classify.predict.ClassifyPredictor.assess", lambda *given: np.log([0.25, 0.75]))
    run = locum.train("classify", **studies["classify"], out=tmp_path / "run")
    assert {round(float(row["score_reduced"]), 6) for row in read_rows(run.folder / "out_of_fold.csv")} == {0.75}
