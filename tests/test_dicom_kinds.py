"""Repeated volumes, nuclear medicine, uneven slices, and the order of DICOM's value transforms."""

import numpy as np
import pytest
from dicom_files import AXIAL, enhanced, export, image, slices
from nibabel.affines import from_matvec
from pydicom import Dataset, uid
from scipy.spatial.transform import Rotation

import locum
from locum.tasks.masks import volume_ml

VOLUME = np.random.default_rng(0).integers(10, 1000, (8, 6, 5)).astype(np.uint16)
CT = {"Modality": "CT", "SOPClassUID": uid.CTImageStorage, "RescaleSlope": 1, "RescaleIntercept": -1024}


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def repeats(*tags, numbering=lambda volume, at: 5 * volume + at + 1):
    """One volume for each set of tags. Its pixels are raised by its place in time."""
    volumes = [slices(VOLUME + number, **each) for number, each in enumerate(tags)]
    for number, frames in enumerate(volumes):
        for at, frame in enumerate(frames):
            frame.InstanceNumber = numbering(number, at)
    return [frame for frames in volumes for frame in frames]


def raised(path, *choices):
    return [np.unique(locum.read(f"{path}#{choice}").array - VOLUME).tolist() for choice in choices]


def backwards(volume, at):
    return 100 - 5 * volume + at


@pytest.mark.parametrize(
    "tags",
    [
        [{"AcquisitionTime": time} for time in ("235800", "235959.5", "000100")],
        [{"AcquisitionDateTime": time} for time in ("20241231120000", "20250101110000", "20250102100000")],
        [{"AcquisitionTime": "1200", "AcquisitionDate": f"2025010{day}"} for day in (1, 2, 3)],
        [{"AcquisitionTime": f"12000{at}", "TriggerTime": 9 - at, "AcquisitionNumber": 9 - at} for at in range(3)],
        [{"FrameReferenceTime": time} for time in (500, 9000, 10000)],
        [{"NominalPercentageOfCardiacPhase": 10 * at, "AcquisitionTime": f"12000{9 - at}"} for at in range(3)],
    ],
)
def test_time_points_follow_the_clock_and_not_the_instance_numbers(tmp_path, tags):
    export(tmp_path, repeats(*tags, numbering=backwards))
    assert raised(tmp_path, "time=1", "time=2", "time=3") == [[0], [1], [2]]


@pytest.mark.parametrize("numbering", [lambda volume, at: 5 * volume + at, lambda volume, at: volume + 3 * at])
def test_untagged_repeats_follow_the_instance_numbers(tmp_path, numbering):
    export(tmp_path, repeats({}, {}, {}, numbering=numbering))
    assert raised(tmp_path, "time=1", "time=2", "time=3") == [[0], [1], [2]]


def test_a_coarse_clock_does_not_mix_volumes(tmp_path):
    frames = repeats({}, {}, {})
    for number, frame in enumerate(frames):
        frame.AcquisitionTime = f"12000{number // 8}"
    assert raised(export(tmp_path, frames), "time=1", "time=2", "time=3") == [[0], [1], [2]]


@pytest.mark.parametrize("name", ["StackID", "DimensionIndexValues", "FrameAcquisitionDateTime"])
def test_an_enhanced_file_offers_its_volumes_whatever_the_order_of_its_frames(tmp_path, name):
    values = {"StackID": ["9", "10"], "DimensionIndexValues": [[1, 1], [1, 2]]}.get(name, ["20250101", "20250102"])
    frames = repeats(*({name: value} for value in values))
    export(tmp_path, [enhanced([frames[at] for at in np.random.default_rng(1).permutation(10)])])
    assert raised(tmp_path, "time=1", "time=2") == [[0], [1]]
    if name == "StackID":
        assert raised(tmp_path, "stack=9", "stack=10") == [[0], [1]]


def test_stacks_are_one_volume_only_if_they_join(tmp_path):
    def stations(gap):
        upper = from_matvec(AXIAL[:3, :3], (0, 0, 25 + gap))
        return export(
            tmp_path / str(gap), [enhanced(slices(VOLUME, StackID="1") + slices(VOLUME + 1, upper, StackID="2"))]
        )

    assert locum.read(stations(0)).shape == (8, 6, 10)
    assert raised(stations(32), "stack=1", "stack=2") == [[0], [1]]


