"""Masks as DICOM SEG, RTSTRUCT, 3D Slicer files and folders: read by name, or refused with the cause."""

import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_files import export, image, slices
from helpers import read_rows, row_of, saved
from hypothesis import given
from hypothesis import strategies as st
from mask_files import GRID, SHAPE, as_lists, block, noise, rectangle, rtstruct, seg, series
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.measure import points_in_poly

import locum
from locum.cohort.drafting import Filter, draft_table
from locum.images.masks import mask_digest
from locum.images.masks.contours import fill
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.preprocessing.loading import Columns, load_case
from locum.progress import Progress

LIVER, TUMOUR = block((3, 20), (4, 18), (2, 9)), block((15, 24), (6, 11), (4, 6)) | block((1, 3), (1, 3), (10, 11))
NOTHING = np.zeros(SHAPE, bool)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return series(tmp_path_factory.mktemp("ct"))


def prism(columns, rows, numbers):
    return [rectangle(columns, rows, number) for number in range(*numbers)]


def sources():
    return slices(noise(), GRID, SliceThickness=3)


def test_hundreds_of_overlapping_structures_stay_apart():
    random = np.random.default_rng(0)
    structures = {str(number): random.random((9, 8, 7)) < 0.2 for number in range(40)}
    structures |= {"none": np.zeros((9, 8, 7), bool), "all": np.ones((9, 8, 7), bool)}
    mask = Mask.of_structures(structures.items(), Scan("volume", np.zeros((9, 8, 7))))
    assert as_lists(mask.segments) == as_lists(structures) == as_lists({each: mask.inside(each) for each in mask.names})
    assert np.unique(mask.array).tolist() == list(mask.members) == list(range(1, len(mask.members) + 1))
    assert len(mask.members) > 255


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BINARY", {}),
        ("BINARY", {"omit_empty_frames": False}),
        ("FRACTIONAL", {}),
        ("FRACTIONAL", {"transfer_syntax_uid": pydicom.uid.RLELossless, "max_fractional_value": 100}),
        ("LABELMAP", {"transfer_syntax_uid": pydicom.uid.JPEGLSLossless}),
    ],
)
def test_each_kind_of_seg_is_read(tmp_path, ct, kind, options):
    expected = {"Liver": LIVER & ~TUMOUR if kind == "LABELMAP" else LIVER, "None": NOTHING, "Tumour": TUMOUR}
    pixels = np.stack(list(expected.values()), axis=-1)
    pixels = np.where(pixels, 0.6, 0.4) if kind == "FRACTIONAL" else pixels
    mask = locum.read_mask(seg(tmp_path / "seg", sources(), pixels, expected, kind, **options), ct)
    assert as_lists(mask.segments) == as_lists(expected)
    assert any("fractions" in notice for notice in mask.notices) == (kind == "FRACTIONAL")


def test_a_seg_is_placed_by_position_on_other_grids(tmp_path):
    path = seg(tmp_path / "seg.dcm", sources(), TUMOUR, ["Tumour"])
    turned = saved(tmp_path / "turned.nii", noise().transpose(2, 0, 1), GRID[:, [2, 0, 1, 3]])
    assert (locum.read_mask(path, turned).segments["Tumour"] == TUMOUR.transpose(2, 0, 1)).all()
    finer = GRID @ from_matvec(np.diag([0.5, 0.5, 1 / 3]), (-0.25, -0.25, -1 / 3))
    mask = locum.read_mask(path, saved(tmp_path / "finer.nii", noise((60, 52, 36)), finer))
    assert (mask.segments["Tumour"] == TUMOUR.repeat(2, 0).repeat(2, 1).repeat(3, 2)).all()
    assert "other planes" in mask.notices[0]


def test_a_stale_spacing_does_not_thicken_a_seg(tmp_path, ct):
    dataset = pydicom.dcmread(seg(tmp_path / "seg.dcm", sources(), LIVER, ["Liver"]))
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 9
    dataset.save_as(tmp_path / "seg.dcm")
    assert (locum.read_mask(tmp_path / "seg.dcm", ct).segments["Liver"] == LIVER).all()


