"""Whole segmentation studies on phantoms, and what their models predict."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from dicom_files import export, slices
from helpers import blob, cli, read_rows, row_of, saved, write_rows
from nibabel.affines import from_matvec
from nibabel.processing import resample_from_to
from PIL import Image
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr

import locum
from locum.cohort.cache import Cache
from locum.evidence.estimates import Outcomes
from locum.inference.config import OperatingPoint
from locum.progress import Progress
from locum.report.pages import write_report
from locum.study.budget import make_budget
from locum.study.comparisons import compare_arms, lead_recovered, reach_verdict
from locum.study.crossvalidation import collect, train_arms
from locum.study.run import open_study, prepare_study
from locum.tasks.segment.config import SegmentSettings
from locum.tasks.segment.demo import write_cases
from locum.tasks.segment.metrics import SegmentScorer

SCANS = ("t1", "flair", "mask")
QUICK = {"inputs": "t1", "weights": "none", "width": 4, "steps": 2, "folds": 2}
LEARNS = QUICK | {"width": 8, "steps": 120, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    write_cases(folder / "all.csv", 24, np.random.default_rng(1))
    return [row | {name: folder / row[name] for name in SCANS} for row in read_rows(folder / "all.csv")]


@pytest.fixture(scope="module")
def study(heads, tmp_path_factory):
    """The student reads the easy sequence, so that a short run gives real masks."""
    folder = tmp_path_factory.mktemp("segment")
    rows = [
        *heads[:14],
        heads[14] | {"t1": ""},
        heads[15] | {"flair": ""},
        *(row | {"mask": ""} for row in heads[16:20]),
    ]
    given = LEARNS | {"inputs": "flair", "teacher_inputs": "t1,flair"}
    return locum.train("segment", write_rows(folder / "cases.csv", rows), **given, out=folder / "run")


@pytest.fixture(scope="module")
def model(study):
    return locum.load_model(study.model, precision="fp32")


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def dice(one, other):
    return 2 * ((one > 0) & (other > 0)).sum() / ((one > 0).sum() + (other > 0).sum())


def trained(tmp_path, rows, **settings):
    return locum.train("segment", write_rows(tmp_path / "cases.csv", rows), **QUICK | settings, out=tmp_path / "run")


def test_every_row_is_used_and_every_arm_learns(study):
    counts = {name: cohort["cases"] for name, cohort in study.metrics["cohorts"].items()}
    assert counts == {"labelled": 15, "teacher": 14, "teacher, lacking a scan": 2, "labelled by the teacher": 4}
    assert study.metrics["left_out"] == []
    assert list(study.metrics["arms"]) == ["teacher", "baseline", "student", "control"]
    assert min(figures["dice"]["value"] for figures in study.metrics["arms"].values()) > 0.7
    page = (study.folder / "cases.html").read_text()
    assert [page.count(f"{rank}: ") for rank in ("Best", "Median", "Worst")] == [4, 4, 4]
    assert "head0" not in study.report.read_text() + (study.model / "model.json").read_text()


def test_the_figures_are_those_of_the_rows(study):
    rows = [row for row in read_rows(study.folder / "out_of_fold.csv") if row["arm"] == "student"]
    scores, doubts = (np.array([float(row[name]) for row in rows]) for name in ("dice", "uncertainty"))
    figures = study.metrics["arms"]["student"]
    assert figures["dice"]["value"] == pytest.approx(scores.mean())
    assert figures["uncertainty_correlation"]["value"] == pytest.approx(spearmanr(scores, doubts).statistic)


def test_the_held_out_masks_are_those_that_were_scored(study, heads):
    references = {row["case"]: row["mask"] for row in heads}
    for row in read_rows(study.folder / "out_of_fold.csv"):
        mask = study.folder / "out_of_fold" / row["arm"] / f"{row['case']}.nii.gz"
        assert dice(voxels(mask), voxels(references[row["case"]])) == pytest.approx(float(row["dice"]))
        assert (nibabel.load(mask).affine == nibabel.load(references[row["case"]]).affine).all()


def test_other_tools_masks_are_scored_as_arms(study, heads, tmp_path):
    for fold, split in enumerate(json.loads((study.folder / "splits_final.json").read_text())):
        (folder := tmp_path / "shifted" / f"fold_{fold}" / "validation").mkdir(parents=True)
        for row in (row for row in heads if row["case"] in split["val"]):
            saved(folder / f"{row['case']}.nii.gz", np.roll(voxels(row["mask"]), 4, 0), np.diag([4.0, 4, 8, 1]))
    tools = [f"same={study.folder / 'out_of_fold/baseline'}", f"shifted={tmp_path / 'shifted'}"]
    assert cli("compare", study.folder, "--predictions", *tools, "--out", tmp_path / "out").returncode == 0
    found = json.loads((tmp_path / "out/metrics.json").read_text())
    tested = heads[:15]
    expected = np.mean([dice(np.roll(voxels(row["mask"]), 4, 0), voxels(row["mask"])) for row in tested])
    assert found["arms"]["shifted"]["dice"]["value"] == pytest.approx(expected)
    assert found["arms"]["same"]["hd95"] == study.metrics["arms"]["baseline"]["hd95"]
    differences = [found["comparisons"][f"{tool} - baseline"]["dice"] for tool in ("same", "shifted")]
    assert (differences[0]["value"], differences[0]["p"]) == (0, 1) and differences[1]["value"] < -0.1
    assert "head0" not in (tmp_path / "out/report.html").read_text()

    next((tmp_path / "shifted").rglob("head003*")).unlink()
    with pytest.raises(locum.InputError, match="has no mask for 'head003'"):
        locum.compare(study.folder, {"shifted": tmp_path / "shifted"}, tmp_path / "again")


def test_saved_networks_predict_what_they_did_before_saving(study, model, heads):
    rows = {row["case"]: row for row in read_rows(study.folder / "out_of_fold.csv") if row["arm"] == model.manifest.arm}
    for case in heads[:4]:
        before = rows[case["case"]]
        found = model.predictor.infer(row_of(flair=case["flair"]), [model.networks[int(before["fold"])]]).probabilities
        # The fold had its own operating point, which is one of these.
        points = [
            OperatingPoint(threshold=at, rules=[rule]) for at in found.plan.thresholds for rule in found.plan.rules
        ]
        after = [found.uncertainty(found.mask(point)) for point in points]
        assert np.abs(np.array(after) - float(before["uncertainty"])).min() < 1e-4


def test_bf16_is_used_only_where_it_is_fast_and_hardly_moves_a_mask(study, heads, monkeypatch):
    results = []
    for has_instructions in (False, True):
        monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda has=has_instructions: has)
        results += locum.load_model(study.model, "cpu").predict({"flair": heads[20]["flair"]})
    full, reduced = results
    assert full["uncertainty"] != reduced["uncertainty"] == pytest.approx(full["uncertainty"], abs=0.01)
    assert dice(full["mask"], reduced["mask"]) > 0.98


def test_evaluation_scores_the_masks_that_predict_writes(study, model, heads, tmp_path):
    table = write_rows(tmp_path / "new.csv", heads[20:])
    predicted = model.predict(table, tmp_path / "masks")
    masks = [voxels(tmp_path / "masks" / row["mask"]) for row in predicted]
    expected = np.mean([dice(mask, voxels(row["mask"])) for mask, row in zip(masks, heads[20:], strict=True)])
    [figures] = locum.evaluate(study.model, table, tmp_path / "scores", precision="fp32")["arms"].values()
    assert figures["dice"]["value"] == pytest.approx(expected)
    assert [row["volume_ml"] for row in predicted] == pytest.approx([mask.sum() * 0.128 for mask in masks])
    assert [row["warning"] for row in predicted] == [""] * 4


@pytest.mark.parametrize("stored", ["flipped", "permuted", "tilted", "resampled obliquely"])
def test_the_same_mask_in_world_space_however_the_scan_is_stored(model, heads, tmp_path, stored):
    original = nibabel.load(heads[20]["flair"])
    [usual] = model.predict({"flair": heads[20]["flair"]})
    expected = nibabel.Nifti1Image(usual["mask"], original.affine)
    turn = from_matvec(Rotation.from_euler("z", 12, degrees=True).as_matrix(), (20, -18, 0))
    if stored == "tilted":
        image, expected = (
            nibabel.Nifti1Image(np.asarray(each.dataobj), turn @ each.affine) for each in (original, expected)
        )
    elif stored == "resampled obliquely":
        image = resample_from_to(original, ((96, 96, 8), turn @ np.diag([2, 2, 8, 1])), order=1)
    else:
        image = original.as_reoriented([[0, -1], [1, 1], [2, -1]] if stored == "flipped" else [[2, -1], [0, 1], [1, 1]])
    image.set_qform(from_matvec(np.eye(3), (0, 0, 0.01)) @ image.affine, code=1, update_affine=False)
    image.header["descrip"] = "a patient's name"
    nibabel.save(image, tmp_path / "scan.nii")

    [result] = model.predict({"flair": tmp_path / "scan.nii"}, tmp_path / "out")
    mask, source = nibabel.load(tmp_path / "out" / result["mask"]), nibabel.load(tmp_path / "scan.nii")
    assert mask.shape == source.shape
    for form in ("get_qform", "get_sform"):
        (ours, our_code), (theirs, their_code) = (getattr(each, form)(coded=True) for each in (mask, source))
        assert our_code == their_code and (ours == theirs).all()
    assert mask.header["descrip"] == b""
    back = np.asarray(resample_from_to(mask, expected, order=0, mode="nearest").dataobj)
    assert dice(back, usual["mask"]) >= (0.85 if stored == "resampled obliquely" else 1)


def test_an_unfamiliar_scan_gets_a_warning(model, heads, tmp_path):
    scan, grid = voxels(heads[20]["flair"]), np.diag([4.0, 4, 8, 1])
    strange = {
        "pixel size": (scan, np.diag([1.0, 1, 8, 1])),
        "range of intensities": (scan * 50.0, grid),
        "another kind of image": (np.random.default_rng(0).uniform(0, 500, scan.shape), grid),
    }
    for cause, (array, affine) in strange.items():
        [result] = model.predict({"flair": saved(tmp_path / "a.nii", array, affine)})
        assert result["status"] == "ok"
        assert cause in result["warning"]


def test_unknown_spacing_gives_no_volume(model, heads, tmp_path):
    nibabel.save(nibabel.Nifti1Image(voxels(heads[20]["flair"]), np.eye(4)), tmp_path / "a.nii")
    model.predict({"flair": tmp_path / "a.nii"}, tmp_path / "out")
    [row] = read_rows(tmp_path / "out/predictions.csv")
    assert (row["volume_ml"], "no voxel size" in row["warning"]) == ("", True)
    assert dice(voxels(tmp_path / "out" / row["mask"]), voxels(heads[20]["mask"])) > 0.7


def test_dicom_folders_give_the_same_masks_as_nifti(heads, tmp_path):
    def from_dicom(row):
        frames = slices(voxels(row["flair"]), np.diag([4.0, 4, 8, 1]), SliceThickness=8)
        return row | {"flair": export(tmp_path / "export" / row["case"], frames)}

    results = {}
    for name, rows in (("nifti", heads[:7]), ("dicom", [from_dicom(row) for row in heads[:7]])):
        (tmp_path / name).mkdir()
        run = trained(tmp_path / name, rows[:6], **LEARNS | {"inputs": "flair", "steps": 50, "folds": 1})
        [results[name]] = locum.load_model(run.model).predict({"flair": rows[6]["flair"]}, tmp_path / name / "out")
    nifti, dicom = (voxels(tmp_path / name / "out" / result["mask"]) for name, result in results.items())
    assert nifti.any() and (nifti == dicom).all()
    assert pydicom.dcmread(tmp_path / "dicom/out" / results["dicom"]["dicom_seg"]).pixel_array.sum() == nifti.sum()


def test_optional_inputs_are_used_when_present_and_each_is_scored(heads, tmp_path):
    run = trained(tmp_path, [*heads[:14], heads[14] | {"flair": ""}], **LEARNS, optional_inputs="flair")
    assert {name: each["cases"] for name, each in run.metrics["arm_details"].items()} == {
        "baseline": 15,
        "baseline+flair": 14,
    }
    assert run.metrics["comparisons"]["baseline+flair - baseline"]["dice"]["value"] > 0.1
    new = write_rows(tmp_path / "new.csv", [heads[20], heads[20] | {"case": "without", "flair": ""}])
    both, one = locum.load_model(run.model).predict(new)
    assert one["status"] == "ok"
    assert dice(both["mask"], voxels(heads[20]["mask"])) > dice(one["mask"], voxels(heads[20]["mask"]))


def test_masks_on_one_slice_need_an_answer_and_then_teach_the_whole_lesion(heads, tmp_path):
    def largest_slice(row):
        mask = voxels(row["mask"])
        return row | {
            "mask": saved(
                tmp_path / f"{row['case']}.nii",
                mask * (np.arange(8) == mask.sum((0, 1)).argmax()),
                np.diag([4.0, 4, 8, 1]),
            )
        }

    rows = [largest_slice(row) for row in heads[:12]]
    with pytest.raises(locum.InputError, match=r"12 of 12 masks are one slice thick.*--mask-slices drawn"):
        trained(tmp_path, rows)
    run = trained(tmp_path, rows, **LEARNS | {"inputs": "flair"}, mask_slices="drawn")
    assert run.metrics["arms"]["baseline"]["dice"]["value"] > 0.8
    [result] = locum.load_model(run.model).predict({"flair": heads[20]["flair"]})
    assert dice(result["mask"], voxels(heads[20]["mask"])) > 0.7


def test_pictures_of_varied_sizes_with_two_labels_and_an_empty_mask(tmp_path):
    random, rows = np.random.default_rng(0), []
    for number in range(12):
        side = int(random.integers(40, 56))
        mask = np.zeros((side, 48), np.uint8)
        for value, top in ((3, 3), (7, 22)) if number else ():
            left = random.integers(2, 32)
            mask[top : top + 14, left : left + 14] = value
        picture = random.integers(60, 110, (side, 48, 3), np.uint8) + 120 * np.dstack([mask == 3, mask == 7, mask == 9])
        rows.append({"case": number, "photo": tmp_path / f"{number}.png", "mask": tmp_path / f"m{number}.png"})
        Image.fromarray(picture.astype(np.uint8)).save(rows[-1]["photo"])
        Image.fromarray(mask).save(rows[-1]["mask"])
    run = trained(tmp_path, rows[:11], **LEARNS | {"inputs": "photo"})
    assert min(run.metrics["arms"]["baseline"][name]["value"] for name in ("dice_3", "dice_7")) > 0.7
    assert run.metrics["cohorts"]["labelled"]["strata"] == {"with a lesion": 10, "empty mask": 1}
    [result] = locum.load_model(run.model).predict({"photo": rows[11]["photo"]}, tmp_path / "out")
    assert (np.asarray(Image.open(tmp_path / "out" / result["mask"])) == mask).mean() > 0.95


def test_a_3d_network_learns(heads, tmp_path):
    run = trained(tmp_path, heads[:8], **LEARNS | {"inputs": "flair", "folds": 1}, dimensions="3d")
    [result] = locum.load_model(run.model).predict({"flair": heads[20]["flair"]})
    assert dice(result["mask"], voxels(heads[20]["mask"])) > 0.6


def test_the_paper_preset_has_all_five_variants(heads, tmp_path):
    run = trained(tmp_path, heads[:4], preset="paper", teacher_inputs="t1,flair", arms="all")
    arms = run.metrics["arms"]
    assert list(arms) == ["teacher", "baseline", "student", "m1", "m2", "m3", "m4", "m5"]
    assert arms["student"] == arms["m5"]
    curves = run.metrics["charts"][-1]["lines"]
    first = {name: curves[name][1][0] for name in arms}
    assert first["baseline"] < first["m1"] < first["m3"] < first["m5"] < first["m4"]


def test_no_stage_reads_a_test_patients_scan_or_a_hidden_mask(heads, tmp_path, monkeypatch):
    rows = [*heads[:12], heads[12] | {"flair": ""}, heads[13] | {"patient": "head000", "mask": ""}]
    extra = write_rows(
        tmp_path / "extra.csv",
        [heads[14] | {"patient": "head001"}, heads[2] | {"case": "copy", "patient": "x"}, heads[15]],
    )
    given = {"table": write_rows(tmp_path / "cases.csv", rows), "unlabelled": extra, "teacher_inputs": "t1,flair"}
    opened = open_study(
        "segment", SegmentSettings.gather(QUICK | given | {"keep_masks": 0.6, "out": tmp_path / "run"}), Progress()
    )
    prepare_study(opened, 0, Progress())
    read, load = [], Cache.__getitem__
    monkeypatch.setattr(Cache, "__getitem__", lambda cache, case: read.append((cache.name, case)) or load(cache, case))
    kept = {*opened.cohorts["labelled"]}
    for split in opened.splits.all:
        tested = {case.row.patient for case in opened.splits.test("with a mask", split)}
        tested |= {"x"} if "head002" in tested else set()
        networks = {}
        for stage in opened.stages:
            read.clear()
            list(training := opened.begin(stage, split, 3, networks))
            networks[stage] = training.spec.result
            assert read and not tested & {case.row.patient for _, case in read}
            assert {case for part, case in read if part == "masks"} <= kept


def test_the_control_is_the_student_without_its_teacher(heads, tmp_path):
    given = {
        "plan": {"distillation": {"weight": 0, "swap_min_correlation": -1}},
        "table": write_rows(tmp_path / "cases.csv", heads[:6]),
        "teacher_inputs": "t1,flair",
        "out": tmp_path / "run",
    }
    opened = open_study("segment", SegmentSettings.gather(QUICK | given | {"precision": "fp32"}), Progress())
    prepare_study(opened, 0, Progress())
    train_arms(opened, make_budget(opened, 0, Progress()), Progress())
    losses = {stage: [each.losses for each in records] for stage, records in collect(opened)[0].records.items()}
    _, baseline, student, control = (np.array(losses[arm.stage]) for arm in opened.arms)
    assert student == pytest.approx(control, abs=1e-4)
    assert student != pytest.approx(baseline, abs=1e-4)


def test_withheld_masks_choose_no_threshold(heads, tmp_path, monkeypatch):
    fitted, fit = set(), SegmentScorer.fit
    monkeypatch.setattr(
        SegmentScorer, "fit", lambda own, cases, outputs: fitted.update(cases) or fit(own, cases, outputs)
    )
    run = trained(tmp_path, heads[:8], keep_masks=0.5)
    assert len(fitted) == run.metrics["cohorts"]["labelled"]["cases"] == 4
    assert run.metrics["arm_details"]["baseline"]["cases"] == 8


def test_only_a_sequence_that_shows_the_lesion_alike_is_swapped_in(heads, tmp_path):
    def with_others(row):
        flair, grid = voxels(row["flair"]).astype(float), np.diag([4.0, 4, 8, 1])
        others = {"twin": flair**0.8, "opposite": flair * (1 - 0.8 * voxels(row["mask"]))}
        return row | {name: saved(tmp_path / f"{row['case']}{name}.nii", each, grid) for name, each in others.items()}

    given = {
        "table": write_rows(tmp_path / "cases.csv", [with_others(row) for row in heads[:4]]),
        "out": tmp_path / "run",
    }
    given |= {"inputs": "flair", "teacher_inputs": "flair,opposite,twin"}
    opened = open_study("segment", SegmentSettings.gather(QUICK | given), Progress())
    prepare_study(opened, 0, Progress())
    stage, split = opened.arms[2].stage, opened.splits.all[0]
    teacher = {stage.teacher: opened.begin(stage.teacher, split, 1, {}).spec.result}
    spec = opened.begin(stage, split, 1, teacher).spec
    shown = np.concatenate([spec.draw(np.random.default_rng(seed))["shown"][:, 0] for seed in range(20)])
    assert np.bincount(shown) / len(shown) == pytest.approx([0.65, 0, 0.35], abs=0.08)


def test_every_fault_comes_at_once(heads, tmp_path):
    scan, far = voxels(heads[0]["t1"]), from_matvec(np.diag([4.0, 4, 8]), (900, 0, 0))
    faults = [
        ({"flair": saved(tmp_path / "far.nii", scan, far)}, "column 'flair': this does not overlap 't1'"),
        ({"mask": saved(tmp_path / "off.nii", voxels(heads[0]["mask"]), far)}, "column 'mask': the mask lies outside"),
        ({"mask": heads[0]["t1"]}, "is grey, not a mask"),
        ({"t1": "gone.nii"}, "does not exist"),
    ]
    rows = [row | change for row, (change, _) in zip(heads, faults, strict=False)] + heads[4:8]
    with pytest.raises(locum.InputError) as caught:
        trained(tmp_path, rows, teacher_inputs="t1,flair")
    for number, (problem, (_, cause)) in enumerate(zip(caught.value.problems, faults, strict=True), 2):
        assert f"row {number} " in problem and cause in problem


@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parent / "stored").glob("segment-*")), ids=lambda path: path.name
)
def test_stored_runs_still_open_and_predict_the_same(stored, tmp_path):
    """Never regenerate these folders: they stand for what users have kept."""
    model = locum.load_model(stored / "model", precision="fp32")
    for radius, expected in json.loads((stored / "expected.json").read_text()).items():
        [result] = model.predict({"flair": saved(tmp_path / "a.nii", blob(float(radius)), np.diag([4.0, 4, 8, 1]))})
        assert [result["volume_ml"], result["uncertainty"]] == pytest.approx(expected, rel=0.02)
    (tmp_path / "metrics.json").write_bytes((stored / "metrics.json").read_bytes())
    assert "Dice" in write_report(tmp_path).read_text()


def test_registration_and_a_data_set_folder_from_the_command_line(heads, tmp_path):
    for row in heads[:3]:
        for column, name in {"t1": "imagesTr/{}_0000", "flair": "imagesTr/{}_0001", "mask": "labelsTr/{}"}.items():
            (path := tmp_path / f"{name.format(row['case'])}.nii.gz").parent.mkdir(exist_ok=True)
            path.write_bytes(row[column].read_bytes())
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "FLAIR"}, "file_ending": ".nii.gz"}')
    options = "--inputs t1,flair --register --weights none --width 4 --steps 1 --folds 1 --out run"
    result = cli("train", "segment", ".", *options.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "registered rigidly" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("teacher", "share"), [(0.9, 0.25), (0.5, None)])
def test_the_share_of_the_lead_is_given_only_if_the_teacher_leads(heads, tmp_path, teacher, share):
    given = {"table": write_rows(tmp_path / "cases.csv", heads), "teacher_inputs": "t1,flair", "out": tmp_path / "run"}
    given["plan"] = {"distillation": {"swap_probability": 0}}
    opened = open_study("segment", SegmentSettings.gather(QUICK | given | {"folds": 4}), Progress())
    cases, ease = np.arange(24), np.linspace(-0.05, 0.05, 24)
    others = dict.fromkeys([*opened.scorer().metric_names, "uncertainty", "weight"], np.ones(24))
    means = {"teacher": teacher, "baseline": 0.5, "student": 0.6}
    outcomes = {arm: Outcomes(cases, [others | {"dice": means[arm.name] + ease}], [cases % 4]) for arm in opened.arms}
    comparisons = compare_arms(opened, outcomes)
    recovered = lead_recovered(opened, outcomes, comparisons)
    assert (recovered and round(recovered["value"], 6)) == share
    assert reach_verdict(opened, comparisons).outcome == "helped"  # Without swaps there is no control to beat.


@pytest.mark.parametrize("seed", [0, 2])
def test_a_narrow_network_learns_on_a_gpus_patches_where_lesions_are_rarer(heads, tmp_path, seed):
    run = trained(tmp_path, heads[:14], **LEARNS | {"inputs": "flair", "plan_for": "gpu", "seed": seed})
    assert run.metrics["arms"]["baseline"]["dice"]["value"] > 0.8