@pytest.mark.parametrize("tags", [[{}] * 3, [{"AcquisitionNumber": at} for at in (1, 2, 3)]])
def test_an_incomplete_series_never_borrows_a_slice_from_another_volume(tmp_path, tags):
    frames = repeats(*tags)
    export(tmp_path, frames[:2] + frames[3:13])
    assert raised(tmp_path, "time=2") == [[1]]
    with pytest.raises(locum.InputError, match="missing slice"):
        locum.read(f"{tmp_path}#time=1")
    with pytest.warns(locum.InputWarning, match="only 3 of the 5 slices"):
        assert (locum.read(f"{tmp_path}#time=3").array == VOLUME[..., :3] + 2).all()


def test_repeats_that_cannot_be_told_apart_are_refused_as_such(tmp_path):
    export(tmp_path, repeats({}, {}, {}, numbering=lambda volume, at: volume + 3 * at)[1:])
    with pytest.raises(locum.InputError, match="2 to 3 images at each position"):
        locum.read(tmp_path)


def test_a_renumbered_copy_is_not_a_second_volume(tmp_path):
    frames = slices(VOLUME) + slices(VOLUME)
    for number, frame in enumerate(frames):
        frame.InstanceNumber = number
    with pytest.warns(locum.InputWarning, match="5 exact copies"):
        assert (locum.read(export(tmp_path, frames)).array == VOLUME).all()


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("maker", "creator", "tag", "vr", "value"),
    [
        ("GE MEDICAL SYSTEMS", None, 0x00431039, "IS", lambda b: [1_000_000_000 + b, 8, 0, 0]),
        ("Siemens Healthineers", "SIEMENS MR HEADER", 0x0019100C, "IS", int),
        ("Philips", "Philips Imaging DD 001", 0x20011003, "FL", float),
    ],
)
def test_private_b_values_and_directions(tmp_path, syntax, maker, creator, tag, vr, value):
    frames = repeats({}, {"DiffusionGradientOrientation": [1, 0, 0]}, {"DiffusionGradientOrientation": [0, 1, 0]})
    frames[7].InstanceNumber, frames[12].InstanceNumber = frames[12].InstanceNumber, frames[7].InstanceNumber
    for number, frame in enumerate(frames):
        frame.Manufacturer, frame.file_meta.TransferSyntaxUID = maker, syntax
        if creator:
            frame.add_new(tag & 0xFFFF0000 | 0x10, "LO", creator)
        frame.add_new(tag, vr, value(800 * (number >= 5)))
    assert raised(export(tmp_path, frames), "b=0", "b=800&time=1", "b=800&time=2") == [[0], [1], [2]]


def nuclear(pixels, kind, **tags):
    types = ["ORIGINAL", "PRIMARY", kind, "EMISSION"]
    usual = {"Modality": "NM", "SOPClassUID": uid.NuclearMedicineImageStorage, "PixelSpacing": [3, 2]}
    return image(pixels, "MONOCHROME1", ImageType=types, **usual | tags)


