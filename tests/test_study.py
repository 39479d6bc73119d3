"""Whole studies, on phantoms."""

import json
import math
import re
from collections import defaultdict

import cv2
import numpy as np
import pytest
import torch
from helpers import QUICK, movable_rows, read_rows, saved, write_rows
from safetensors.torch import load_file
from sklearn import metrics

import locum
from locum.study import budget, study
from locum.tasks.classify import method


def plan_of(run):
    return json.loads((run.folder / "plan.json").read_text())


def test_the_run_folder_holds_its_files_and_no_cache(run):
    names = {path.name for path in run.folder.iterdir()}
    files = {"plan.json", "metrics.json", "out_of_fold.csv", "report.html", "cases.html"}
    assert names == files | {"out_of_fold.json", "splits_final.json", "model", "stages", "figures", "tables"}
    assert json.loads((run.folder / "metrics.json").read_text()) == json.loads(json.dumps(run.metrics))


@pytest.mark.parametrize("arm", ["teacher", "baseline", "student", "control"])
def test_every_arm_learns_and_its_figures_follow_from_its_predictions(run, arm):
    rows = [row for row in read_rows(run.folder / "out_of_fold.csv") if row["arm"] == arm]
    folds = plan_of(run)["folds"][0]["teacher" if arm == "teacher" else "labelled"]
    assert {row["case"]: int(row["fold"]) for row in rows} == folds
    truth, called = (np.array([row[column] == "reduced" for row in rows]) for column in ("label", "predicted"))
    score, probability = ([float(row[f"{kind}_reduced"]) for row in rows] for kind in ("score", "p"))
    expected = {
        "auc": metrics.roc_auc_score(truth, score),
        "average_precision": metrics.average_precision_score(truth, score),
        "sensitivity": metrics.recall_score(truth, called),
        "specificity": metrics.recall_score(~truth, ~called),
        "brier": metrics.brier_score_loss(truth, probability),
    }
    figures = run.metrics["arms"][arm]
    assert {name: figure["value"] for name, figure in figures.items()} == pytest.approx(expected)
    assert all(figure["low"] <= figure["value"] <= figure["high"] for figure in figures.values())
    assert expected["auc"] > 0.7


def test_comparisons_are_paired_differences_whose_intervals_agree_with_their_tests(run):
    arms, compared = run.metrics["arms"], run.metrics["comparisons"]
    assert list(compared) == ["student - baseline", "student - control", "control - baseline"]
    figure = compared["student - baseline"]["auc"]
    assert figure["value"] == pytest.approx(arms["student"]["auc"]["value"] - arms["baseline"]["auc"]["value"])
    for each in (each for figures in compared.values() for each in figures.values()):
        assert (each["p"] < 0.05) != (each["low"] <= 0 <= each["high"])
    assert "p_delong" in figure
    assert "p_unadjusted" in compared["control - baseline"]["auc"]


def test_what_may_leave_the_hospital_holds_no_id_path_or_picture(run, phantoms):
    private = re.compile(rf"(mri|echo)\d{{3}}|\.nii|\.avi|image/png|{re.escape(phantoms.parent.name)}")
    files = [*run.folder.glob("figures/*"), *run.folder.glob("tables/*")]
    for path in (run.report, run.folder / "metrics.json", run.model / "model.json", run.model / "README.md", *files):
        assert not private.search(re.sub(r"base64,[^\"]+", "", path.read_text())), path
    assert list(run.metrics["subgroups"]["site"]) == ["north", "south"]
    assert (run.folder / "cases.html").read_text().count("image/png") == 8
    assert not re.search(r"https?:|<script|<link", run.report.read_text())


def test_a_seeded_arm_repeats_exactly_whatever_else_is_trained(taught, tmp_path):
    def scores(name, **more):
        folder = locum.train("classify", **taught | more, out=tmp_path / name).folder
        return [row for row in read_rows(folder / "out_of_fold.csv") if row["arm"] == "student"]

    alone = scores("alone", arms="student")
    assert alone == scores("together")
    assert alone != scores("reseeded", arms="student", seed=1)


