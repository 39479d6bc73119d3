"""Public files from real scanners, against answers that were worked out with other programs."""

import json

import numpy as np
import pydicom
import pytest
from helpers import SHARED, needs_shared_data
from nibabel.affines import apply_affine, voxel_sizes

import locum
from locum.images.dicom.segmentation import write_segmentation
from locum.images.structures import Mask

FORMATS = SHARED / "formats"
CASES = json.loads((FORMATS / "expected.json").read_text())["cases"] if FORMATS.is_dir() else {"absent": {}}
CAUSES = {
    "mr_two_echoes": "holds 2 scans.*#echo=1.*#echo=2",
    "mr_missing_slice": r"missing slice.*instance \d+.*7.2 mm",
    "mr_siemens_mosaic": "mosaic",
    "nifti_4d": "#volume=0; #volume=1",
}
pytestmark = needs_shared_data


def assert_volume(scan, answer):
    to_lps = np.diag([-1, -1, 1, 1]) @ scan.affine
    spacing = voxel_sizes(to_lps)
    cosines = np.abs(np.array(answer["axes_lps"]) @ (to_lps[:3, :3] / spacing))
    order = cosines.argmax(axis=1)
    assert cosines.max(axis=1) == pytest.approx(1, abs=1e-3)
    assert np.array(scan.array.shape)[order].tolist() == answer["shape"]
    assert spacing[order] == pytest.approx(answer["spacing_mm"], abs=1e-2)
    assert scan.array.mean(dtype=float) == pytest.approx(answer["mean"], abs=answer["value_tolerance"])
    for probe in answer["probes"]:
        index = np.rint(apply_affine(np.linalg.inv(to_lps), probe["lps_mm"])).astype(int)
        assert np.linalg.norm(apply_affine(to_lps, index) - probe["lps_mm"]) <= answer["position_tolerance_mm"]
        assert scan.array[tuple(index)] == pytest.approx(probe["value"], abs=answer["value_tolerance"])


def assert_picture(scan, answer):
    assert scan.shape == (answer.get("frames", 1), answer["height"], answer["width"])
    for probe in answer["probes"]:
        colour = scan.channels[:, probe.get("frame", 0), probe["row"], probe["col"]]
        assert np.abs(colour.astype(int) - probe["rgb"]).max() <= answer["tolerance"]


@pytest.mark.parametrize("name", CASES)
def test_each_is_read_right_or_refused_with_the_cause(name, recwarn):
    answer = CASES[name]
    path = FORMATS / answer["input"]
    if name in CAUSES:
        assert answer["expect"] != "read"
        with pytest.raises(locum.InputError, match=CAUSES[name]):
            locum.read(path)
        for choice, chosen in answer.get("choices", {}).items():
            assert_volume(locum.read(f"{path}#{choice.replace(' ', '=')}"), chosen)
        return
    scan = locum.read(path)
    assert scan.kind == answer["kind"].replace("photo", "photograph")
    (assert_volume if scan.kind == "volume" else assert_picture)(scan, answer)
    assert any(each.category is locum.InputWarning for each in recwarn) == ("warn" in answer)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["mr_ge_sagittal_oblique", "mr_per_slice_rescale", "mr_philips_enhanced"])
def test_anonymised_series_still_get_a_segmentation(name, tmp_path):
    scan = locum.read(FORMATS / name)
    classes = (scan.array > scan.array.mean()).astype(np.uint8)
    write_segmentation(tmp_path / "seg.dcm", Mask.of_classes(classes, ["one"], [[0]], scan), scan)
    assert pydicom.dcmread(tmp_path / "seg.dcm").pixel_array.sum() == classes.sum()
