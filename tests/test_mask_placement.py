"""A mask is put where it was drawn, with a notice if its header had to be corrected, or it is refused."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from dicom_files import export, slices
from helpers import opened, row_of, saved, write_rows
from mask_files import GRID, SERIES, SHAPE, block, noise, rectangle, rtstruct, series
from nibabel.affines import from_matvec
from PIL import Image

import locum
from locum.preprocessing.loading import Columns, load_case
from locum.preprocessing.plan import Registration
from locum.progress import Progress

LESION = block((3, 13), (4, 12), (2, 6)).astype(np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore::locum.InputWarning")


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("scan") / "scan.nii", noise(), GRID)


def shifted(*voxels):
    return GRID @ from_matvec(np.eye(3), voxels)


def without_position(path, array):
    image = nibabel.Nifti1Image(array, None)
    image.header.set_zooms((1, 1, 3))
    nibabel.save(image, path)
    return path


def drawn_in_itk(path, scan_path, box=np.s_[:, :, :]):
    image = SimpleITK.GetImageFromArray(LESION.T)
    image.CopyInformation(SimpleITK.ReadImage(scan_path))
    SimpleITK.WriteImage(image[box], path)
    return path


def assert_placed(path, scan, notice=None):
    mask = locum.read_mask(path, scan)
    assert (mask.segments["1"] == LESION).all()
    assert [notice in each for each in mask.notices] == [True] if notice else not mask.notices


@pytest.mark.parametrize("header", [np.eye(4), np.diag([-1.0, -1, 1, 1]), np.diag([1.0, 1, 3, 1]), None])
def test_a_mask_with_no_position_goes_voxel_on_voxel(tmp_path, scan, header):
    path = without_position(tmp_path / "a.nii", LESION) if header is None else saved(tmp_path / "a.nii", LESION, header)
    assert_placed(path, scan, "voxel by voxel")


@pytest.mark.parametrize("array", [LESION.T, LESION[:20]])
def test_with_no_position_and_another_size_it_is_refused(tmp_path, scan, array):
    for path in (saved(tmp_path / "a.nii", array, np.eye(4)), without_position(tmp_path / "b.nii", array)):
        with pytest.raises(locum.InputError, match="states no position, and its size"):
            locum.read_mask(path, scan)


@pytest.mark.parametrize("box", [np.s_[:, :, :], np.s_[2:15, 3:14, 1:8]])
@pytest.mark.parametrize("name", ["a.nii", "a.nrrd"])
def test_a_mask_from_itk_fits_a_scan_with_no_position(tmp_path, name, box):
    scan = without_position(tmp_path / "scan.nii", noise())
    assert_placed(drawn_in_itk(tmp_path / name, scan, box), scan, "states no position")


def test_a_mask_that_follows_the_qform_fits_a_scan_read_by_its_sform(tmp_path):
    image = nibabel.Nifti1Image(noise(), GRID)
    image.set_qform(shifted(4, 0, 1), "scanner")
    nibabel.save(image, tmp_path / "scan.nii")
    assert_placed(saved(tmp_path / "a.nii", LESION, shifted(4, 0, 1)), tmp_path / "scan.nii", "qform")


def test_a_mask_that_lost_the_gantrys_tilt_gets_it_back(tmp_path):
    tilted = GRID.copy()
    tilted[1, 2] = 1
    assert_placed(saved(tmp_path / "a.nii", LESION, GRID), series(tmp_path / "ct", tilted), "tilt")


def test_a_mask_whose_origin_alone_is_off_goes_voxel_on_voxel(tmp_path, scan):
    assert_placed(saved(tmp_path / "a.nii", LESION, shifted(8, 6, 0)), scan, "lies 10 mm from its grid")


def test_cropped_padded_reoriented_and_finer_masks_need_no_notice(tmp_path, scan):
    tight = nibabel.Nifti1Image(LESION, GRID).slicer[3:13, 4:12, 2:6]
    turned = nibabel.Nifti1Image(LESION, GRID).as_reoriented([(2, -1), (0, 1), (1, -1)])
    padded = nibabel.Nifti1Image(np.pad(LESION, 5), shifted(-5, -5, -5))
    finer = nibabel.Nifti1Image(LESION.repeat(3, 2), GRID @ from_matvec(np.diag([1, 1, 1 / 3]), (0, 0, -1 / 3)))
    for image in (tight, turned, padded, finer, nibabel.Nifti1Image(LESION, shifted(0.01, 0, -0.02))):
        nibabel.save(image, tmp_path / "a.nii")
        assert_placed(tmp_path / "a.nii", scan)


@pytest.mark.parametrize(
    ("array", "affine", "cause"),
    [
        (LESION, shifted(90, 0, 0), "outside the scan in world space"),
        (LESION, np.diag([-1, -1, 1, 1]) @ shifted(1, 1, 0), "the scan's size, but its header puts it"),
        (LESION.transpose(1, 0, 2), GRID, "axes seem to be in another order"),
        (LESION[:20], shifted(-7, 0, 0), r"outside the scan in world space \(40% of it\)"),
        (LESION[:20], shifted(90, 0, 0), r"outside the scan in world space\. "),
        (1 - LESION, GRID, "drawn on a ground of 1"),
        (255 - 255 * LESION, GRID, "drawn on a white ground"),
    ],
)
def test_a_doubtful_mask_is_refused_with_the_cause(tmp_path, scan, array, affine, cause):
    with pytest.raises(locum.InputError, match=cause):
        locum.read_mask(saved(tmp_path / "a.nii", array, affine), scan)


def test_a_mask_that_reaches_a_little_past_its_scan_gets_a_notice(tmp_path, scan):
    mask = locum.read_mask(saved(tmp_path / "a.nii", LESION[:20], shifted(-4, 0, 0)), scan)
    assert (mask.segments["1"] == block((0, 9), (4, 12), (2, 6))).all()
    assert mask.notices == ("10% of it lies outside the scan, and is left out",)


@pytest.mark.parametrize("inputs", [("t1",), ("t1", "t2")])
def test_another_scan_of_the_row_confirms_a_masks_grid_and_another_mask_does_not(tmp_path, scan, inputs):
    grid = shifted(-7, 0, 0)
    mask, t2 = saved(tmp_path / "mask.nii", LESION, grid), saved(tmp_path / "t2.nii", noise(), grid)
    case = load_case(row_of(t1=scan, age=61, t2=t2, mask=mask), Columns(inputs, "mask"))
    assert case.mask.affine == pytest.approx(grid)
    assert case.mask.notices == ("40% of it lies outside the scan, and is left out",)
    alone = load_case(row_of(t1=scan, roi=mask, mask=mask), Columns(("t1",), "mask"))
    assert alone.mask.affine == pytest.approx(GRID)
    assert "lies 7 mm from its grid" in alone.mask.notices[0]
    assert (locum.read_mask(mask, scan, drawn_on=t2).segments["1"] == block((0, 6), (4, 12), (2, 6))).all()


def test_a_scan_that_lost_its_header_does_not_take_a_mask_by_position(tmp_path):
    with pytest.raises(locum.InputError, match="one of the two headers"):
        locum.read_mask(
            saved(tmp_path / "a.nii", LESION, shifted(0, 0, 4)), saved(tmp_path / "b.nii", noise(), np.eye(4))
        )


def test_contours_go_to_the_series_that_they_refer_to_and_move_with_it(tmp_path, monkeypatch):
    for name, uid in (("t1", "1.5"), ("t2", SERIES)):
        series(tmp_path / name, SeriesInstanceUID=uid)
    path = rtstruct(tmp_path / "rs", {"GTV": [rectangle((3, 13), (4, 12), number) for number in range(2, 6)]})
    monkeypatch.setattr("locum.preprocessing.loading.rigid_correction", lambda *_: from_matvec(np.eye(3), (0, 0, 6)))
    row = row_of(t1=tmp_path / "t1", t2=tmp_path / "t2", mask=path)
    mask = load_case(row, Columns(("t1", "t2"), "mask"), Registration(enabled=True)).mask
    assert (mask.array == LESION).all()
    assert mask.affine == pytest.approx(shifted(0, 0, 2))


@pytest.fixture
def two_frames(tmp_path):
    """A row whose contours were drawn on its second series, which has a frame of reference of its own."""
    series(tmp_path / "mr", GRID @ np.diag([1, 1, 0.9, 1]), SeriesInstanceUID="1.5")
    for image in (images := slices(noise(), shifted(1, 0, 0))):
        image.FrameOfReferenceUID = "1.6"
    contours = {"GTV": [rectangle((3, 13), (4, 12), number, shifted(1, 0, 0)) for number in range(2, 6)]}
    cells = {"ct": export(tmp_path / "ct", images), "mask": rtstruct(tmp_path / "rs", contours, frame="1.6")}
    return cells | {"mr": tmp_path / "mr"}


@pytest.mark.parametrize("has_contours", [True, False])
def test_a_mask_moves_with_a_scan_that_only_the_teacher_reads(tmp_path, monkeypatch, two_frames, has_contours):
    monkeypatch.setattr("locum.preprocessing.loading.rigid_correction", lambda *_: from_matvec(np.eye(3), (0, 0, 6)))
    label_map = {} if has_contours else {"mask": saved(tmp_path / "mask.nii", LESION, shifted(1, 0, 0))}
    for inputs in (("mr", "ct"), ("mr",)):
        case = load_case(row_of(**two_frames | label_map), Columns(inputs, "mask"), Registration(enabled=True))
        assert tuple(case.scans) == inputs and (case.mask.array == LESION).all()
        assert case.mask.affine == pytest.approx(shifted(1, 0, 2))


def test_contours_that_the_students_scans_cannot_place_are_refused_before_training(tmp_path, two_frames):
    table = write_rows(tmp_path / "cases.csv", [{"case": "a", **two_frames}])
    study = opened(
        "segment", table=table, inputs="mr", teacher_inputs="mr,ct", weights="none", folds=1, out=tmp_path / "run"
    )
    with pytest.raises(locum.InputError, match="another frame of reference"):
        study.cache.fill(Progress())


def test_pictures_on_a_white_ground(tmp_path):
    disc = np.hypot(*np.ogrid[-15:15, -13:13]) < 7

    def read(pixels):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "mask.png")
        return locum.read_mask(tmp_path / "mask.png", tmp_path / "scan.png")

    Image.fromarray(noise((*SHAPE[:2], 3)).astype(np.uint8)).save(tmp_path / "scan.png")
    with pytest.raises(locum.InputError, match="drawn on a white ground"):
        read(255 * ~disc)
    red = read(np.where(disc[..., None], (255, 0, 0), 255))
    assert [(inside == disc).all() for inside in red.segments.values()] == [True]
    assert "taken for the background" in red.notices[0]
    assert "only 0 counts as background" in read(~disc).notices[0]
    assert not read(255 * (np.hypot(*np.ogrid[-15:15, -13:13]) < 14)).notices  # A fundus's field of view.
