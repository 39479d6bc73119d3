"""The awkward but ordinary scans and tables of the public data, against the values that come with them."""

import json

import numpy as np
import pytest
from helpers import SHARED, needs_shared_data, read_rows
from nibabel.affines import voxel_sizes

import locum
from locum.cohort.table import read_table
from locum.errors import Problems

AWKWARD = SHARED / "awkward"
EXPECTED = json.loads((AWKWARD / "expected.json").read_text("utf-8")) if AWKWARD.is_dir() else {}
pytestmark = needs_shared_data


def read(name, ending=""):
    return locum.read(f"{AWKWARD / name / EXPECTED[name]['input']}{ending}")


@pytest.mark.parametrize(
    "name", ["spect_reconstruction", "high_throughput_jpeg_2000", "analyze_pair_and_mgz", "zipped_dicom"]
)
def test_formats_are_read(name):
    answer = EXPECTED[name]
    for file in np.atleast_1d(answer["input"]):
        scan = locum.read(AWKWARD / name / file)
        assert list(scan.array.shape) == answer["shape"]
        assert scan.array.mean() == pytest.approx(answer["mean"], abs=1e-3)
        assert scan.affine == pytest.approx(np.array(answer.get("affine_ras", np.eye(4))), abs=1e-4)


@pytest.mark.parametrize(
    "name", ["dynamic_pet_time_order", "ge_diffusion_b_values", "repeats_told_apart_by_instance_only"]
)
def test_repeats_are_offered_in_order(name):
    answer = EXPECTED[name]
    means = answer.get("mean_by_choice") or {f"#time={at}": mean for at, mean in enumerate(answer["means"], 1)}
    with pytest.raises(locum.InputError, match=".*".join(means)):
        read(name)
    assert {choice: read(name, choice).array.mean() for choice in means} == pytest.approx(means, abs=1e-3)


def test_padding_is_air():
    answer, scan = EXPECTED["ct_padding_above_range"], read("ct_padding_above_range")
    assert scan.array.max() == answer["highest_hu"]
    assert (scan.array <= -1000).sum() >= answer["padded_voxels"]


def test_spacing_is_in_mm():
    assert voxel_sizes(read("nrrd_in_microns").affine) == pytest.approx(EXPECTED["nrrd_in_microns"]["spacing_mm"])
    scan, answer = locum.read(AWKWARD / "tiff_stack/scan.tif"), EXPECTED["tiff_stack"]
    assert (list(scan.array.shape), voxel_sizes(scan.affine).tolist()) == (answer["shape"], answer["spacing_mm"])
    assert np.count_nonzero(locum.read(AWKWARD / "tiff_stack/mask.tif").array) == answer["mask_voxels"]


def test_two_thicknesses_are_resampled():
    with pytest.warns(locum.InputWarning, match=r"thickness changes \(2.5 and 5 mm\)"):
        scan = read("ct_two_thicknesses")
    assert scan.affine[2, 3] + scan.affine[2, 2] * np.arange(scan.shape[2]) == pytest.approx(np.arange(0, 26, 2.5))


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("one_slice_slightly_turned/scan", r"005.dcm.* turned by 1.1 degrees.* 0.1 is tolerated"),
        ("one_slice_slightly_turned/scan#part=1", r"005.dcm.* turned by 1.1 degrees"),
        ("tiled_slices_marked_vframe/grid.dcm", "mosaic.*dcm2niix"),
        ("mask_as_dicom_seg/seg.dcm", r"is a mask \(DICOM SEG\)"),
        ("mask_as_rtstruct/structures.dcm", r"is a mask \(RTSTRUCT"),
        ("mask_file_for_each_structure/structures", r"2 \.nii\.gz file"),
    ],
)
def test_what_is_no_scan_is_refused_for_its_cause(path, cause):
    with pytest.raises(locum.InputError, match=cause):
        locum.read(AWKWARD / path)


@pytest.mark.parametrize("file", ["cases.csv", "cases.txt"])
def test_tables_from_excel(file):
    [row] = read_table(AWKWARD / "csv_from_excel_on_windows" / file, Problems()).rows
    assert row["site"] == EXPECTED["csv_from_excel_on_windows"]["site"]


def test_the_nnunet_data_sets_keep_their_regions_and_their_colour(tmp_path):
    small = {"weights": "none", "width": 4, "steps": 1, "folds": 2}
    run = locum.train("segment", AWKWARD / "nnunet_regions", inputs="t2", **small, out=tmp_path / "regions")
    first = read_rows(run.folder / "out_of_fold.csv")[0]
    voxel_ml = locum.read(next((AWKWARD / "nnunet_regions/imagesTr").iterdir())).voxel_mm3 / 1000
    assert [float(first[f"reference_ml_{name}"]) / voxel_ml for name in ("whole", "core")] == pytest.approx([256, 32])
    run = locum.train("segment", AWKWARD / "nnunet_rgb_png", inputs="r,g,b", **small, out=tmp_path / "colour")
    assert run.metrics["arm_details"]["baseline"]["cases"] == 4
