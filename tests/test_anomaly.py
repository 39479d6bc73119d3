"""Whole anomaly studies on phantoms, and what their models predict."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import nibabel
import numpy as np
import pytest
from helpers import cli, read_rows, saved, write_rows
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy import ndimage
from sklearn.metrics import average_precision_score

import locum
from locum.progress import Progress
from locum.report.pages import write_report
from locum.study.run import open_study, prepare_study
from locum.tasks.anomaly.config import AnomalySettings
from locum.tasks.anomaly.demo import VOXEL_MM, write_cases

FILES = ("dess", "tse", "bones", "mask")
GRID = np.diag([*VOXEL_MM, 1])
QUICK = {"inputs": "dess", "target": "tse", "healthy": "healthy", "weights": "none", "width": 4, "steps": 2, "folds": 2}
LEARNS = QUICK | {"width": 8, "steps": 150, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def knees(tmp_path_factory):
    """Ten healthy, and then ten with masks."""
    folder = tmp_path_factory.mktemp("knees")
    write_cases(folder / "all.csv", 10, 10, np.random.default_rng(1))
    return [row | {name: folder / row[name] for name in FILES if row[name]} for row in read_rows(folder / "all.csv")]


@pytest.fixture(scope="module")
def study(knees, tmp_path_factory):
    rows = [*knees[:17], knees[17] | {"mask": "", "healthy": ""}]
    return trained(tmp_path_factory.mktemp("anomaly"), rows, **LEARNS, mask="mask")


@pytest.fixture(scope="module")
def model(study):
    return locum.load_model(study.model)


def trained(folder, rows, **settings):
    return locum.train("anomaly", write_rows(folder / "cases.csv", rows), **QUICK | settings, out=folder / "run")


def opened(folder, rows, **settings):
    folder.mkdir(exist_ok=True)
    given = {"table": write_rows(folder / "cases.csv", rows), "out": folder / "run", "mask": "mask", "register": False}
    study = open_study("anomaly", AnomalySettings.gather(QUICK | given | settings), Progress())
    prepare_study(study, 0, Progress())
    return study


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def scans(row):
    return {name: row[name] for name in ("dess", "tse")}


def dice(one, other):
    return 2 * ((one > 0) & (other > 0)).sum() / ((one > 0).sum() + (other > 0).sum())


def test_the_generator_beats_a_threshold_and_an_unknown_scan_is_not_healthy(study):
    student, baseline = (study.metrics["arms"][name] for name in ("student", "baseline"))
    assert student["lesion_sensitivity"]["value"] >= 0.9 and student["false_positives"]["value"] <= 3
    assert student["average_precision"]["value"] > baseline["average_precision"]["value"] + 0.3
    assert study.metrics["cohorts"]["with healthy slices"]["cases"] == 17
    assert [each["reason"] for each in study.metrics["left_out"]] == ["no mask, and not marked healthy"]
    assert "knee0" not in study.report.read_text() + (study.model / "model.json").read_text()
    assert "FROC" in study.report.read_text() and "knee0" in (study.folder / "cases.html").read_text()


def test_the_held_out_masks_are_those_that_were_scored(study):
    references = {row["case"]: row["mask"] for row in read_rows(study.folder.parent / "cases.csv")}
    rows = [row for row in read_rows(study.folder / "out_of_fold.csv") if row["dice"]]
    masks = [voxels(study.folder / "out_of_fold" / row["arm"] / f"{row['case']}.nii.gz") for row in rows]
    found = [dice(mask, voxels(references[row["case"]])) for mask, row in zip(masks, rows, strict=True)]
    assert max(found) > 0.5 and found == pytest.approx([float(row["dice"]) for row in rows])


def test_saved_networks_predict_what_they_did_before_saving(study, model, knees):
    rows = {row["case"]: row for row in read_rows(study.folder / "out_of_fold.csv") if row["arm"] == "student"}
    for case in knees[10:13]:
        before = rows[case["case"]]
        [after] = replace(model, networks=[model.networks[int(before["fold"])]]).predict(scans(case))
        predicted = after["score_map"] > float(before["threshold"])
        assert dice(predicted, voxels(case["mask"])) == pytest.approx(float(before["dice"]), abs=1e-3)


def test_the_files_of_a_prediction_and_their_evaluation(study, knees, tmp_path):
    table = write_rows(tmp_path / "new.csv", knees[18:])
    assert cli("predict", study.model, table, "--synthetic", "--out", tmp_path / "out").returncode == 0
    dices, precisions = [], []
    for row, case in zip(read_rows(tmp_path / "out/predictions.csv"), knees[18:], strict=True):
        names = ("mask", "score_map", "uncertainty_map", "synthetic")
        images = [nibabel.load(tmp_path / "out" / row[name]) for name in names]
        assert all(each.shape == (8, 64, 64) and np.allclose(each.affine, GRID) for each in images)
        mask, score, uncertainty, synthetic = (np.asarray(each.dataobj) for each in images)
        truth, real = voxels(case["mask"]) > 0, voxels(case["tse"])
        assert np.isfinite([score, uncertainty]).all() and score[:, 0].max() == score.min() == 0
        assert b"SYNTHETIC" in images[3].header["descrip"].item()
        marrow = real[(voxels(case["bones"]) > 0) & ~truth]
        assert np.median(synthetic[truth]) == pytest.approx(np.median(marrow), rel=0.25)
        lesions = read_rows(tmp_path / "out" / row["lesion_table"])
        assert int(row["lesions"]) == len(lesions) == ndimage.label(mask, np.ones((3, 3, 3)))[1]
        volumes = [float(row["volume_ml"]), sum(float(each["volume_ml"]) for each in lesions)]
        assert volumes == pytest.approx([mask.sum() * np.prod(VOXEL_MM) / 1000] * 2)
        centre = apply_affine(np.linalg.inv(GRID), [float(lesions[0][axis]) for axis in "xyz"])
        assert truth[*np.rint(centre).astype(int)]
        dices.append(dice(mask, truth))
        precisions.append(average_precision_score(truth.ravel(), score.ravel()))
    [figures] = locum.evaluate(study.model, table, tmp_path / "scores")["arms"].values()
    assert figures["dice"]["value"] == pytest.approx(np.mean(dices))
    assert figures["average_precision"]["value"] == pytest.approx(np.mean(precisions), abs=1e-3)


def test_a_column_of_masks_that_was_not_asked_for_is_not_read(knees, tmp_path):
    run = trained(tmp_path, [row | {"mask": "missing.nii"} for row in knees[:4]], arms="baseline", register=False)
    assert {row["lesions"] for row in read_rows(run.folder / "out_of_fold.csv")} == {"0"}


def test_evaluation_counts_scans_that_are_marked_healthy(study, tmp_path):
    write_cases(tmp_path / "new.csv", 2, 1, np.random.default_rng(2))
    findings = locum.evaluate(study.model, tmp_path / "new.csv", tmp_path / "scores")
    assert findings["cohorts"]["tested"]["strata"] == {"with a lesion": 1, "healthy": 2}


def test_the_same_result_each_time_and_however_the_scans_are_stored(model, knees, tmp_path):
    [first], [again] = (model.predict(scans(knees[18])) for _ in range(2))
    assert (first["score_map"] == again["score_map"]).all()
    turn = [[2, -1], [0, 1], [1, -1]]
    for name, path in scans(knees[18]).items():
        nibabel.save(nibabel.load(path).as_reoriented(turn), tmp_path / f"{name}.nii")
    [turned] = model.predict({name: tmp_path / f"{name}.nii" for name in ("dess", "tse")})
    assert turned["score_map"] == pytest.approx(nibabel.apply_orientation(first["score_map"], turn), abs=0.02)


def test_a_source_that_moved_is_registered(model, knees, tmp_path):
    moved = saved(tmp_path / "a.nii", voxels(knees[18]["dess"]), from_matvec(np.eye(3), (0, 7, -6)) @ GRID)
    [usual], [result] = (model.predict(scans(knees[18]) | change) for change in ({}, {"dess": moved}))
    assert dice(result["mask"], usual["mask"]) > 0.9


def test_slices_that_a_source_lacks_are_not_searched(model, knees, tmp_path):
    source = voxels(knees[9]["dess"]) * (np.arange(8) < 6)[:, None, None]
    [result] = model.predict(scans(knees[9]) | {"dess": saved(tmp_path / "a.nii", source.astype("f4"), GRID)})
    assert not result["score_map"][6:].any() and "was not searched" in result["warning"]


@pytest.mark.parametrize("folds", [1, 2])
def test_with_no_masks_at_all(knees, tmp_path, folds):
    run = trained(tmp_path, knees, **LEARNS | {"folds": folds}, roi="bones", false_positives=1)
    assert run.metrics["verdict"]["outcome"] == "not tested"
    assert "The column 'mask' was not used" in " ".join(run.metrics["notes"])
    assert run.metrics["cohorts"]["with healthy slices"]["cases"] == 10
    if folds > 1:
        assert run.metrics["arms"]["student"]["false_positives"]["value"] <= 1
    [figures] = locum.evaluate(run.model, write_rows(tmp_path / "new.csv", knees[10:]), tmp_path / "e")["arms"].values()
    assert figures["lesion_sensitivity"]["value"] >= 0.9 and figures["false_positives"]["value"] <= 1.5
    [result] = locum.load_model(run.model).predict(scans(knees[18]) | {"bones": knees[18]["bones"]})
    assert not result["score_map"][voxels(knees[18]["bones"]) == 0].any()


@pytest.mark.parametrize(
    ("preset", "ablations"),
    [("paper", ["no_adversary", "no_injection"]), ("default", ["with_adversary", "with_injection"])],
)
def test_each_ablation_changes_the_scores_and_meets_the_student(knees, tmp_path, preset, ablations):
    run = trained(tmp_path, knees[7:13], preset=preset, arms="all", mask="mask", steps=12, register=False)
    names = [*ablations, "no_gate", "healthy_threshold"]
    assert list(run.metrics["comparisons"]) == ["student - baseline", *(f"{name} - student" for name in names)]
    *others, same, student = (run.metrics["arms"][name]["average_precision"]["value"] for name in (*names, "student"))
    assert same == student and student not in others


def test_training_sees_no_lesion_no_test_patient_and_only_which_slices_are_empty(knees, tmp_path):
    def changed(row):
        """Other pixels in the source wherever there is a lesion's slice, and other masks on the same slices."""
        drawn = voxels(row["mask"]).any(axis=(1, 2))
        source, mask = voxels(row["dess"]).copy(), np.zeros((8, 64, 64), np.uint8)
        inner = voxels(row["bones"]) * drawn[:, None, None] > 0
        source[inner], mask[drawn, 5:20, 5:20] = source[inner][::-1], 1
        files = {"dess": source, "mask": mask}
        return row | {name: saved(tmp_path / f"{row['case']}{name}.nii", each, GRID) for name, each in files.items()}

    def batch(folder, rows):
        study = opened(tmp_path / folder, rows, roi="bones")
        split, stage = study.splits.all[0], study.stages[0]
        tested = [case.row.case for case in study.splits.test("healthy or with a mask", split)]
        spec = study.begin(stage, split, 1, {}).spec
        return np.stack([spec.draw(np.random.default_rng(seed))["scans"] for seed in range(3)]), tested

    rows = [row | {"dess": saved(tmp_path / f"{row['case']}.nii", voxels(row["dess"]), GRID)} for row in knees[10:18]]
    usual, tested = batch("usual", rows)
    assert np.abs(batch("changed", [changed(row) for row in rows])[0] - usual).max() < 0.02
    others = iter(knees)
    swapped = [row | scans(next(others)) if row["case"] in tested else row for row in rows]
    assert (batch("swapped", swapped)[0] == usual).all()


