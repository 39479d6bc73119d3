"""Reading, cropping, resampling and normalising."""

from itertools import permutations

import cv2
import nibabel
import numpy as np
import pytest
import SimpleITK
from helpers import fixed_shape, in_memory, input_plan, row_of, saved
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import locum
from locum.images.geometry import full_region, resample
from locum.images.scan import Scan
from locum.preprocessing.loading import Columns, load_as_planned, parse_point
from locum.preprocessing.normalisation import normalise
from locum.preprocessing.resampling import preprocess
from locum.tasks.classify.config import Saliency
from locum.tasks.classify.saliency import occlusion_map, write_saliency

TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 36, 12)), 1).astype(np.float32)
OBLIQUE = from_matvec(Rotation.from_euler("xz", [10, 20], degrees=True).as_matrix() * [2, 2, 5], [-30, 10, 40])


def prepared(plan, crop=(), **cells):
    case = load_as_planned(row_of(**cells), Columns(tuple(plan.columns), **dict(crop)), plan)
    return preprocess(case, plan)[0].astype(float)


@given(st.sampled_from(list(permutations(range(3)))), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_a_volume_prepares_the_same_however_it_is_stored(order, flips):
    stored = nibabel.Nifti1Image(TEXTURE, OBLIQUE).as_reoriented(np.c_[order, flips])
    plan = fixed_shape(box=[50, 60, 40])
    expected = preprocess(in_memory(Scan("volume", TEXTURE, OBLIQUE)), plan)[0]
    assert preprocess(in_memory(Scan("volume", stored.get_fdata(), stored.affine)), plan)[0] == pytest.approx(
        expected, abs=0.01
    )


def test_resampling_samples_the_right_places_in_world_space():
    world_x = apply_affine(OBLIQUE, np.moveaxis(np.indices(TEXTURE.shape), 0, -1))[..., 0]
    scan = Scan("volume", world_x, OBLIQUE)
    grid = full_region(scan).with_box((30, 30, 20)).grid((4, 8, 8))
    expected = apply_affine(grid, np.moveaxis(np.indices((4, 8, 8)), 0, -1))[..., 0]
    assert resample(scan, grid, (4, 8, 8))[0] == pytest.approx(expected, abs=1e-3)
    assert np.linalg.norm(grid[:3, :3], axis=0) == pytest.approx([5, 3.75, 3.75])


def test_slices_follow_the_plane_of_acquisition():
    sagittal = full_region(Scan("volume", TEXTURE, np.diag([5.0, 1, 1, 1])))
    assert np.abs(sagittal.directions[:, 0]).tolist() == [1, 0, 0]


def test_a_mask_and_a_point_both_centre_the_crop_on_the_target(tmp_path):
    volume = TEXTURE.copy()
    volume[8:12, 24:28, 3:5] += 20
    target = apply_affine(OBLIQUE, [9.5, 25.5, 3.5])
    mask = np.zeros((20, 20, 20), np.uint8)
    mask[4:16, 4:16, 4:16] = 1
    cells = {
        "mri": saved(tmp_path / "mri.nii", volume, OBLIQUE),
        "roi": saved(tmp_path / "roi.nii", mask, from_matvec(np.eye(3) * 2, target - 19)),
        "point": " ".join(f"{value:.2f}" for value in target),
    }
    literal = cells["point"].replace(" ", ",")
    for crop in ({"roi": "roi"}, {"centre": "point"}, {"centre": literal}):
        [cropped] = prepared(fixed_shape(box=[30] * 3 if "centre" in crop else None), crop, **cells)
        assert ndimage.center_of_mass(cropped > cropped.max() / 2) == pytest.approx((3.5, 15.5, 15.5), abs=0.5)


@pytest.mark.parametrize("text", ["1.5,-2,3", "1.5 -2 3", "(1.5, -2, 3)", "1,5; -2; 3", "1,5 -2,0 3,0"])
def test_points_as_people_write_them(text):
    assert parse_point(text).tolist() == [1.5, -2, 3]


def test_columns_on_different_grids_are_aligned_or_refused(tmp_path):
    first = saved(tmp_path / "a.nii", TEXTURE, OBLIQUE)
    shifted = OBLIQUE @ from_matvec(np.eye(3), [-7, 0, 0])
    padded = saved(tmp_path / "b.nii", np.pad(TEXTURE, [(7, 0), (0, 0), (0, 0)], "edge"), shifted)
    plan = fixed_shape(["a", "b"], box=[50, 50, 40])
    one, other = prepared(plan, a=first, b=padded)
    assert one == pytest.approx(other, abs=0.01)
    with pytest.raises(locum.InputError, match=r"column 'b'.*does not overlap"):
        prepared(plan, a=first, b=saved(tmp_path / "c.nii", TEXTURE, from_matvec(np.eye(3), [900, 0, 0])))


def test_clahe_brings_out_faint_detail_in_three_dimensions():
    volume = np.random.default_rng(0).normal(0, 1, (1, 32, 32, 32))
    volume[:, 16:] += 30  # Slice by slice, this step between slices would be invisible.
    plain, equalised = (normalise(volume, input_plan(clahe=clahe)) for clahe in (False, True))
    assert equalised[:, :8].std() > 2 * plain[:, :8].std()
    assert equalised[:, 24:].mean() > equalised[:, :8].mean() + 1
    assert (equalised.mean(), equalised.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("frames", [2, 4, 30])
def test_clips_of_any_length_keep_their_order_and_whole_frames(frames):
    clip = Scan("clip", np.arange(frames)[:, None, None] * np.ones((1, 20, 20)))
    picked = resample(clip, full_region(clip).grid((4, 16, 16)), (4, 16, 16))[0, :, 8, 8]
    assert picked.tolist() == {2: [0, 0, 1, 1], 4: [0, 1, 2, 3], 30: [3, 11, 18, 26]}[frames]


@pytest.mark.parametrize("ending", ["nrrd", "mha"])
def test_other_volume_formats_match_nifti(tmp_path, ending):
    SimpleITK.WriteImage(SimpleITK.ReadImage(saved(tmp_path / "a.nii.gz", TEXTURE, OBLIQUE)), tmp_path / f"a.{ending}")
    scan = locum.read(tmp_path / f"a.{ending}")
    assert np.array_equal(scan.array, TEXTURE)
    assert scan.affine == pytest.approx(OBLIQUE, abs=1e-4)


def test_photographs_are_rgb_at_full_depth(tmp_path):
    cv2.imwrite(str(tmp_path / "a.PNG"), np.full((4, 6, 3), (1, 2, 60_000), np.uint16))
    scan = locum.read(tmp_path / "a.PNG")
    assert (scan.array.shape, scan.array[0, 0].tolist()) == ((4, 6, 3), [60_000, 2, 1])


def test_saliency_finds_what_the_network_reads_and_lands_on_the_scans_grid(tmp_path):
    volume = np.zeros(TEXTURE.shape, np.float32)
    volume[6:12, 22:28, 7:10] = 1
    scan, plan = Scan("volume", volume, OBLIQUE), fixed_shape()

    def brightest(scans):
        return np.c_[np.zeros(len(scans)), scans.astype(float).clip(0).mean(axis=(1, 2, 3, 4))]

    scans, grid = preprocess(in_memory(scan), plan)
    heat = occlusion_map(scans, brightest, Saliency())
    written = nibabel.load(write_saliency(tmp_path / "case", heat, grid.affine, scan))
    assert written.affine == pytest.approx(OBLIQUE, abs=1e-4)
    assert volume.flat[written.get_fdata().argmax()] == 1