@pytest.mark.parametrize("spacing", [5, -5])
def test_a_gated_spect_is_a_volume_for_each_time_slot(tmp_path, spacing):
    detector = item(ImagePositionPatient=[1, 2, 3], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    vectors = {"SliceVector": [1, 2, 3, 4, 5] * 2, "TimeSlotVector": [1] * 5 + [2] * 5}
    tags = vectors | {"DetectorInformationSequence": [detector], "SpacingBetweenSlices": spacing}
    export(tmp_path, [nuclear(np.concatenate([VOLUME.T, VOLUME.T + 1]), "RECON GATED TOMO", **tags)])
    scan = locum.read(f"{tmp_path}#time=2")
    assert (scan.array == VOLUME[..., :: np.sign(spacing)] + 1).all()
    assert scan.affine == pytest.approx(from_matvec(AXIAL[:3, :3], (-1, -2, min(3, 3 + 4 * spacing))))


def test_other_nuclear_medicine(tmp_path):
    export(tmp_path / "bone", [nuclear(VOLUME.T[:2], "WHOLE BODY", DetectorVector=[1, 2], EnergyWindowVector=[1, 1])])
    with pytest.raises(locum.InputError, match=r"#detector=1.*#detector=2"):
        locum.read(tmp_path / "bone")
    assert (locum.read(f"{tmp_path}/bone#detector=2").array == VOLUME.T[1]).all()
    with pytest.warns(locum.InputWarning, match="projections"):
        assert locum.read(export(tmp_path / "raw", [nuclear(VOLUME.T, "TOMO")])).kind == "clip"
    with pytest.warns(locum.InputWarning, match="no position"):
        scan = locum.read(export(tmp_path / "bare", [nuclear(VOLUME.T, "RECON TOMO", SpacingBetweenSlices=5)]))
    assert (scan.has_position, scan.voxel_mm3) == (False, pytest.approx(30))


def ramp(positions, thicknesses, tilt=0.0):
    """Slices whose value is ten times their height, above 100."""
    frames = []
    for number, (height, thickness) in enumerate(zip(positions, thicknesses, strict=True)):
        affine = from_matvec(AXIAL[:3, :3], (0, tilt * height, height))
        frames += slices(np.full((8, 6, 1), 100 + 10 * height, np.uint16), affine, SliceThickness=thickness)
        frames[-1].InstanceNumber = number + 1
    return frames


@pytest.mark.parametrize("heights", [[0, 2, 4, 6, 9.5, 14.5, 19.5], [0, 2, 4, 6, 7, 12, 17], [0, 2, 4, 6, 11, 16, 21]])
def test_two_thicknesses_keep_every_value_in_its_place(tmp_path, heights):
    with pytest.warns(locum.InputWarning, match="resampled to slices"):
        scan = locum.read(export(tmp_path, ramp(heights, [2] * 4 + [5] * 3, tilt=0.3)))
    _, front, height, _ = scan.affine @ np.array([(0, 0, at, 1) for at in range(scan.shape[2])]).T
    assert height == pytest.approx(np.arange(0, heights[-1] + 2.5, 2))
    assert front == pytest.approx(0.3 * height)
    assert scan.array[0, 0] == pytest.approx(100 + 10 * np.minimum(height, heights[-1]), abs=0.01)
    assert len(scan.frames) == scan.shape[2]


@pytest.mark.parametrize("lost", range(1, 7))
def test_a_change_of_thickness_hides_no_missing_slice(tmp_path, lost):
    frames = ramp([0, 2, 4, 6, 9.5, 14.5, 19.5, 24.5], [2] * 4 + [5] * 4)
    with pytest.raises(locum.InputError, match="missing slice"):
        locum.read(export(tmp_path, frames[:lost] + frames[lost + 1 :]))


def test_two_reconstructions_of_one_range_are_two_scans(tmp_path):
    export(tmp_path, ramp(range(0, 20, 2), [2] * 10) + ramp([1.5, 6.5, 11.5, 16.5], [5] * 4))
    assert [locum.read(f"{tmp_path}#part={part}").shape[2] for part in (1, 2)] == [10, 4]


def test_a_turned_slice_is_named(tmp_path):
    turned = from_matvec(Rotation.from_euler("x", 2, degrees=True).as_matrix() @ AXIAL[:3, :3], (0, 0, 10))
    frames = slices(VOLUME)
    frames[2].ImageOrientationPatient = slices(VOLUME, turned)[0].ImageOrientationPatient
    with pytest.raises(locum.InputError, match=r"instance 3\) is turned by 2 degrees"):
        locum.read(export(tmp_path, frames))


def test_monochrome1_is_inverted_after_the_modality_transform_and_never_for_hounsfield_units(tmp_path):
    ct = slices(VOLUME, PhotometricInterpretation="MONOCHROME1", **CT)
    assert (locum.read(export(tmp_path / "ct", ct)).array == VOLUME - 1024.0).all()
    table, lut = (np.arange(1024) ** 2 // 16).astype("<u2"), Dataset()
    lut.add_new("LUTDescriptor", "US", [1024, 0, 16])
    lut.add_new("LUTData", "OW", table.tobytes())
    film = image(VOLUME[..., 0], "MONOCHROME1", Modality="CR", ModalityLUTSequence=[lut])
    assert (locum.read(export(tmp_path / "film", [film])).array == 65535 - table[VOLUME[..., 0]]).all()


def test_padding_becomes_air_and_tissue_of_the_same_value_stays(tmp_path):
    stored, expected = VOLUME + 1024, VOLUME.astype(float)
    stored[0], expected[0] = 1024, -1024
    stored[4, 3], expected[4, 3] = 1024, 0
    frames = slices(stored, **CT)
    for frame in frames:
        frame.add_new("PixelPaddingValue", "US", 1024)
    assert (locum.read(export(tmp_path / "ct", frames)).array == expected).all()

    pixels = VOLUME[..., 0].copy()
    pixels[0] = np.arange(6)
    film = image(pixels, "MONOCHROME1", Modality="MG")
    film.add_new("PixelPaddingValue", "US", 0)
    film.add_new("PixelPaddingRangeLimit", "US", 5)
    assert (locum.read(export(tmp_path / "film", [film])).array[0] == 65535 - pixels.max()).all()


def value_map(first=0, last=4095, unit="ms", **tags):
    mapping = item(MeasurementUnitsCodeSequence=[item(CodeValue=unit)], **tags)
    mapping.add_new("RealWorldValueFirstValueMapped", "US", first)
    mapping.add_new("RealWorldValueLastValueMapped", "US", last)
    return mapping


@pytest.mark.parametrize(
    ("maps", "expected"),
    [
        (
            [value_map(RealWorldValueSlope=0.5, RealWorldValueIntercept=3), value_map(RealWorldValueSlope=9)],
            VOLUME / 2 + 3,
        ),
        ([value_map(10, 999, RealWorldValueLUTData=np.sqrt(np.arange(10, 1000)).tolist())], np.sqrt(VOLUME)),
        (
            [value_map(0, 499, RealWorldValueSlope=1), value_map(500, 999, RealWorldValueSlope=3)],
            VOLUME * np.where(VOLUME < 500, 1, 3),
        ),
    ],
)
def test_a_real_world_value_map_replaces_the_rescale(tmp_path, maps, expected):
    frames = slices(VOLUME, RescaleSlope=7, RescaleIntercept=0, RealWorldValueMappingSequence=maps)
    assert locum.read(export(tmp_path / "slices", frames)).array == pytest.approx(expected)
    whole = enhanced(frames)
    whole.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence = maps
    assert locum.read(export(tmp_path / "enhanced", [whole])).array == pytest.approx(expected)


@pytest.mark.parametrize("tags", [{"Units": "GML", "RescaleSlope": 0.01}, {"Units": "CNTS"}])
def test_pet_is_converted_to_suv_once(tmp_path, tags):
    maps = [value_map(unit="g/ml{SUVbw}", RealWorldValueSlope=0.01)]
    scan = locum.read(export(tmp_path, slices(VOLUME, Modality="PT", RealWorldValueMappingSequence=maps, **tags)))
    assert scan.array * scan.suv_factor == pytest.approx(VOLUME / 100)


REGION = {"RegionSpatialFormat": 1, "PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
REGION |= {"PhysicalDeltaX": 0.01, "PhysicalDeltaY": 0.02}


@pytest.mark.parametrize(
    ("tags", "sides", "in_mm"),
    [
        ({"PixelSpacing": [0.2, 0.1], "ImagerPixelSpacing": [0.4, 0.4]}, (0.2, 0.1), True),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.4, 0.3]}, (0.4, 0.3), True),
        ({"SequenceOfUltrasoundRegions": [item(**REGION)]}, (0.2, 0.1), True),
        ({"SequenceOfUltrasoundRegions": [item(RegionLocationMaxX1=12, **REGION)]}, (1, 1), False),
        ({"PixelAspectRatio": [4, 3]}, (4 / 3, 1), False),
        ({"PixelSpacing": [1, 1]}, (1, 1), False),
    ],
)
def test_a_picture_keeps_its_pixel_size_and_has_no_volume(tmp_path, tags, sides, in_mm):
    scan = locum.read(export(tmp_path, [image(VOLUME[..., 0], Modality="DX", **tags)]))
    assert scan.affine == pytest.approx(np.diag([1, *sides, 1]))
    assert (scan.in_mm, volume_ml(10, scan)) == (in_mm, None)