def test_pictures(knees, tmp_path):
    def as_pictures(row):
        index = voxels(row["mask"]).sum(axis=(1, 2)).argmax() if row["mask"] else 4
        paths = {name: tmp_path / f"{row['case']}{name}.png" for name in FILES if row[name]}
        for name, path in paths.items():
            Image.fromarray(voxels(row[name])[index].astype(np.uint8 if name in FILES[2:] else np.uint16)).save(path)
        return row | paths

    rows = [as_pictures(row) for row in knees]
    run = trained(tmp_path, rows[:16], **LEARNS, mask="mask")
    assert run.metrics["cohorts"]["with healthy slices"]["cases"] == 10
    [result] = locum.load_model(run.model).predict(scans(rows[18]), tmp_path / "out")
    mask, score = (np.asarray(Image.open(tmp_path / "out" / result[name])) for name in ("mask", "score_map"))
    assert dice(mask, np.asarray(Image.open(rows[18]["mask"]))) > 0.6 and score[mask > 0].min() > score[mask == 0].max()


def test_the_baseline_alone_takes_no_steps_and_is_a_model(knees, tmp_path):
    run = trained(tmp_path, knees[6:14], mask="mask", steps=None, arms="baseline", register=False)
    assert json.loads((run.folder / "plan.json").read_text())["steps"] == {}
    assert not list(run.model.glob("network-*"))
    [result] = locum.load_model(run.model).predict(scans(knees[18]))
    assert result["score_map"][voxels(knees[18]["mask"]) > 0].mean() > 0.3


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_dry_run_writes_a_file_that_repeats_the_plan(knees, tmp_path, preset):
    options = {"preset": preset, "roi": "bones", "opening": 3, "false_positives": 2, "learning_rate": 0.01}
    dry = trained(tmp_path, knees[6:14], **options, mask="mask", lesions="either", register=False, dry_run=True)
    first = opened(tmp_path / "first", knees[6:14], **options, lesions="either").plan
    settings = AnomalySettings.gather({"out": tmp_path / "again"}, dry.folder / "study.toml")
    assert open_study("anomaly", settings, Progress()).plan == first
    assert (first.postprocessing.opening, first.postprocessing.lesions) == (3, "either")
    assert first.thresholding.false_positives == 2
    assert first.training.patch_side == {"default": 32, "paper": 64}[preset]