def test_baseline_student_and_control_differ_only_in_their_loss(taught, tmp_path, monkeypatch):
    seen, real = [], study.Trainer

    def spy(spec, steps, seed, fabric):
        start, batches = spec.result.head.weight.detach().clone(), []
        monkeypatch.setattr(
            method, "random_erase", lambda *given, **how: batches.append(erase(*given, **how)) or batches[-1]
        )
        list(training := real(spec, steps, seed, fabric))
        seen.append((start, torch.cat(batches), spec.result.head.weight.detach().clone()))
        return training

    erase = method.random_erase
    monkeypatch.setattr(study, "Trainer", spy)
    locum.train("classify", **taught | {"folds": 1}, out=tmp_path / "run")
    _, _, baseline, student, control = seen
    for other in (baseline, control):
        assert [torch.equal(*pair) for pair in zip(student, other, strict=True)] == [True, True, False]


def test_each_case_meets_a_teachers_case_of_the_class_that_means_the_same(taught, phantoms, tmp_path, monkeypatch):
    opposite = {"reduced": "preserved", "preserved": "reduced"}
    rows = [
        row | {"label": opposite[row["label"]], "truly": row["label"]} for row in movable_rows(phantoms / "echo.csv")
    ]
    met, real = defaultdict(set), method.unpaired_targets

    def spy(outputs):
        partner = real({case: case for case in outputs})

        def targets(case, random):
            chosen = partner(case, random)
            met[case.row["label"]].add(chosen.row)
            return outputs[chosen]

        return targets

    monkeypatch.setattr(method, "unpaired_targets", spy)
    given = {"teacher_cases": write_rows(tmp_path / "echo.csv", rows), "teacher_positive": "preserved", "folds": 1}
    locum.train("classify", **taught | given, out=tmp_path / "run")
    assert {label: {row["truly"] for row in rows} for label, rows in met.items()} == {name: {name} for name in opposite}
    assert all(len(rows) > 1 for rows in met.values())


def test_the_paper_preset_has_its_six_rows_and_both_controls(taught, tmp_path):
    small = {"preset": "paper", "arms": "all", "width": 16, "depth": 1, "size": "8,32,32", "distil": "features"}
    run = locum.train("classify", **taught | small, out=tmp_path / "run")
    assert {arm: stages[-1] for arm, stages in plan_of(run)["arms"].items()} == {
        "teacher": "teacher",
        "labels_only": "supervised",
        "pretrained": "pretrain+supervised",
        "distilled": "distil",
        "pretrained_distilled": "pretrain+distil",
        "student": "pretrain+finetune+distil",
        "baseline": "pretrain+finetune+continue",
        "control": "pretrain+finetune+smooth",
    }
    assert run.metrics["arms"].keys() == plan_of(run)["arms"].keys()


def test_the_paper_preset_trains_at_full_size_on_millimetre_volumes(taught, tmp_path):
    random = np.random.default_rng(0)
    rows = [
        {"case": name, "mri": saved(tmp_path / f"{name}.nii", random.random(shape, np.float32))}
        for name, shape in {"large": (20, 20, 8), "thin": (20, 20, 6)}.items()
    ]
    full = {"preset": "paper", "width": None, "teacher_width": None, "folds": 1, "steps": 1, "arms": "student"}
    unlabelled = write_rows(tmp_path / "unlabelled.csv", rows)
    run = locum.train("classify", **taught | full, unlabelled=unlabelled, out=tmp_path / "run")
    weights = load_file(run.model / "network-0.safetensors")
    assert weights["encoder.embedding.weight"].shape == (768, 8**3)
    assert weights["projection.weight"].shape == (512, 768)
    assert sum(name.endswith("attn.qkv.weight") for name in weights) == 12
    assert run.metrics["cohorts"]["pre-training"]["cases"] == 1
    assert run.metrics["arms"] == {}
    assert "no cross-validated figure" in run.report.read_text()


def test_unlabelled_scans_add_a_pretrained_arm_to_the_default_preset(phantoms, tmp_path):
    run = locum.train("classify", phantoms / "mri.csv", **QUICK, unlabelled=phantoms / "new.csv", out=tmp_path / "run")
    assert plan_of(run)["arms"] == {"baseline": ["supervised"], "pretrained": ["pretrain", "pretrain+supervised"]}
    assert run.metrics["comparisons"]["pretrained - baseline"]["auc"]["value"] != 0