def test_a_pictures_seg_fits_only_that_picture(tmp_path):
    tags = {"Modality": "DX", "SOPClassUID": pydicom.uid.DigitalXRayImageStorageForPresentation}
    left, right = (image(noise()[..., 0].T, **tags) for _ in range(2))
    path = seg(tmp_path / "seg.dcm", [left], LIVER[..., 4:5], ["Lung"])
    assert as_lists(locum.read_mask(path, export(tmp_path / "left", [left])).segments) == as_lists(
        {"Lung": LIVER[..., 4].T}
    )
    with pytest.raises(locum.InputError, match="drawn on another image"):
        locum.read_mask(path, export(tmp_path / "right", [right]))


@given(st.integers(0, 10**6))
def test_a_polygon_holds_the_pixels_whose_centres_it_encloses(seed):
    points = np.random.default_rng(seed).uniform(-8, 28, (9, 2)).round(3)
    box, inside = fill(points, (20, 17))
    picture = np.zeros((20, 17), bool)
    picture[box] = inside
    assert (picture.ravel() == points_in_poly(np.indices((20, 17)).reshape(2, -1).T, points)).all()


def test_contours_with_holes_keyholes_and_overlaps(tmp_path, ct):
    ranges = [((2, 20), (2, 20)), ((5, 15), (5, 15)), ((8, 11), (8, 11)), ((16, 26), (16, 24))]
    outer, hole, island, beside = (rectangle(*each, 3) for each in ranges)
    big, middle, small, other = (block(*each, (3, 4)) for each in ranges)
    cases = {
        "nested": ([island, outer, hole], big & ~middle | small),
        "keyhole": ([np.concatenate([outer, outer[:1], hole[:1], hole[::-1]])], big & ~middle),
        "crossing": ([outer, beside], big | other),
        "xor": ([outer, beside], big ^ other),
        "twice": ([outer, outer], big),
        "undrawn": ([], NOTHING),
    }
    rois = {"isocentre": [outer[:1]], "wire": [outer]} | {name: contours for name, (contours, _) in cases.items()}
    kinds = {"xor": "CLOSEDPLANAR_XOR", "isocentre": "POINT", "wire": "OPEN_PLANAR"}
    mask = locum.read_mask(rtstruct(tmp_path / "rs", rois, kinds=kinds), ct)
    assert as_lists(mask.segments) == as_lists({name: inside for name, (_, inside) in cases.items()})
    assert not mask.notices


@pytest.mark.parametrize(
    ("angles", "spacing", "depths"),
    [
        ((0, 0, 0), (1, 1, 1), np.arange(-30, 30, 3.0)),
        ((0, 0, 0), (1, 1, 3), np.arange(-30.3, 30, 1.0)),
        ((0, 0, 0), (1, 1, 1), np.r_[-30:-6:4.0, -6:30:2.0]),
        ((90, 0, 0), (1, 1, 2), np.arange(-30.4, 30, 2.0)),
        ((25, -40, 10), (1.2, 0.9, 2), np.arange(-30, 30, 2.0)),
    ],
)
def test_a_sphere_drawn_on_other_planes_keeps_its_volume_and_centre(tmp_path, angles, spacing, depths):
    steps, centre, turn = (
        Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing,
        (2, -3, 1),
        np.arange(60),
    )
    scan = series(tmp_path / "mr", from_matvec(steps, -steps @ (25, 25, 24)), (50, 50, 48), SeriesInstanceUID="1.5")
    circle = np.column_stack([np.cos(turn * np.pi / 30), np.sin(turn * np.pi / 30), 0 * turn])
    contours = [circle * np.sqrt(18**2 - depth**2) + centre + (0, 0, depth) for depth in depths if abs(depth) < 18]
    mask = locum.read_mask(rtstruct(tmp_path / "rs", {"ball": contours}), scan)
    points = apply_affine(scan.affine, np.argwhere(mask.segments["ball"]))
    assert len(points) * np.prod(spacing) == pytest.approx(4 / 3 * np.pi * 18**3, rel=0.03)
    assert np.linalg.norm(points.mean(axis=0) - centre) < 0.5
    assert "other planes" in mask.notices[0]