def test_one_slice_has_a_volume_only_with_a_thickness(tmp_path):
    assert volume_ml(100, locum.read(export(tmp_path / "a", slices(VOLUME[..., :1])))) is None
    assert volume_ml(
        100, locum.read(export(tmp_path / "b", slices(VOLUME[..., :1], SliceThickness=5)))
    ) == pytest.approx(3)


@pytest.mark.parametrize(
    ("sop_class", "cause"),
    [
        (uid.RTDoseStorage, "an RT dose"),
        (uid.RTIonPlanStorage, "an RT plan"),
        (uid.ComprehensiveSRStorage, "a structured report"),
        (uid.EncapsulatedPDFStorage, "a PDF"),
        (uid.SegmentationStorage, "a mask"),
        (uid.RTStructureSetStorage, "a mask"),
        (uid.SpatialRegistrationStorage, "Spatial Registration"),
    ],
)
def test_other_objects_are_named_and_do_not_hide_a_scan(tmp_path, sop_class, cause):
    other = image(VOLUME[..., 0], SOPClassUID=sop_class, Modality="OT")
    if sop_class not in (uid.RTDoseStorage, uid.SegmentationStorage):
        del other.Rows, other.PixelData
    for path in (export(tmp_path, [other]), *tmp_path.iterdir()):
        with pytest.raises(locum.InputError, match=cause):
            locum.read(path)
    assert (locum.read(export(tmp_path, slices(VOLUME))).array == VOLUME).all()