def test_three_unbalanced_classes_of_colour_photographs_of_any_size(tmp_path):
    random, rows = np.random.default_rng(0), []
    for number, channel in enumerate([0] * 24 + [1] * 8 + [2] * 4):
        picture = random.integers(0, 150, (*random.integers(30, 50, 2), 3), np.uint8)
        picture[8:24, 8:24, channel] += 100
        cv2.imwrite(str(tmp_path / f"{number}.png"), picture)
        label = ["<b>blue", "green", "red"][channel]
        rows.append({"case": f"<i>{number}", "patient": number // 2, "photo": f"{number}.png", "label": label})
    table = write_rows(tmp_path / "cases.csv", rows)
    run = locum.train(
        "classify", table, inputs="photo", weights="none", width=8, folds=2, steps=40, out=tmp_path / "run"
    )
    assert run.metrics["arms"]["baseline"]["auc"]["value"] > 0.95
    assert not re.search("<[bi]>", run.report.read_text() + (run.folder / "cases.html").read_text())
    [result] = locum.load_model(run.model).predict({"photo": tmp_path / "0.png"}, tmp_path / "out", saliency=True)
    assert result["predicted"] == "<b>blue"
    assert locum.read(tmp_path / "out" / result["saliency"]).shape == locum.read(tmp_path / "0.png").shape


def test_mixed_columns_a_class_map_and_empty_cells(phantoms, taught, tmp_path):
    clips, volumes = movable_rows(phantoms / "echo.csv"), movable_rows(phantoms / "mri.csv")
    rows = [row | {"ultrasound": clip["ultrasound"]} for row, clip in zip(volumes, clips, strict=False)]
    rows[0]["mri"] = rows[1]["label"] = ""
    teachers = [row | {"sign": "abc"[n % 3]} for n, row in enumerate(movable_rows(phantoms / "new.csv"))]
    given = {
        "table": write_rows(tmp_path / "cases.csv", rows),
        "inputs": "ultrasound,mri",
        "teacher_cases": write_rows(tmp_path / "teachers.csv", teachers),
        "teacher_inputs": "mri",
        "teacher_label": "sign",
        "teacher_positive": None,
        "teacher_classes": "a=reduced, b=preserved, C=preserved",
    }
    run = locum.train("classify", **taught | given, out=tmp_path / "run")
    assert run.metrics["cohorts"]["labelled"]["cases"] == 22
    assert run.metrics["cohorts"]["teacher"]["strata"] == {"preserved": 13, "reduced": 7}
    assert [each["cases"] for each in run.metrics["left_out"]] == [1, 1]


def test_a_budget_is_spent_in_the_presets_proportions_or_refused(taught, tmp_path, monkeypatch):
    plans, make_budget = [], budget.make_budget

    def stop_after_planning(study, started, progress):
        plans.append({stage.name: steps for stage, steps in make_budget(study, 0, progress).steps.items()})
        raise KeyboardInterrupt

    monkeypatch.setattr(budget, "monotonic", lambda: 4.0)
    monkeypatch.setattr(budget, "_measure", lambda study, progress: ({each.name: 0.1 for each in study.stages}, 6.0))
    monkeypatch.setattr("locum.study.plan_file.make_budget", stop_after_planning)
    with pytest.raises(KeyboardInterrupt):
        locum.train("classify", **taught | {"steps": None, "minutes": 10}, out=tmp_path / "run")
    [steps] = plans
    assert math.isclose(4 + 6 + 2 * 0.1 * sum(steps.values()), 600, abs_tol=1)
    assert steps["finetune+distil"] == steps["finetune+continue"] == steps["finetune+smooth"]

    with pytest.raises(locum.InputError, match=r"The least that would do is --minutes 0\.6"):
        locum.train("classify", **taught | {"steps": None, "minutes": 0.4}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_tools_scores_are_compared_on_the_same_folds(run, tmp_path):
    own = [row for row in read_rows(run.folder / "out_of_fold.csv") if row["arm"] == "baseline"]
    truth = np.array([row["label"] == "reduced" for row in own])
    scores = 300 * (truth + np.random.default_rng(0).normal(size=len(own)))
    tools = {
        "same": [{"case": row["case"], "P_reduced": row["score_reduced"]} for row in reversed(own)],
        "noisy": [{"case": row["case"], "score": score} for row, score in zip(own, scores, strict=True)],
    }
    tables = {name: write_rows(tmp_path / f"{name}.csv", rows) for name, rows in tools.items()}
    found = locum.compare(run.folder, tables, tmp_path / "out")
    assert found["arms"]["noisy"]["auc"]["value"] == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert found["comparisons"]["same - baseline"]["auc"]["value"] == pytest.approx(0)
    with pytest.raises(locum.InputError, match="has no row for"):
        locum.compare(run.folder, {"few": write_rows(tmp_path / "few.csv", tools["noisy"][1:])}, tmp_path / "few")
