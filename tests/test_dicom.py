"""DICOM in each of the ways that hospitals export it."""

import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_files import AXIAL, enhanced, export, image, slices
from helpers import cli, read_rows
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from pydicom import uid
from pydicom.pixels import convert_color_space
from scipy.spatial.transform import Rotation

import locum
from locum.cohort.table import read_table
from locum.errors import Problems
from locum.images.dicom.segmentation import write_segmentation
from locum.images.structures import Mask

VOLUME = np.random.default_rng(0).integers(0, 1000, (40, 36, 5)).astype(np.uint16)
PICTURE = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3)).astype(np.uint8)


def assert_reads(path, array, affine=AXIAL):
    scan = locum.read(path)
    assert scan.array == pytest.approx(array)
    assert scan.affine == pytest.approx(affine, abs=1e-3)


@given(st.tuples(*[st.floats(-3, 3)] * 3), st.floats(-0.5, 0.5), st.booleans())
def test_any_orientation_and_tilt_comes_back(tmp_path_factory, angles, tilt, one_file):
    steps = Rotation.from_euler("xyz", angles).as_matrix() @ [[2, 0, 0], [0, 3, 5 * tilt], [0, 0, 5]]
    affine = from_matvec(steps, (10, -20, 30))
    frames = slices(VOLUME[:8, :6], affine)[::-1]
    folder = tmp_path_factory.mktemp("export")
    export(folder / "nested/deeply", [enhanced(frames)] if one_file else frames)
    (folder / "readme.txt").write_text("Open the viewer.")
    assert_reads(folder, VOLUME[:8, :6], affine)


@pytest.mark.parametrize("one_file", [False, True])
def test_each_slice_has_its_own_slope_and_intercept(tmp_path, one_file):
    frames = slices(VOLUME)
    for number, frame in enumerate(frames):
        frame.RescaleSlope, frame.RescaleIntercept = 1 + number / 4, -number / 2
    expected = VOLUME * (1 + np.arange(5) / 4) - np.arange(5) / 2
    assert_reads(export(tmp_path, [enhanced(frames)] if one_file else frames), expected)


@pytest.mark.parametrize(
    "syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian]
)
def test_transfer_syntaxes(tmp_path, syntax):
    frames = slices(VOLUME)
    for frame in frames:
        if syntax.is_compressed:
            frame.compress(syntax)
        frame.file_meta.TransferSyntaxUID = syntax
    assert_reads(export(tmp_path, frames), VOLUME)


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000"])
def test_lossless_jpeg_is_rescaled_and_inverted_once(tmp_path, codec):
    for number, frame in enumerate(slices(VOLUME, RescaleSlope=0.5, RescaleIntercept=-3)):
        plain = SimpleITK.GetImageFromArray(frame.pixel_array)
        SimpleITK.WriteImage(plain, path := tmp_path / f"{number}.dcm", useCompression=True, compressor=codec)
        packed = pydicom.dcmread(path)
        assert packed.file_meta.TransferSyntaxUID.is_compressed
        frame["PixelData"], frame.file_meta.TransferSyntaxUID = packed["PixelData"], packed.file_meta.TransferSyntaxUID
        frame.PhotometricInterpretation = "MONOCHROME1"
        frame.save_as(path, enforce_file_format=True)
    assert_reads(tmp_path, (65535 - VOLUME) * 0.5 - 3)


def test_files_without_a_preamble(tmp_path):
    for number, frame in enumerate(slices(VOLUME)):
        del frame.file_meta
        frame.save_as(tmp_path / str(number), implicit_vr=True)
    assert_reads(tmp_path, VOLUME)


@pytest.mark.parametrize(
    ("first", "second", "choices"),
    [
        ({}, {"SeriesInstanceUID": "1.2.3.2", "SeriesNumber": 7}, ("series=1", "series=7")),
        (
            {"StudyDate": "20240101"},
            {"SeriesInstanceUID": "1.2.4", "StudyDate": "20250101"},
            ("study=20240101", "study=20250101"),
        ),
        ({}, {"SeriesInstanceUID": "1.2.4"}, ("uid=1.2.3.1", "uid=1.2.4")),
        ({"EchoNumbers": 1}, {"EchoNumbers": 2}, ("echo=1", "echo=2")),
        ({"EchoTime": 10}, {"EchoTime": 90}, ("echo=1", "echo=2")),
        ({"TriggerTime": 0}, {"TriggerTime": 400}, ("time=1", "time=2")),
        ({"AcquisitionNumber": 3}, {"AcquisitionNumber": 4}, ("time=1", "time=2")),
        ({"DiffusionBValue": 0}, {"DiffusionBValue": 800}, ("b=0", "b=800")),
        ({"ImageType": ["DERIVED", "WATER"]}, {"ImageType": ["DERIVED", "FAT"]}, ("type=water", "type=fat")),
    ],
)
def test_several_scans_are_listed_and_chosen_between(tmp_path, first, second, choices):
    export(tmp_path, slices(VOLUME, **first) + slices(VOLUME + 1, **second))
    with pytest.raises(locum.InputError, match="holds 2 scans") as caught:
        locum.read(tmp_path)
    for extra, choice in enumerate(choices):
        assert f"#{choice}" in str(caught.value)
        assert_reads(f"{tmp_path}#{choice}", VOLUME + extra)
    with pytest.raises(locum.InputError, match="has no #series=99"):
        locum.read(f"{tmp_path}#series=99")


