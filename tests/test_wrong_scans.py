"""Wrong scans get a warning, right ones get none, and a network's NaN is no result."""

import json
import shutil
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from dicom_files import export, slices
from helpers import SHARED, blob, needs_shared_data, read_rows, row_of, saved, write_rows
from safetensors.numpy import load_file, save_file
from scipy import ndimage

import locum
from locum.cohort.patients import Case
from locum.images.scan import Scan
from locum.images.signature import signatures, stats_and_digests
from locum.images.stats import image_stats
from locum.inference.ood import grid_pixel, ood_warnings, training_ranges
from locum.inference.swaps import fit_column_pairs, swap_warnings
from locum.preprocessing.plan import FixedShape, OodMargins
from locum.progress import Progress
from locum.study.checking import check_table
from locum.study.training_scans import misplaced_scans
from locum.tasks.segment.demo import VOXEL_MM, head, write_cases

STORED, MARGINS = Path(__file__).parent / "stored", OodMargins()
TINY = {"weights": "none", "width": 4, "steps": 1, "folds": 2}
TASKS = {
    "classify": {"inputs": "t1,flair", "label": "site", "positive": "north"},
    "segment": {"inputs": "t1", "optional_inputs": "flair"},
    "anomaly": {"inputs": "t1", "target": "flair", "mask": "mask"},
}


def volume(array, spacing=VOXEL_MM):
    return Scan("volume", array, np.diag([*spacing, 1]), in_mm=True)


def case_of(name, **arrays):
    return Case(row_of(case=name), signatures({column: volume(array) for column, array in arrays.items()}))


def flagged(pairs, cases, columns, sources):
    """The share of cases that get a warning when `columns` are filled from `sources`."""
    given = ({one: case.signatures[other] for one, other in zip(columns, sources, strict=True)} for case in cases)
    return np.mean([bool(swap_warnings(*stats_and_digests(each), pairs)) for each in given])


def swapped(row):
    return row | {"t1": row["flair"], "flair": row["t1"]}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    write_cases(folder / "all.csv", 20, np.random.default_rng(1))
    rows = read_rows(folder / "all.csv")
    return [row | {name: folder / row[name] for name in ("t1", "flair", "mask")} for row in rows]


@pytest.fixture(scope="module")
def training(heads, tmp_path_factory):
    """Its row head003 is swapped, and head005 has one file twice."""
    rows = [*heads[:3], swapped(heads[3]), heads[4], heads[5] | {"t1": heads[5]["flair"]}, *heads[6:16]]
    return write_rows(tmp_path_factory.mktemp("table") / "cases.csv", rows)


def test_swaps_are_found_on_a_scanner_with_other_scales():
    random = np.random.default_rng(0)
    made = [head(random) for _ in range(40)]
    pairs = fit_column_pairs([case_of(n, t1=it["t1"], flair=it["flair"]) for n, it in enumerate(made[:20])], MARGINS)
    new = [case_of("new", t1=each["t1"] * 9.0 + 50, flair=each["flair"] / 400) for each in made[20:]]
    assert flagged(pairs, new, ("t1", "flair"), ("t1", "flair")) <= 0.1
    assert flagged(pairs, new, ("t1", "flair"), ("flair", "t1")) >= 0.9
    assert flagged(pairs, new, ("t1", "flair"), ("t1", "t1")) == 1
    assert flagged(pairs, new, ["t1"], ["t1"]) <= 0.1
    assert flagged(pairs, new, ["t1"], ["flair"]) >= 0.9


def test_columns_that_cannot_be_told_apart_raise_no_alarm_even_with_repeated_patients():
    random = np.random.default_rng(0)
    cases = [case_of(number, a=head(random)["t1"], b=head(random)["t1"]) for number in range(20)]
    repeats = [replace(case, row=row_of(case=f"{case.row.case}{visit}")) for case in cases for visit in "abc"]
    assert fit_column_pairs(repeats, MARGINS) == []
    assert list(misplaced_scans(cases, MARGINS)) == []


@needs_shared_data
@pytest.mark.parametrize(("name", "columns"), [("lgg_mri", ("t1", "flair", "t1c")), ("sarcoma", ("ct", "t1", "pet"))])
def test_swaps_are_found_in_public_scans(name, columns):
    rows = [row for row in read_rows(SHARED / name / "cases.csv") if all(map(row.get, columns))]
    scans = ({column: locum.read(SHARED / name / row[column]) for column in columns} for row in rows)
    cases = [Case(row_of(case=number), signatures(each)) for number, each in enumerate(scans)]
    pairs = fit_column_pairs(cases[::2], MARGINS)
    right, *wrong = (flagged(pairs, cases[1::2], columns, order) for order in permutations(columns))
    assert right <= 0.1 and min(wrong) >= 0.9