def test_slices_that_were_skipped_on_the_scan_itself_stay_empty(tmp_path, ct):
    mask = locum.read_mask(rtstruct(tmp_path / "rs", {"GTV": prism((2, 9), (2, 9), (2, 9, 2))}), ct)
    assert (mask.segments["GTV"] == block((2, 9), (2, 9), (2, 9, 2))).all()
    assert "skips slices" in mask.notices[0]


def test_contours_may_reach_past_a_scan_only_in_its_frame_of_reference(tmp_path, ct):
    rois = {"BODY": prism((-15, 45), (0, 26), (0, 12)), "GTV": prism((3, 20), (4, 18), (2, 9))}
    path = rtstruct(tmp_path / "rs", rois, series="1.5")
    mask = locum.read_mask(path, ct)
    assert as_lists(mask.segments) == as_lists({"BODY": ~NOTHING, "GTV": LIVER})
    assert mask.notices == ("50% of 'BODY' lies outside the scan, and is left out",)
    assert locum.read_mask(f"{path}#structure=BODY", ct).segments["BODY"].all()
    with pytest.raises(locum.InputError, match=r"outside the scan in world space \(50% of it\)"):
        locum.read_mask(f"{path}#structure=BODY", saved(tmp_path / "ct.nii", noise(), GRID))
    with pytest.raises(locum.InputError, match="another frame of reference"):
        locum.read_mask(rtstruct(tmp_path / "rs", rois, frame="1.9", series="1.5"), ct)
    with pytest.raises(locum.InputError, match="PatientID is 'p2'"):
        locum.read_mask(rtstruct(tmp_path / "rs", rois, frame="1.9", series="1.5", PatientID="p2"), ct)


