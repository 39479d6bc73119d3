"""Public DICOM SEG, RTSTRUCT and 3D Slicer files against their publishers' voxel masks, and awkward masks."""

import json

import numpy as np
import pytest
from helpers import SHARED, needs_shared_data, read_rows
from nibabel.affines import apply_affine

import locum
from locum.images.masks import read_mask

OUTLINES = SHARED / "outlines"
CASES = read_rows(OUTLINES / "cases.csv") if OUTLINES.is_dir() else []
pytestmark = needs_shared_data


@pytest.mark.parametrize("row", CASES, ids=lambda row: row["case"])
def test_every_structure_has_its_published_volume_and_centre(row):
    expected = json.loads((OUTLINES / "expected.json").read_text())[row["case"]]
    scan = locum.read(OUTLINES / row["scan"])
    mask = locum.read_mask(OUTLINES / row["mask"], scan)
    assert mask.segments.keys() == expected.keys()
    assert not mask.notices
    is_contour = row["format"] == "rtstruct"
    for name, inside in mask.segments.items():
        assert (inside.shape, inside.dtype) == (scan.array.shape, bool)
        assert inside.sum() == pytest.approx(expected[name]["voxels"], rel=0.03 * is_contour, abs=0)
        centre = apply_affine(scan.affine, np.argwhere(inside).mean(axis=0)) * (-1, -1, 1)
        assert np.linalg.norm(centre - expected[name]["centre_lps_mm"]) < (0.5 if is_contour else 0.02)


@pytest.mark.parametrize("row", CASES, ids=lambda row: row["case"])
def test_a_mask_has_about_that_volume_without_its_scan(row):
    expected = json.loads((OUTLINES / "expected.json").read_text())[row["case"]]
    mask = read_mask(OUTLINES / row["mask"])
    for name, inside in mask.segments.items():
        ml = inside.sum() * abs(np.linalg.det(mask.affine)) / 1000
        assert ml == pytest.approx(expected[name]["ml"], rel=0.03)


@pytest.mark.filterwarnings("ignore::locum.InputWarning")
@pytest.mark.parametrize(
    ("case", "notice"),
    [
        ("mask_as_dicom_seg", None),
        ("mask_as_rtstruct", None),
        ("mask_file_for_each_structure", None),
        ("slicer_overlapping_layers", None),
        ("slicer_values_differ_by_case", None),
        ("labels_stored_with_a_slope", None),
        ("mask_without_geometry", "states no position"),
        ("mask_with_shifted_origin", "lies 28 mm from its grid"),
        ("mask_on_white_ground", "white ground"),
    ],
)
def test_awkward_masks_have_their_right_values(case, notice):
    folder = SHARED / "awkward" / case
    expected = json.loads((folder.parent / "expected.json").read_text())[case]
    for row in read_rows(folder / "cases.csv"):
        scan = locum.read(folder / row["scan"])
        mask = locum.read_mask(folder / row["mask"], scan)
        assert [notice in each for each in mask.notices] == [True] * bool(notice)
        counts = {name: inside.sum() for name, inside in mask.segments.items()}
        if pixels := expected.get("pixels"):
            assert counts == {"128": pixels["ring"], "255": pixels["core"]}
        elif voxels := expected.get("voxels") or expected.get("voxels_in_each_case"):
            assert counts == voxels
        else:
            centre = apply_affine(scan.affine, np.argwhere(mask.array).mean(axis=0))
            assert centre == pytest.approx(expected.get("centre_ras_mm") or expected["centre_ras_mm_voxel_on_voxel"])
            assert list(counts.values()) == [108]