def test_a_localiser_in_the_same_series_is_not_stacked(tmp_path):
    export(tmp_path, slices(VOLUME) + slices(VOLUME[..., :1], AXIAL[[2, 0, 1, 3]]))
    with pytest.raises(locum.InputError, match="#orientation=sagittal"):
        locum.read(tmp_path)
    assert_reads(f"{tmp_path}#Orientation=Axial", VOLUME)


def test_acquisitions_that_continue_one_volume_are_one_scan(tmp_path):
    frames = slices(VOLUME)
    for number, frame in enumerate(frames):
        frame.AcquisitionNumber, frame.AcquisitionTime = number // 2, f"12000{number}"
    assert_reads(export(tmp_path, frames), VOLUME)


def test_exact_copies_are_dropped_with_a_notice(tmp_path):
    export(tmp_path / "a", slices(VOLUME))
    export(tmp_path / "b", slices(VOLUME)[1:3])
    with pytest.warns(locum.InputWarning, match="2 exact copies"):
        assert_reads(tmp_path, VOLUME)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frames: frames[:2] + frames[3:], r"missing slice.*instance 2.*0\.0, 0\.0, 5\.0.*instance 4.* 10 mm"),
        (lambda frames: [frames[0], frames[1], frames[3]], "missing slice"),
        (lambda frames: frames + slices(VOLUME + 1)[2:3], r"different images at one position, \(0\.0, 0\.0, 10\.0\)"),
        (lambda frames: slices(VOLUME, ImageType=["ORIGINAL", "MOSAIC"]), "mosaic"),
        (lambda frames: [image(VOLUME[..., 0])], "no position"),
        (lambda frames: [image(VOLUME[..., 0], Rows=65535, Columns=65535)], "claims a size"),
        (lambda frames: [image(VOLUME[..., 0], NumberOfFrames=2_000_000_000)], "claims a size"),
    ],
)
def test_a_faulty_series_is_refused_with_the_place(tmp_path, change, cause):
    with pytest.raises(locum.InputError, match=cause):
        locum.read(export(tmp_path, change(slices(VOLUME))))


@pytest.mark.parametrize("length", [0, 135, 300, 500, -10])
def test_a_truncated_last_slice_is_not_just_left_out(tmp_path, length):
    *whole, last = slices(VOLUME)
    export(tmp_path, whole)
    last.save_as(path := tmp_path / "last.dcm", enforce_file_format=True)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(locum.InputError, match=r"last\.dcm (is truncated|has a damaged header)"):
        locum.read(tmp_path)


def test_colour_is_converted_exactly_once(tmp_path):
    ybr = image(convert_color_space(PICTURE, "RGB", "YBR_FULL"), "YBR_FULL", Modality="US")
    clip = locum.read(export(tmp_path / "ybr", [ybr]))
    assert clip.kind == "clip"
    assert np.abs(clip.array.astype(int) - PICTURE).max() <= 2

    indexed, ramp = image(PICTURE[0, ..., 0], "PALETTE COLOR", Modality="US"), np.arange(256, dtype="<u2") * 257
    for colour, table in (("Red", ramp), ("Green", ramp[::-1]), ("Blue", ramp * 0)):
        indexed.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        indexed.add_new(f"{colour}PaletteColorLookupTableData", "OW", table.tobytes())
    photograph = locum.read(export(tmp_path / "palette", [indexed]))
    assert (photograph.array == PICTURE[0, ..., :1] * [1, -1, 0] + [0, 255, 0]).all()

    negative = image(VOLUME[..., 0], "MONOCHROME1", Modality="DX", BitsStored=12, HighBit=11)
    assert (locum.read(export(tmp_path / "film", [negative])).array == 4095 - VOLUME[..., 0]).all()