@pytest.mark.parametrize("kind", ["seg", "rtstruct", "undefined lengths"])
def test_a_truncated_mask_is_refused_wherever_it_is_cut(tmp_path, ct, kind):
    path = tmp_path / "mask.dcm"
    if kind == "seg":
        seg(path, sources(), LIVER, ["Liver"])
    else:
        rtstruct(path, {"Liver": prism((3, 20), (4, 18), (2, 9)), "GTV": prism((3, 9), (4, 9), (2, 9))})
    if kind == "undefined lengths":
        dataset = pydicom.dcmread(path)
        for element in dataset.iterall():
            element.is_undefined_length = element.VR == "SQ"
        dataset.save_as(path)
    assert (locum.read_mask(path, ct).segments["Liver"] == LIVER).all()
    content = path.read_bytes()
    for end in range(140, len(content) - 2, len(content) // 30):
        path.write_bytes(content[:end])
        with pytest.raises(locum.InputError):
            locum.read_mask(path, ct)


def slicer_file(path, layers, corner, fields):
    picture = SimpleITK.GetImageFromArray(np.stack(layers).astype(np.uint8).T, isVector=True)
    picture.SetSpacing((1, 1, 3))
    picture.SetOrigin((apply_affine(GRID, corner) * (-1, -1, 1)).tolist())
    for number, segment in enumerate(fields):
        for key, value in segment.items():
            picture.SetMetaData(f"Segment{number}_{key}", str(value))
    SimpleITK.WriteImage(picture, path)
    return path


@pytest.mark.parametrize("is_old", [False, True])
def test_slicer_layers_cropped_to_their_extent(tmp_path, ct, is_old):
    box = np.s_[1:24, 1:18, 2:11]
    fields = [{"Name": "Läsion", "Layer": 1, "LabelValue": 2}, {"Name": "liver", "Layer": 0, "LabelValue": 2}]
    layers = [2 * LIVER[box], 2 * TUMOUR[box]]
    if is_old:
        fields, layers = [{"Name": each["Name"]} for each in fields], [TUMOUR[box], LIVER[box]]
    mask = locum.read_mask(slicer_file(tmp_path / "a.seg.nrrd", layers, (1, 1, 2), fields), ct)
    assert as_lists(mask.segments) == as_lists({"Läsion": TUMOUR, "liver": LIVER})
    assert not mask.notices


def test_a_slicer_file_with_nothing_drawn_is_empty(tmp_path, ct):
    fields = [{"Name": "lesion", "Layer": 0, "LabelValue": 1}]
    path = slicer_file(tmp_path / "a.seg.nrrd", [np.zeros((1, 1, 1))], (500, 0, 0), fields)
    assert as_lists(locum.read_mask(path, ct).segments) == as_lists({"lesion": NOTHING})


def folder_of(folder, **structures):
    folder.mkdir(exist_ok=True)
    for name, inside in structures.items():
        saved(folder / f"{name}.nii.gz", inside.astype(np.uint8), GRID)
    return folder


def test_a_folder_has_a_file_for_each_structure(tmp_path, ct):
    expected = {"liver": LIVER, "spleen": NOTHING, "tumour": TUMOUR}
    folder = folder_of(tmp_path / "masks", **expected)
    (folder / "statistics.json").write_text("{}")
    Image.fromarray(noise()[..., 0].astype(np.uint8)).save(folder / "preview_total.png")
    assert as_lists(locum.read_mask(folder, ct).segments) == as_lists(expected)
    saved(folder / "liver.nii.gz", 255 * LIVER[3:, 2:20].astype(np.uint8), GRID @ from_matvec(np.eye(3), (3, 2, 0)))
    assert as_lists(locum.read_mask(folder, ct).segments) == as_lists(expected)
    saved(folder / "all.nii.gz", LIVER + np.uint8(2) * TUMOUR, GRID)
    with pytest.raises(locum.InputError, match=r"all.nii.gz has several labels"):
        locum.read_mask(folder, ct)


def test_a_pictures_structures_come_from_a_folder_or_from_slicer(tmp_path):
    expected = {"cup": TUMOUR[..., 4].T, "disc": LIVER[..., 4].T}
    (tmp_path / "masks").mkdir()
    for name, inside in expected.items():
        Image.fromarray(inside).save(tmp_path / "masks" / f"{name}.png")
    Image.fromarray(noise()[..., :3].swapaxes(0, 1).astype(np.uint8)).save(tmp_path / "eye.png")
    layers, fields = [TUMOUR[..., 4:5], LIVER[..., 4:5]], [{"Name": name} for name in expected]
    for path in (tmp_path / "masks", slicer_file(tmp_path / "a.seg.nrrd", layers, (0, 0, 0), fields)):
        assert as_lists(locum.read_mask(path, tmp_path / "eye.png").segments) == as_lists(expected)
    clip = Scan("clip", np.zeros((3, 26, 30)))
    assert as_lists(locum.read_mask(tmp_path / "masks#structure=cup", clip).segments) == as_lists(
        {"cup": np.stack([expected["cup"]] * 3)}
    )


def test_a_dicom_folder_is_a_label_map_or_holds_one_mask(tmp_path, ct):
    folder = export(tmp_path / "labels", slices(LIVER.astype(np.uint8), GRID))
    Image.fromarray(np.zeros((4, 4), np.uint8)).save(folder / "thumbnail.png")
    mask = locum.read_mask(folder, ct)
    assert mask.names is None and as_lists(mask.segments) == as_lists({"1": LIVER})
    seg(folder / "first", sources(), TUMOUR, ["Tumour"])
    assert as_lists(locum.read_mask(folder, ct).segments) == as_lists({"Tumour": TUMOUR})
    rtstruct(folder / "second", {"GTV": []})
    with pytest.raises(locum.InputError, match="2 SEG or RTSTRUCT files: 'first', 'second'"):
        locum.read_mask(folder, ct)


def test_structures_are_chosen_by_name(tmp_path, ct):
    path = rtstruct(
        tmp_path / "rs", {name: prism((2, 9), (2, 9), (2, 4)) for name in ("GTV-1", "gtv_2", "PTV+5", "Cord")}
    )
    for text, names in {"gtv 1": ["GTV-1"], "cord+GTV*": ["GTV-1", "gtv_2", "Cord"], "PTV+5": ["PTV+5"]}.items():
        assert list(locum.read_mask(f"{path}#structure={text}", ct).segments) == names
    with pytest.warns(locum.InputWarning, match="no structure 'CTV'"):
        assert locum.read_mask(f"{path}#structure=Cord+CTV", ct).names == ("Cord",)
    with pytest.raises(locum.InputError, match=r"no structure 'CTV'\. It has 'GTV-1', 'gtv_2'"):
        locum.read_mask(f"{path}#structure=CTV", ct)
    plain = saved(tmp_path / "plain.nii", np.where(TUMOUR, 2, LIVER).astype(np.uint8), GRID)
    assert as_lists(locum.read_mask(f"{plain}#structure=2", ct).segments) == as_lists({"2": TUMOUR})


def test_a_body_never_silently_becomes_the_lesion(tmp_path):
    scan = saved(tmp_path / "scan.nii", noise(), GRID)

    def loaded(cell, **columns):
        return load_case(row_of(scan=scan, drawn=cell), Columns(("scan",), **columns or {"mask": "drawn"}))

    folder = folder_of(tmp_path / "masks", BODY=LIVER, GTV=TUMOUR, node=NOTHING)
    for use in ("mask", "roi"):
        with pytest.raises(locum.InputError, match=r"2 structures \('BODY', 'GTV'\).*#structure=NAME.*#structure=\*"):
            loaded(folder, **{use: "drawn"})
    assert loaded(folder, mask="drawn", by_structure=True).mask.names == ("BODY", "GTV", "node")
    assert ((loaded(f"{folder}#structure=gtv").mask.array > 0) == TUMOUR).all()
    assert ((loaded(f"{folder}#structure=*").mask.array > 0) == LIVER | TUMOUR).all()
    folder_of(folder, GTV=NOTHING)
    with pytest.raises(locum.InputError, match="only structure in this scan is 'BODY'"):
        loaded(folder)
    assert "'BODY' was used" in loaded(folder, roi="drawn").roi.notices[0]


def test_any_change_of_a_mask_changes_its_digest(tmp_path):
    def versions(name, inside, contours):
        folder = folder_of(tmp_path / "folder", **{name: inside})
        yield from (folder, folder / f"{name}.nii.gz") if name == "GTV" else (folder,)
        (folder / f"{name}.nii.gz").unlink()
        yield slicer_file(tmp_path / "a.seg.nrrd", [inside], (0, 0, 0), [{"Name": name}])
        yield rtstruct(tmp_path / "rs", {name: contours, "other": contours})
        yield f"{tmp_path / 'rs'}#structure=other"
        yield seg(tmp_path / "seg", sources(), inside, [name])

    one, other = prism((2, 9), (2, 9), (2, 4)), prism((2, 9), (2, 9), (2, 5))
    digests = []
    for version in (("GTV", LIVER, one), ("CTV", LIVER, one), ("GTV", TUMOUR, other)):
        for path in versions(*version):
            digests.append(mask_digest(tmp_path / path))
            assert mask_digest(tmp_path / path) == digests[-1]
    assert len(set(digests)) == len(digests) == 17


def test_scan_puts_each_studys_masks_in_its_row(tmp_path):
    folder, rois = tmp_path / "export", {"GTV": prism((3, 20), (4, 18), (2, 9))}
    for number in (1, 2, 3):
        tags = {"PatientID": f"p{number}", "StudyInstanceUID": f"1.{number}", "SeriesInstanceUID": f"1.{number}.1"}
        export(folder / f"p{number}", frames := slices(noise(), GRID, SliceThickness=3, **tags))
        if number < 3:
            rtstruct(folder / f"rs{number}", rois, series=f"1.{number}.1", PatientID=f"p{number}")
        if number == 2:
            seg(folder / "seg2", frames, TUMOUR, ["GTV"])
    rtstruct(folder / "stray", rois, frame="1.9", series="1.9.1", PatientID="p9")
    draft = draft_table(folder, tmp_path / "cases.csv", Filter(), Progress())
    rows = read_rows(tmp_path / "cases.csv")
    cells = [[row[column].removeprefix("./export/") for column in ("mask", "mask.1", "mask.2")] for row in rows]
    assert cells == [["rs1", "", ""], ["", "rs2", "seg2"], ["", "", ""]]
    assert list(draft.left_out.values()) == [1]
    assert (locum.read_mask(tmp_path / rows[0]["mask"], tmp_path / rows[0]["mr"]).segments["GTV"] == LIVER).all()
