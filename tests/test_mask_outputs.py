"""Predicted masks in every format, read back by Locum and by other programs."""

import json
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_files import enhanced, export, slices
from hypothesis import given, settings
from hypothesis import strategies as st
from mask_files import GRID, SHAPE, as_lists, block, named, noise, series
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import locum
from locum.cohort.output import file_stem, file_stems
from locum.images.dicom import segmentation
from locum.images.overlays import structure_colour
from locum.images.writing import write_map, write_volume
from locum.tasks.masks import structure_cells

RING = block((3, 22), (4, 20), (2, 9)) & ~block((7, 18), (8, 17), (3, 8)) | block((11, 14), (11, 14), (4, 6))
STRUCTURES = {"ring": RING, "none": np.zeros(SHAPE, bool), "mass": block((15, 30), (0, 11), (4, 12))}
OBLIQUE = from_matvec(Rotation.from_euler("xyz", (20, -15, 30), degrees=True).as_matrix() * (-0.8, -1.1, 3), (9, 8, 7))
TILTED = GRID + np.outer((0, 1.2, 0, 0), (0, 0, 1, 0))
FORMATS = ["dicom_seg", "rtstruct", "slicer_seg"]


def written(folder, scan, structures=STRUCTURES):
    cells = structure_cells(named(scan, **structures), scan, folder / "case")
    assert list(cells) == (FORMATS if scan.frames else FORMATS[2:])
    return cells


def assert_round_trip(folder, scan, structures=STRUCTURES):
    cells = written(folder, scan, structures)
    for path in cells.values():
        assert as_lists(locum.read_mask(path, scan).segments) == as_lists(structures)
    return cells


def voxels_by_itk(image, scan):
    """Give the scan's voxels at which ITK puts an image's non-zero ones."""
    indices = np.argwhere(SimpleITK.GetArrayFromImage(image).T).tolist()
    points = np.reshape([image.TransformIndexToPhysicalPoint(index) for index in indices], (-1, 3)) * (-1, -1, 1)
    found = apply_affine(np.linalg.inv(scan.affine), points)
    assert np.abs(found - found.round()).max(initial=0) < 0.01
    return sorted(found.round().astype(int).tolist())


