"""Match studies, and registering with the shipped model, as a user does them."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import SHARED, cli, needs_shared_data, read_rows, write_rows
from PIL import Image

import locum
from locum.images.writing import write_photograph
from locum.model.manifest import open_model
from locum.progress import Progress
from locum.report.pages import write_report
from locum.study.run import open_study
from locum.tasks.match import method, registration
from locum.tasks.match.config import MatchSettings
from locum.tasks.match.demo import retina, write_cases, write_pairs
from locum.tasks.match.transform import translation

QUICK = {"inputs": "image", "side": 192, "patch": 64, "width": 12, "teacher_width": 4, "steps": 2}
ARMS = ["teacher", "baseline", "student", "plain_cnn", "pretrained", "no_dropout", "rootsift"]


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eyes")
    write_cases(folder / "cases.csv", 6, np.random.default_rng(1))
    write_pairs(folder / "pairs.csv", 3, np.random.default_rng(2))
    return folder


@pytest.fixture(scope="module")
def shipped():
    return locum.load_model("shipped-retina")


def points_in(path, columns=("x", "y")):
    return np.array([[float(row[column]) for column in columns] for row in read_rows(path)])


def test_every_arm_trains_and_no_stage_sees_a_test_patient(eyes, tmp_path, monkeypatch):
    rows = read_rows(eyes / "cases.csv")
    rows[0]["patient"] = "PAIR001"
    rows.append({"case": "copy", "patient": "other", "image": "pairs/pair002.moving.png"})
    seen, sampler = set(), method.PatchSampler

    def watched(cache, cohorts, plan):
        seen.update(case.row.case for cases in cohorts.values() for case in cases)
        return sampler(cache, cohorts, plan)

    monkeypatch.setattr(method, "PatchSampler", watched)
    table = write_rows(eyes / "leaky.csv", rows)
    run = locum.train("match", table, **QUICK, pairs=eyes / "pairs.csv", arms="all", out=tmp_path / "run")
    assert seen == {f"eye00{number}" for number in range(1, 6)}
    assert run.metrics["left_out"] == [
        {"table": "training", "reason": "the patient is also in the test set", "cases": 2}
    ]
    assert list(run.metrics["arms"]) == ARMS
    assert run.metrics["arms"]["rootsift"]["auc_similar"]["value"] > 0.7
    assert "trained once" in run.metrics["verdict"]["explanation"]
    shareable = run.report.read_text() + "".join(path.read_text() for path in run.model.glob("*.[mj]*"))
    assert "Success, shifted" in shareable
    assert not any(text in shareable for text in ("eye00", "pair00", str(eyes), "mAUC over folds"))

    assert run.metrics["main_metric"] == "mauc_homography"
    assert "at the homography" in run.metrics["verdict"]["explanation"]

    evaluated = locum.evaluate(run.model, eyes / "pairs.csv", tmp_path / "outside")
    [outside] = evaluated["arms"].values()
    assert evaluated["verdict"]["headline"] == f"mAUC {outside['mauc']['value']:.3f} on 3 cases"
    assert outside["mauc_quadratic"] == run.metrics["arms"][run.metrics["model"]["arm"]]["mauc_quadratic"]


def test_training_a_matcher_improves_it(eyes, tmp_path):
    settings = QUICK | {"side": 256, "teacher_width": 8, "pairs": eyes / "pairs.csv", "arms": "teacher"}
    inliers, errors = [], []
    for steps in (1, 100):
        run = locum.train("match", eyes / "cases.csv", **settings | {"steps": steps}, out=tmp_path / str(steps))
        rows = read_rows(run.folder / "out_of_fold.csv")
        inliers.append(sum(int(row["inliers"]) for row in rows))
        errors.append(np.mean([float(row["homography_error"] or "inf") for row in rows]))
    assert inliers[1] > 1.5 * inliers[0]
    assert errors[1] < errors[0]


def test_with_no_pairs_known_warps_are_scored_and_one_network_is_saved(eyes, tmp_path):
    settings = QUICK | {"folds": 2, "arms": "teacher", "preset": "paper", "kernels": "1,7"}
    run = locum.train("match", eyes / "cases.csv", **settings, out=tmp_path / "run")
    assert "synthetic" in run.metrics["notice"]
    assert [path.name for path in run.model.glob("*.safetensors")] == ["network-0.safetensors"]
    assert sorted(row["case"] for row in read_rows(run.folder / "out_of_fold.csv")) == [f"eye00{n}" for n in range(6)]
    assert len(locum.load_model(run.model).manifest.seen.hashes) == 3


@pytest.mark.parametrize("extra", [{"kernels": "3,5", "dropout": 0.1}, {"preset": "paper", "learning_rate": 0.01}])
def test_a_dry_run_writes_a_plan_that_repeats_exactly(eyes, tmp_path, extra):
    settings = QUICK | extra | {"table": eyes / "cases.csv", "folds": 2, "plan": {"refusal": {"retry_scales": []}}}
    dry = locum.train("match", **settings, dry_run=True, out=tmp_path / "dry")
    assert "working width in pixels: 192" in dry.plan
    first, again = (
        open_study("match", MatchSettings.gather(given | {"out": tmp_path / "run"}, config), Progress()).plan
        for given, config in ((settings, None), ({}, dry.folder / "study.toml"))
    )
    assert first == again
    assert (first.network.width, first.sampling.patch, first.refusal.retry_scales) == (12, 64, ())


def test_a_rootsift_model_has_no_network_and_obeys_its_stored_plan(eyes, tmp_path):
    strict = {"refinement": {"agreement_threshold": 0.1}, "refusal": {"min_agreeing": 5, "warning_agreement": 1}}
    settings = QUICK | {"pairs": eyes / "pairs.csv", "arms": "rootsift", "plan": strict}
    run = locum.train("match", eyes / "cases.csv", **settings, out=tmp_path / "run")
    assert not list(run.model.glob("network-*"))
    for model in (run.model, locum.export(run.model, tmp_path / "export")):
        result = locum.register(*(eyes / f"pairs/pair000.{each}.png" for each in ("fixed", "moving")), model=model)
        assert (result["status"], "patches agree" in result["warning"]) == ("ok", True)
    with pytest.raises(locum.InputError, match="--teacher-model is RootSIFT"):
        locum.train("match", eyes / "cases.csv", inputs="image", teacher_model=run.model, out=tmp_path / "taught")


def test_a_saved_teacher_is_not_trained_and_must_suit_the_student(eyes, tmp_path):
    settings = QUICK | {"table": eyes / "cases.csv", "teacher_width": None, "teacher_model": "shipped-retina"}
    run = locum.train("match", **settings, pairs=eyes / "pairs.csv", arms="teacher,student", out=tmp_path / "run")
    assert [arm["steps"] for arm in run.metrics["arm_details"].values()] == [[], [2]]
    assert run.metrics["arms"]["teacher"]["auc_similar"]["value"] > 0.7
    faults = {"other --preset": {"preset": "paper"}, "96 values": {"plan": {"network": {"descriptor_size": 8}}}}
    for cause, fault in (faults | {"network-0.safetensors": {"weights": "resnet18"}}).items():
        with pytest.raises(locum.InputError, match=cause):
            locum.train("match", **settings, **fault, out=tmp_path / "refused")


def test_a_migrated_config_leaves_no_field_to_a_default():
    stored = open_model(Path(__file__).parent / "stored/match-format-1/model")
    assert stored.manifest.config == stored.config.model_dump(mode="json")


def shipped_with(folder, **sections):
    shutil.copytree(Path(locum.__file__).parent / "model" / "retina", folder)
    manifest = open_model(folder).manifest
    for name, changes in sections.items():
        manifest.config[name] |= changes
    manifest.write(folder)
    return folder


@pytest.mark.parametrize("rule", ["min_agreeing", "min_inliers"])
def test_a_refused_pair_is_scored_by_its_fit_and_is_no_failure(eyes, tmp_path, rule):
    model = shipped_with(tmp_path / "model", refusal={rule: 10**6})
    [figures] = locum.evaluate(model, eyes / "pairs.csv", tmp_path / "out")["arms"].values()
    assert [figures[name]["value"] for name in ("refused", "failed", "acceptable")] == [1, 0, 1]
    assert figures["mauc"]["value"] > 0.7


def test_a_homography_that_the_patches_contradict_is_refused(eyes, tmp_path, monkeypatch):
    def off_by_ten(*arguments):
        return fit(*arguments).compose(np.eye(3), translation(10, 0))

    fit, sections = registration.fit_homography, {"refusal": {"max_homography_error": 5, "retry_scales": []}}
    sections["refusal"] |= {"retry_rotations": []}
    model = locum.load_model(shipped_with(tmp_path / "model", fitting={"homography_only": True}, **sections))
    pair = {each: eyes / f"pairs/pair000.{each}.png" for each in ("fixed", "moving")}
    assert model.predict(pair)[0]["status"] == "ok"
    monkeypatch.setattr(registration, "fit_homography", off_by_ten)
    assert "the homography is 10 working pixels from" in model.predict(pair)[0]["status"]


def test_the_papers_estimator_gives_a_homography(eyes, tmp_path):
    model = shipped_with(tmp_path / "model", fitting={"lmeds": True, "rematch": True, "homography_only": True})
    result = locum.register(*(eyes / f"pairs/pair000.{each}.png" for each in ("fixed", "moving")), model=model)
    points = points_in(eyes / "pairs/pair000.csv", ("fixed_x", "fixed_y", "moving_x", "moving_y"))
    assert not result["transform"].matrix[:, 3:].any()
    assert np.abs(result["transform"].to_fixed(points[:, 2:]) - points[:, :2]).mean() < 1


def test_all_faults_are_named_before_training(eyes, tmp_path):
    (eyes / "far.csv").write_text("x,y\n900,10\n")
    write_photograph(eyes / "small.png", np.eye(100, dtype=np.uint8))
    rows, pairs = read_rows(eyes / "cases.csv"), read_rows(eyes / "pairs.csv")
    rows[0]["keypoints"], rows[2]["vessels"], pairs[0]["scale"], pairs[1]["points"] = (
        "far.csv",
        "small.png",
        "0",
        "gone",
    )
    tables = {"table": write_rows(eyes / "bad.csv", rows), "pairs": write_rows(eyes / "bad-pairs.csv", pairs)}
    with pytest.raises(locum.InputError) as raised:
        locum.train("match", **QUICK, **tables, out=tmp_path / "run")
    causes = ("outside the photograph", "of the scan's size", "must be above 0", "does not exist")
    assert all(cause in problem for cause, problem in zip(causes, raised.value.problems, strict=True))
    bare = write_rows(eyes / "bare.csv", [{"case": row["case"], "image": row["image"]} for row in rows])
    with pytest.raises(locum.InputError, match="--keypoints or --vessels"):
        locum.train("match", bare, **QUICK, out=tmp_path / "run")


def test_register_writes_in_the_original_pixels_and_refuses_another_eye(eyes, tmp_path):
    fixed = cv2.resize(locum.read(eyes / "pairs/pair001.fixed.png").array, None, fx=4, fy=4)
    moving = np.pad(locum.read(eyes / "pairs/pair001.moving.png").array, ((0, 0), (90, 30), (0, 0)))
    write_photograph(tmp_path / "fixed.png", fixed)
    write_photograph(tmp_path / "moving.tif", moving.astype(np.uint16) * 256)
    points = points_in(eyes / "pairs/pair001.csv", ("fixed_x", "fixed_y", "moving_x", "moving_y"))
    write_rows(tmp_path / "points.csv", [{"moving_x": x + 90, "moving_y": y} for x, y in points[:, 2:]])
    pairs = [
        {"case": "../same", "fixed": "fixed.png", "moving": "moving.tif", "points": "points.csv"},
        {"case": "other", "fixed": "fixed.png", "moving": eyes / "eyes/eye000.png"},
    ]
    result = cli("register", "--pairs", write_rows(tmp_path / "pairs.csv", pairs), "--out", out := tmp_path / "out")
    assert (result.returncode, "Registered 1 of 2" in result.stdout) == (2, True)
    same, other = read_rows(out / "predictions.csv")
    assert ("different eyes" in other["status"], other["warped"], len(list(out.iterdir()))) == (True, "", 6)

    mapped = points_in(out / same["mapped_points"])
    assert np.linalg.norm(mapped - (4 * points[:, :2] + 1.5), axis=1).mean() < 2
    assert locum.load_transform(out / same["transform"]).to_moving(mapped) == pytest.approx(points[:, 2:] + (90, 0))
    warped = locum.read(out / same["warped"]).array
    assert (warped.shape, warped.dtype) == (fixed.shape, np.uint16)
    both = cv2.erode((np.minimum(warped[..., 0] / 256, fixed[..., 0]) > 50).view(np.uint8), np.ones((80, 80))) > 0
    details = [(each - cv2.blur(each, (31, 31)))[both] for each in (warped[..., 1] / 1, fixed[..., 1] / 1)]
    assert np.corrcoef(details)[0, 1] > 0.9
    lit = {name: np.asarray(Image.open(out / same[name]))[..., 0] > 50 for name in ("checkerboard", "mosaic")}
    assert lit["checkerboard"].shape == fixed.shape[:2]
    assert 1.2 < lit["mosaic"].sum() / (fixed[..., 0] > 50).sum() < 1.7


@pytest.mark.parametrize(("degrees", "scale"), [(100, 1), (5, 1.9)])
def test_a_rotated_or_narrower_view_is_registered(shipped, tmp_path, degrees, scale):
    fixed = retina(np.random.default_rng(3))[0]
    affine = cv2.getRotationMatrix2D((168, 168), degrees, scale)
    write_photograph(tmp_path / "fixed.png", fixed)
    write_photograph(tmp_path / "moving.png", cv2.warpAffine(fixed[..., 1], affine, (336, 336), flags=cv2.INTER_CUBIC))
    [result] = shipped.predict({name: tmp_path / f"{name}.png" for name in ("fixed", "moving")})
    points = np.array([[120.0, 150], [200, 210]])
    assert result["transform"].to_fixed(points @ affine[:, :2].T + affine[:, 2]) == pytest.approx(points, abs=0.5)


def test_what_is_no_retina_is_refused(shipped, eyes, tmp_path):
    speck = np.zeros((70, 900), np.uint8)
    speck[30:36, 400:406] = 255
    for name, pixels, cause in (("speck", speck, "not registered"), ("tiny", np.eye(9, dtype=np.uint8), "9 × 9")):
        write_photograph(path := tmp_path / f"{name}.png", pixels)
        assert cause in shipped.predict({"fixed": path, "moving": eyes / "eyes/eye000.png"})[0]["status"]
    with pytest.raises(locum.InputError, match="is a segment model"):
        locum.register(path, path, model=Path(__file__).parent / "stored/segment-format-1/model")


def test_the_shipped_model_is_small():
    assert sum(path.stat().st_size for path in (Path(locum.__file__).parent / "model" / "retina").iterdir()) < 5e6


@needs_shared_data
def test_the_shipped_model_registers_the_hardest_real_pairs(tmp_path):
    rows = [
        row | {column: SHARED / "fire" / row[column] for column in ("fixed", "moving", "points")}
        for row in read_rows(SHARED / "fire/pairs.csv")
        if row["case"] in ("A08", "A09", "P04", "P43", "S10")
    ]
    figures = locum.evaluate("shipped-retina", write_rows(tmp_path / "pairs.csv", rows), tmp_path / "out")["arms"]
    assert figures["teacher"]["acceptable"]["value"] == 1
    assert figures["teacher"]["mauc"]["value"] > 0.85


@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parent / "stored").glob("match-*")), ids=lambda path: path.name
)
def test_stored_runs_still_open_and_predict_the_same(stored, tmp_path):
    """Never regenerate these folders: they stand for what users have kept."""
    expected = json.loads((stored / "expected.json").read_text())
    result = locum.register(stored / "fixed.jpg", stored / "moving.jpg", model=stored / "model")
    for transform in (result["transform"], locum.load_transform(stored / "transform.json")):
        assert transform.to_fixed(expected["moving"]) == pytest.approx(np.array(expected["fixed"]), abs=0.3)
    assert result["inliers"] == pytest.approx(expected["inliers"], rel=0.15)
    shutil.copy(stored / "metrics.json", tmp_path)
    assert "mAUC" in write_report(tmp_path).read_text()