def test_overrides_of_the_plan_are_trained_with_and_stored(knees, tmp_path):
    plan = {
        "region": {"rim": "always", "body_rim": 0.6},
        "network": {"dropout": 0, "predicts_error": False, "context": 2},
        "augmentation": {"margin": 1},
        "thresholding": {"highest": [], "divisions": 2},
    }
    run = trained(tmp_path, knees[6:14], mask="mask", arms="student", register=False, plan=plan)
    model = locum.load_model(run.model)
    assert model.folder.config.network.context == 2 and model.folder.config.operating_point.threshold in (0.5, 1)
    [result] = model.predict(scans(knees[18]))
    assert result["score_map"].max() > 0 and not result["score_map"][:, :14].any()
    assert result["uncertainty_map"].max() < 1e-6


def test_each_fault_names_its_case(knees, tmp_path):
    def refused(rows, cause, **settings):
        with pytest.raises(locum.InputError, match=cause):
            trained(Path(mkdtemp(dir=tmp_path)), rows, **{"mask": "mask"} | settings)

    refused([*knees[:4], knees[10] | {"healthy": "YES"}], "knee010.*marked healthy, but its mask has a lesion")
    refused([*knees[:4], knees[4] | {"healthy": "mostly"}], "knee004.*'mostly' is not clear")
    everywhere = saved(tmp_path / "all.nii", voxels(knees[0]["bones"]), GRID)
    refused([row | {"mask": everywhere} for row in knees[10:14]], "No scan has a healthy slice.*'knee010', 'knee011'")
    thin = saved(tmp_path / "thin.nii", voxels(everywhere) * (np.arange(8) == 3)[:, None, None], GRID)
    refused([row | {"mask": thin} for row in knees[10:14]], "4 of 4 masks are one slice thick")
    empty = saved(tmp_path / "empty.nii", 0 * voxels(everywhere), GRID)
    refused([*knees[:4], knees[4] | {"bones": empty}], "knee004.*column 'bones': the mask is empty", roi="bones")
    refused(knees[:2], "healthy slices of two patients")
    refused(knees[:4], "'tse' is named twice", inputs="dess,tse")
    refused([scans(knees[0]) | {"case": 1}], "Say which data are healthy", mask=None, healthy=None)
    refused(knees[:4], "plan.region.scaling", plan={"preprocessing": {"inputs": {"tse": {"normalisation": "zscore"}}}})
    strict = {"preprocessing": {"registration": {"max_shift": 0.04}}}
    far = saved(tmp_path / "far.nii", voxels(knees[4]["dess"]), from_matvec(np.eye(3), (0, 9, 0)) @ GRID)
    refused([*knees[:4], knees[4] | {"dess": far}], "knee004.*column 'dess': registration moved it", plan=strict)