@settings(max_examples=15)
@given(st.integers(0, 10**6))
@pytest.mark.filterwarnings("ignore::locum.InputWarning")
def test_any_mask_on_any_grid_comes_back_the_same(seed):
    random = np.random.default_rng(seed)
    shape, steps = (*random.integers(5, 16, 2).tolist(), int(random.integers(1, 7))), np.diag(random.uniform(0.3, 5, 3))
    steps[1, 2] = random.choice([0, 0, 0.4]) * steps[2, 2]
    turn = Rotation.random(random_state=seed) if seed % 3 else Rotation.create_group("O")[seed % 24]
    affine = from_matvec(turn.as_matrix() @ steps * random.choice([-1, 1], 3), random.uniform(-300, 300, 3))
    structures = {
        f"s{number}": ndimage.gaussian_filter(random.normal(size=shape), random.uniform(0, 1.5))
        > random.uniform(-0.2, 0.5)
        for number in range(random.integers(1, 4))
    }
    with TemporaryDirectory() as name:
        scan = series((folder := Path(name)) / "scan", affine, shape, SliceThickness=round(steps[2, 2], 3))
        cells = assert_round_trip(folder, scan, structures)
        cells["mask"] = write_map(folder / "case", structures["s0"].astype(np.uint8), scan)
        # The same files must also fit a copy of the scan whose axes are stored in another order.
        order = np.column_stack([random.permutation(3), random.choice([-1, 1], 3)])
        copy = nibabel.Nifti1Image(scan.array, scan.affine).as_reoriented(order)
        write_volume(folder / "copy.nii", np.asarray(copy.dataobj), copy.affine)
        for path in cells.values():
            first = next(iter(locum.read_mask(path, folder / "copy.nii").segments.values()), False)
            assert (first == nibabel.apply_orientation(structures["s0"], order)).all()


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_every_format(tmp_path):
    names = [
        "Läsion 肝臓",
        "two\nlines\nencoding: raw",
        "back\\slash\\n",
        "key:=value",
        *("é" * 70 + end for end in "ab"),
    ]
    scan = series(tmp_path / "scan", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    cells = assert_round_trip(tmp_path, scan, {name: block((at, 9), (2, 9), (2, 4)) for at, name in enumerate(names)})
    seg, rtstruct = pydicom.dcmread(cells["dicom_seg"]), pydicom.dcmread(cells["rtstruct"])
    labels = [each.SegmentLabel for each in seg.SegmentSequence]
    assert labels == [each.ROIName for each in rtstruct.StructureSetROISequence]
    assert len(set(labels)) == len(names) and all(len(each.encode()) <= 64 and each.isprintable() for each in labels)
    assert seg.PatientName == rtstruct.PatientName == "Müller^Zoë"
    colours = [structure_colour(index) for index in range(len(names))]
    assert [tuple(each.ROIDisplayColor) for each in rtstruct.ROIContourSequence] == colours
    shown = [
        highdicom.color.CIELabColor.from_dicom_value(each.RecommendedDisplayCIELabValue) for each in seg.SegmentSequence
    ]
    assert np.abs(np.array([each.to_rgb(clip=True) for each in shown]) - colours).max() <= 1


@pytest.mark.parametrize(
    "structures", [STRUCTURES, {"ring": RING, "none": STRUCTURES["none"]}, {"none": STRUCTURES["none"]}]
)
def test_a_large_seg_leaves_out_its_empty_frames(tmp_path, monkeypatch, structures):
    monkeypatch.setattr(segmentation, "MAX_WITH_EMPTY_FRAMES", 5)
    seg = pydicom.dcmread(assert_round_trip(tmp_path, series(tmp_path / "scan"), structures)["dicom_seg"])
    assert seg.NumberOfFrames == max(1, sum(inside.any(axis=(0, 1)).sum() for inside in structures.values()))
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == SHAPE[2]


def test_highdicom_reads_the_seg_of_a_series_with_a_stale_spacing(tmp_path):
    scan = series(tmp_path / "scan", OBLIQUE, SpacingBetweenSlices=7)
    volume = highdicom.seg.segread(written(tmp_path, scan)["dicom_seg"]).get_volume()
    for number, inside in enumerate(STRUCTURES.values()):
        points = apply_affine(volume.affine, np.argwhere(volume.array[..., number])) * (-1, -1, 1)
        assert sorted(apply_affine(np.linalg.inv(scan.affine), points).round().tolist()) == np.argwhere(inside).tolist()


@pytest.mark.parametrize("files", [1, 2])
def test_one_time_point_of_enhanced_files_gets_its_masks(tmp_path, files):
    frames = [frame for time in (1, 2) for frame in slices(noise() + time, GRID, TemporalPositionIndex=time)]
    sources = [enhanced(frames[start::files]) for start in range(files)]
    scan = locum.read(f"{export(tmp_path / 'scan', sources)}#time=2")
    seg = pydicom.dcmread(assert_round_trip(tmp_path, scan)["dicom_seg"])
    for groups in seg.PerFrameFunctionalGroupsSequence:
        [reference] = groups.DerivationImageSequence[0].SourceImageSequence
        [source] = (each for each in sources if each.SOPInstanceUID == reference.ReferencedSOPInstanceUID)
        own = source.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
        assert reference.ReferencedSOPClassUID == source.SOPClassUID
        assert own.FrameContentSequence[0].TemporalPositionIndex == 2
        assert own.PlanePositionSequence[0].ImagePositionPatient == groups.PlanePositionSequence[0].ImagePositionPatient


def test_itk_never_misplaces_the_mask_of_a_tilted_gantry(tmp_path):
    scan = series(tmp_path / "scan", TILTED)
    path = write_map(tmp_path / "case", RING.astype(np.uint8), scan)
    assert nibabel.load(path).affine == pytest.approx(TILTED)
    with pytest.raises(RuntimeError, match="orthonormal"):
        SimpleITK.ReadImage(path)
    nrrd = SimpleITK.ReadImage(written(tmp_path, scan, {"ring": RING})["slicer_seg"])
    assert voxels_by_itk(nrrd, scan) == np.argwhere(RING).tolist()


def test_itk_reads_the_nifti_and_each_layer(tmp_path):
    scan = series(tmp_path / "scan", OBLIQUE)
    nifti = SimpleITK.ReadImage(write_map(tmp_path / "case", RING.astype(np.uint8), scan))
    assert voxels_by_itk(nifti, scan) == np.argwhere(RING).tolist()
    nrrd = SimpleITK.ReadImage(written(tmp_path, scan)["slicer_seg"])
    for number, (name, inside) in enumerate(STRUCTURES.items()):
        layer, value = (int(nrrd.GetMetaData(f"Segment{number}_{key}")) for key in ("Layer", "LabelValue"))
        assert nrrd.GetMetaData(f"Segment{number}_Name") == name
        assert (
            voxels_by_itk(SimpleITK.VectorIndexSelectionCast(nrrd, layer) == value, scan)
            == np.argwhere(inside).tolist()
        )


def test_a_scan_with_no_position_gets_a_slicer_file_where_itk_shows_the_scan(tmp_path):
    nibabel.save(nibabel.Nifti1Image(noise(), None), tmp_path / "scan.nii")
    with pytest.warns(locum.InputWarning, match="states no position"):
        cells = assert_round_trip(tmp_path, locum.read(tmp_path / "scan.nii"), {"ring": RING})
    assert SimpleITK.ReadImage(cells["slicer_seg"]).IsSameImageGeometryAs(SimpleITK.ReadImage(tmp_path / "scan.nii"))


def test_slicerio_reads_the_segments(tmp_path):
    slicerio = pytest.importorskip("slicerio")
    found = slicerio.read_segmentation(str(written(tmp_path, series(tmp_path / "scan", OBLIQUE))["slicer_seg"]))
    assert np.diag([-1, -1, 1, 1]) @ found["ijkToLPS"] == pytest.approx(OBLIQUE, abs=1e-3)
    segments = {each["name"]: found["voxels"][each["layer"]] == each["labelValue"] for each in found["segments"]}
    assert as_lists(segments) == as_lists(STRUCTURES)


@pytest.mark.skipif(not shutil.which("segimage2itkimage"), reason="dcmqi is not installed")
def test_dcmqi_reads_the_seg(tmp_path):
    scan = series(tmp_path / "scan", OBLIQUE, SpacingBetweenSlices=7)
    options = ["--inputDICOM", written(tmp_path, scan)["dicom_seg"], "--outputDirectory", tmp_path, "-p", "out"]
    subprocess.run(["segimage2itkimage", *options], check=True, capture_output=True)
    found = {}
    for number, segments in enumerate(json.loads((tmp_path / "out-meta.json").read_text())["segmentAttributes"], 1):
        labels = SimpleITK.ReadImage(tmp_path / f"out-{number}.nrrd")
        found |= {each["SegmentLabel"]: voxels_by_itk(labels == each["labelID"], scan) for each in segments}
    assert found == {name: np.argwhere(inside).tolist() for name, inside in STRUCTURES.items()}


@pytest.mark.skipif(not shutil.which("plastimatch"), reason="plastimatch is not installed")
def test_plastimatch_reads_the_rtstruct(tmp_path):
    scan = series(tmp_path / "scan")
    like = write_map(tmp_path / "like", scan.array, scan)
    options = ["--input", written(tmp_path, scan)["rtstruct"], "--fixed", like, "--output-prefix", tmp_path / "out"]
    subprocess.run(["plastimatch", "convert", *options], check=True, capture_output=True)
    for name in ("ring", "mass"):
        found = voxels_by_itk(SimpleITK.ReadImage(tmp_path / "out" / f"{name}.mha"), scan)
        assert found == np.argwhere(STRUCTURES[name]).tolist()


def test_files_keep_their_cases_names_unless_unsafe_or_colliding():
    plain = ["Hippo_037", "case 7", "Müller", "1.2.840", "1.2", "a", "sub-01_T1w", "b", "console"]
    hashed = [
        "A",
        "b.score",
        "B.seg",
        "CON",
        "nul.1",
        "com1",
        "../up",
        "a/b",
        "end.",
        ".hidden",
        "-rf",
        "a#1",
        "x" * 300,
    ]
    stems = file_stems([*plain, *hashed, "Two", "TWO"])
    assert [case for case, stem in stems.items() if stem == case] == plain
    assert not {stem.partition(".")[0].lower() for stem in stems.values()} & {"con", "nul", "com1", ""}
    assert len({stem.lower() for stem in file_stems(["A", "a", stems["A"]]).values()}) == 3
    assert (file_stem("student"), file_stem("baseline+flair")[:15]) == ("student", "baseline_flair.")


@pytest.mark.filterwarnings("ignore::locum.InputWarning")
def test_a_series_with_two_thicknesses_gets_masks_on_its_own_images(tmp_path):
    thin = slices(noise((30, 26, 5)), GRID, SliceThickness=3)
    thick = slices(noise((30, 26, 4)), GRID @ from_matvec(np.diag([1, 1, 3]), (0, 0, 6)), SliceThickness=9)
    scan = locum.read(export(tmp_path / "scan", [*thin, *thick]))
    inside = block((3, 9), (4, 12), (2, 11), shape=scan.shape)  # Up to the far side of the second thick slice.
    cells = assert_round_trip(tmp_path, scan, {"mass": inside})
    contours = pydicom.dcmread(cells["rtstruct"]).ROIContourSequence[0].ContourSequence
    assert [(each.ContourImageSequence[0].ReferencedSOPInstanceUID, each.ContourData[2]) for each in contours] == [
        (each.SOPInstanceUID, each.ImagePositionPatient[2]) for each in [*thin[2:], *thick[:2]]
    ]