@pytest.mark.parametrize("one_file", [False, True])
def test_a_segmentation_lands_on_its_source_slices(tmp_path, one_file):
    """Decoded here from the standard's own terms, without the library that wrote it."""
    frames = slices(VOLUME, SliceThickness=5)[::-1]
    sources = [enhanced(frames)] if one_file else frames
    classes = (VOLUME % 3).astype(np.uint8)
    scan = locum.read(export(tmp_path / "in", sources))
    write_segmentation(tmp_path / "seg.dcm", Mask.of_classes(classes, ["one", "two"], [[0], [1]], scan), scan)

    segmentation, found = pydicom.dcmread(tmp_path / "seg.dcm"), np.zeros_like(classes)
    bits = np.unpackbits(np.frombuffer(segmentation.PixelData, np.uint8), bitorder="little")
    planes = bits[: segmentation.NumberOfFrames * 36 * 40].reshape(-1, 36, 40)
    for plane, groups in zip(planes, segmentation.PerFrameFunctionalGroupsSequence, strict=True):
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        found[..., round(position[2] / 5)] += plane.T * groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        source = groups.DerivationImageSequence[0].SourceImageSequence[0]
        at = (
            source.ReferencedFrameNumber - 1
            if one_file
            else [each.SOPInstanceUID for each in frames].index(source.ReferencedSOPInstanceUID)
        )
        assert frames[at].ImagePositionPatient == position
    assert (found == classes).all()
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3.1"
    assert segmentation.FrameOfReferenceUID == "1.2.3.9"


@pytest.fixture
def hospital(tmp_path):
    """Two patients in one flat folder, and a third in nested ones. Each scan's pixels are raised by its number."""
    series = [
        ("007", "1", "045Y", "PELVIS", "T2 sag", "flat"),
        ("007", "1", "045Y", "PELVIS", "T1 ax", "flat"),
        ("=1+1", "2", "017Y", "PELVIS", "t2_SAG", "flat"),
        ("p3", "3", "060Y", "HEAD", "T2 sag", "p3/first"),
        ("p3", "3", "060Y", "HEAD", "T2 sag", "p3/again"),
    ]
    for number, (patient, study, age, part, description, folder) in enumerate(series):
        tags = {"PatientID": patient, "StudyInstanceUID": f"1.{study}", "SeriesInstanceUID": f"1.{study}.{number}"}
        tags |= {"PatientAge": age, "BodyPartExamined": part, "SeriesDescription": description}
        export(tmp_path / "export" / folder, slices(VOLUME + number, SeriesNumber=number % 2 + 1, **tags))
    return tmp_path


def test_scan_drafts_a_table_whose_cells_read_the_right_series(hospital):
    assert cli("scan", "export", "--out", "tables/cases.csv", cwd=hospital).returncode == 0
    rows = read_table(hospital / "tables/cases.csv", Problems()).rows
    assert [(row.case, row["age"]) for row in rows] == [("007", "45"), ("'=1+1", "17"), ("p3", "60")]
    columns = ["t2_sag", "t1_ax", "t2_sag.1", "t2_sag.2"]
    raised = [[row[name] and (locum.read(row.path(name)).array - VOLUME).max() for name in columns] for row in rows]
    assert raised == [[0, 1, "", ""], [2, "", "", ""], ["", "", 4, 3]]
    assert "overwrites nothing" in cli("scan", "export", "--out", "tables/cases.csv", cwd=hospital).stderr


def test_scan_filters(hospital):
    result = cli("scan", "export", "--sequence", "t2=t2*sag", "--body-part", "pelvis", "--min-age", 18, cwd=hospital)
    [row] = read_rows(hospital / "cases.csv")
    assert (row["patient"], row["series"], list(row)[-1]) == ("007", "T2 sag", "t2")
    for reason in ("1 scan(s): another description", "1 scan(s): another age", "2 scan(s): another body part"):
        assert reason in result.stdout


def test_a_picture_gets_a_segmentation_too(tmp_path):
    film = image(VOLUME[..., 0], Modality="DX", SOPClassUID=uid.DigitalXRayImageStorageForPresentation)
    classes = (VOLUME[None, ..., 0] > 500).astype(np.uint8)
    scan = locum.read(export(tmp_path / "in", [film]))
    write_segmentation(tmp_path / "seg.dcm", Mask.of_classes(classes, ["one"], [[0]], scan), scan)
    assert (locum.read_mask(tmp_path / "seg.dcm", scan).segments["one"] == classes[0]).all()
    assert (pydicom.dcmread(tmp_path / "seg.dcm").pixel_array == classes[0]).all()