def test_check_finds_a_swapped_row_and_a_file_given_twice(training):
    first, second = check_table(training, None, [], Progress()).sections["Scans in the wrong column"]
    assert "head003" in first and "'t1' and 'flair' look swapped" in first
    assert "head005" in second and "'t1' and 'flair' hold the same image" in second


@pytest.mark.parametrize("task", TASKS)
def test_every_task_warns_of_wrong_scans(task, heads, training, tmp_path):
    run = locum.train(task, training, **TINY | TASKS[task], out=tmp_path / "run")
    notices = (run.folder / "cases.html").read_text()
    assert "head003, its columns" in notices and "head005, its columns" in notices
    assert "head0" not in (run.model / "model.json").read_text()

    twice = heads[18] | {"t1": shutil.copy(heads[18]["flair"], tmp_path / "copy.nii.gz")}
    table = write_rows(tmp_path / "new.csv", [heads[16], swapped(heads[17]), twice, heads[0]])
    warnings = [row["warning"] for row in locum.load_model(run.model).predict(table)]
    assert warnings[0] == ""
    for warning, cause in zip(warnings[1:], ("look swapped", "the same image", "was trained on"), strict=True):
        assert cause in warning and "'t1'" in warning and "'flair'" in warning
    locum.evaluate(run.model, table, tmp_path / "scores", allow_seen=True)
    assert [row["warning"] for row in read_rows(tmp_path / "scores/results.csv")] == warnings


def test_a_photograph_may_be_registered_to_itself():
    photograph = STORED / "match-format-1/fixed.jpg"
    [row] = locum.load_model(STORED / "match-format-1/model").predict(dict.fromkeys(["fixed", "moving"], photograph))
    assert (row["status"], "same image" in row["warning"]) == ("ok", False)
    same = signatures(dict.fromkeys(["fixed", "moving"], locum.read(photograph)))
    assert list(misplaced_scans([Case(row_of(), same)], MARGINS)) == []


@pytest.mark.parametrize(
    ("pixel", "thickness", "grid", "cause"),
    [
        *((pixel, 8, 0, None) for pixel in (1, 2.4, 3.6, 4.4, 6.4)),
        *((4, thickness, 0, None) for thickness in (3.2, 16)),
        (12, 8, 0, "pixel size"),
        (12, 8, 12, None),
        (4, 1, 0, "slice spacing"),
        (4, 21.3, 0, "slice spacing"),
    ],
)
def test_spacing_warns_only_where_resampling_cannot_make_up_for_it(pixel, thickness, grid, cause):
    random, spacing = np.random.default_rng(0), np.array([pixel, pixel, thickness])
    ranges = training_ranges(image_stats(volume(head(random)["flair"])) for _ in range(10))
    array = ndimage.zoom(head(random)["flair"], VOXEL_MM / spacing, order=1, grid_mode=True, mode="nearest")
    reasons = " ".join(ood_warnings(image_stats(volume(array, spacing)), ranges, MARGINS, grid))
    assert cause in reasons if cause else "pixel size" not in reasons if grid else not reasons


def test_a_classifiers_pixel_follows_from_its_crop():
    whole, ranges = FixedShape(shape=(8, 32, 32)), {"width": (192.0, 240.0)}
    assert grid_pixel(whole, ranges, has_roi=False) == 6
    assert grid_pixel(whole.replace(box=(64, 64, 64)), ranges, has_roi=False) == 2
    assert grid_pixel(whole, ranges, has_roi=True) == 0


def assert_fails_without_files(model, scan, out):
    [row] = model.predict(dict.fromkeys(model.predictor.reads, scan), out)
    assert "NaN or infinite" in row["status"]
    assert [file.name for file in out.iterdir()] == ["predictions.csv"]


@pytest.mark.parametrize("task", ["classify", "segment", "anomaly", "match"])
def test_weights_that_give_nan_give_no_result(task, tmp_path):
    folder = shutil.copytree(STORED / f"{task}-format-1/model", tmp_path / "model")
    file = folder / f"network-{json.loads((folder / 'model.json').read_text())['networks'] - 1}.safetensors"
    save_file({name: each * np.nan if each.ndim > 1 else each for name, each in load_file(file).items()}, file)
    scan = export(tmp_path / "series", slices(blob(6).astype(np.int16), np.diag([4.0, 4, 8, 1])))
    scan = STORED / "match-format-1/fixed.jpg" if task == "match" else scan
    assert_fails_without_files(locum.load_model(folder), scan, tmp_path / "out")


def test_an_export_that_gives_infinity_gives_no_result(tmp_path):
    model = locum.load_model(STORED / "other-format-1/segment-export")
    overflows = replace(model, networks=[lambda *given: [each + np.inf for each in model.networks[0](*given)]])
    assert_fails_without_files(overflows, saved(tmp_path / "a.nii", blob(6)), tmp_path / "out")