def limb(radius):
    """Made from a formula and kept here, so that the stored answers do not depend on the demo's phantoms."""
    x, y, z = np.indices((8, 64, 64))
    tissue = (np.abs(y - 32) < 26) * (300 - 120 * (np.hypot(y - 32, z - 50) < 17)) + 10 + 10 * np.sin(x + y * z)
    lesion = np.sqrt((3 * x - 10) ** 2 + (y - 32) ** 2 + (z - 48) ** 2) < radius
    return {"dess": tissue.astype("f4"), "tse": (tissue + 280 * lesion).astype("f4")}


@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parent / "stored").glob("anomaly-*")), ids=lambda path: path.name
)
def test_stored_runs_still_open_and_predict_the_same(stored, tmp_path):
    """Never regenerate these folders: they stand for what users have kept."""
    model = locum.load_model(stored / "model")
    for radius, expected in json.loads((stored / "expected.json").read_text()).items():
        files = {name: saved(tmp_path / f"{name}.nii", each, GRID) for name, each in limb(float(radius)).items()}
        [result] = model.predict(files)
        assert [result["volume_ml"], result["score_map"].max()] == pytest.approx(expected, rel=0.05)
    (tmp_path / "metrics.json").write_bytes((stored / "metrics.json").read_bytes())
    assert "Lesion sensitivity" in write_report(tmp_path).read_text()
