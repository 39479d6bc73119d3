"""Archives, TIFF stacks, Analyze, MGZ and pictures, and the units and spacing of every format."""

import gc
import gzip
import shutil
import tempfile
import zipfile

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from dicom_files import AXIAL, export, image, slices
from helpers import fixed_shape, row_of, saved
from nibabel.affines import voxel_sizes
from PIL import Image

import locum
from locum.images.geometry import regrid
from locum.model.row_keys import row_keys
from locum.preprocessing.loading import Columns, load_case
from locum.preprocessing.plan import FixedSpacing
from locum.preprocessing.resampling import preprocess, spaced_grid
from locum.tasks.classify.saliency import write_saliency
from locum.tasks.masks import volume_ml

VOLUME = np.random.default_rng(0).integers(0, 4000, (20, 16, 6)).astype(np.uint16)
GREY = (VOLUME[..., 0] // 16).astype(np.uint8)


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    return folder


def test_a_zipped_series_is_unpacked_only_while_its_scan_is_in_use(tmp_path, temporary):
    export(tmp_path / "in/a", slices(VOLUME) + slices(VOLUME + 1, SeriesNumber=2, SeriesInstanceUID="1.2"))
    path = shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "in")
    with pytest.raises(locum.InputError, match=r"scan\.zip holds 2 scans"):
        locum.read(path)
    assert not list(temporary.iterdir())
    scan = locum.read(f"{path}#series=2")
    gc.collect()
    assert (scan.array == VOLUME + 1).all() and scan.affine == pytest.approx(AXIAL)
    assert pydicom.dcmread(scan.frames[0].file).SeriesNumber == 2
    del scan
    assert not list(temporary.iterdir())


def test_other_archives(tmp_path, temporary, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "scans.zip", "w") as archive:
        archive.write(saved(tmp_path / "a.nii.gz", VOLUME), "a.nii.gz")
        archive.write(saved(tmp_path / "b.nii", VOLUME + 1), "../../t2/b.nii")
    with pytest.raises(locum.InputError, match=r"#file=a\.nii\.gz; #file=t2/b\.nii"):
        locum.read(path)
    assert (locum.read(f"{path}#file=t2/b.nii").array == VOLUME + 1).all()
    [file] = export(tmp_path / "in", [image(GREY, Modality="DX")]).iterdir()
    (tmp_path / "a.dcm.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert (locum.read(tmp_path / "a.dcm.gz").array == GREY).all()
    with pytest.raises(locum.InputError, match=r"all\.tar\.gz is a tar archive"):
        locum.read(shutil.make_archive(tmp_path / "all", "gztar", tmp_path / "in"))
    monkeypatch.setattr("locum.images.archives.MAX_UNPACKED_BYTES", 100)
    for name in ("scans.zip", "a.dcm.gz"):
        with pytest.raises(locum.InputError, match="unpacks to"):
            locum.read(tmp_path / name)


IMAGEJ = {"imagej": True, "resolution": (0.5, 0.25), "metadata": {"axes": "ZYX", "spacing": 5, "unit": "um"}}
OME = {"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 4, "PhysicalSizeZ": 0.005, "PhysicalSizeZUnit": "mm"}


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        (IMAGEJ, [0.002, 0.004, 0.005]),
        ({"ome": True, "metadata": OME}, [0.002, 0.004, 0.005]),
        ({"compression": "lzw", "resolution": (300, 300)}, None),
        ({"imagej": True, "metadata": {"axes": "ZYX", "unit": "pixel"}}, None),
    ],
)
def test_a_tiff_stack_is_a_volume(tmp_path, options, spacing):
    tifffile.imwrite(path := tmp_path / "a.tif", VOLUME.T, **options)
    scan = locum.read(path)
    assert (scan.array == VOLUME).all() and not scan.has_position
    assert (voxel_sizes(scan.affine).tolist() if scan.in_mm else None) == (spacing and pytest.approx(spacing))
    assert (locum.read(f"{path}#page=2").array == VOLUME.T[2]).all()
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(locum.InputError, match=r"truncated|cannot be read"):
        locum.read(path)


def test_other_tiff_layouts(tmp_path):
    for plane in VOLUME.T:
        tifffile.imwrite(tmp_path / "appended.tif", plane, append=True)
    first, *others = map(Image.fromarray, VOLUME.T)
    first.save(tmp_path / "pillow.tif", save_all=True, append_images=others)
    assert all((locum.read(tmp_path / name).array == VOLUME).all() for name in ("appended.tif", "pillow.tif"))
    channels = np.stack([VOLUME.T, VOLUME.T + 1], axis=1)
    tifffile.imwrite(tmp_path / "channels.tif", channels, imagej=True, metadata={"axes": "ZCYX"})
    assert (locum.read(f"{tmp_path}/channels.tif#volume=1").array == VOLUME + 1).all()
    tifffile.imwrite(tmp_path / "movie.tif", VOLUME.T, imagej=True, metadata={"axes": "TYX"})
    assert locum.read(tmp_path / "movie.tif").kind == "clip"
    with tifffile.TiffWriter(tmp_path / "preview.tif") as tiff:
        tiff.write(GREY[::2, ::2], subfiletype=1)
        tiff.write(GREY)
    assert (locum.read(tmp_path / "preview.tif").array == GREY).all()
    tifffile.imwrite(tmp_path / "one.tif", VOLUME.T[:1], metadata={})
    assert locum.read(tmp_path / "one.tif").kind == "photograph"


@pytest.mark.parametrize("dtype", ["int16", "int32", "float32"])
def test_a_tiff_keeps_its_values(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", pixels := VOLUME[..., 0].astype(dtype) - 1000)
    assert (locum.read(tmp_path / "a.tif").array == pixels).all()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("Nifti1Pair", "a.img"), ("Nifti1Pair", "a.hdr.gz"), ("MGHImage", "a.mgz"), ("MGHImage", "a.mgh")],
)
def test_pairs_and_mgz(tmp_path, kind, name):
    affine = np.array([[0, 0, 3, 5], [-1, 0, 0, 6], [0, 2, 0, 7], [0, 0, 0, 1]])
    nibabel.save(getattr(nibabel, kind)(VOLUME.astype(np.int16), affine), tmp_path / name)
    scan = locum.read(tmp_path / name)
    assert (scan.array == VOLUME).all() and scan.affine == pytest.approx(affine) and scan.has_position


def test_analyze(tmp_path):
    analyze = nibabel.AnalyzeImage(VOLUME.astype(np.int16), np.diag([-2, 3, 4, 1]))
    analyze.header["vox_units"] = b"cm"
    nibabel.save(analyze, path := tmp_path / "a.hdr")
    with pytest.warns(locum.InputWarning, match="which side is left"):
        scan = locum.read(path)
    assert (scan.array == VOLUME).all() and not scan.has_position
    assert volume_ml(1, scan) == pytest.approx(24)
    before = row_keys([row_of(scan=path)], ["scan"], "")
    (tmp_path / "a.img").write_bytes(bytes(10))
    assert row_keys([row_of(scan=path)], ["scan"], "") != before
    (tmp_path / "a.img").unlink()
    with pytest.raises(locum.InputError, match=r"Put a\.img beside it"):
        locum.read(path)


def test_dicom_may_end_in_img(tmp_path):
    image(GREY, Modality="DX").save_as(tmp_path / "1.img", enforce_file_format=True)
    assert (locum.read(tmp_path / "1.img").array == GREY).all()


NRRD = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n{}\n"
MHA = "NDims = 3\nDimSize = 2 2 2\n{}ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
SPACE = "space: left-posterior-superior\nspace directions: ({0},0,0) (0,{0},0) (0,0,{0})\nspace origin: ({1},0,0)\n"


@pytest.mark.parametrize(
    ("header", "mm3", "has_position"),
    [
        (NRRD.format(SPACE.format(2, 0)), 8, True),
        (NRRD.format(SPACE.format(1, 5)), 1, True),
        (NRRD.format(SPACE.format(1, 0)), None, True),
        (NRRD.format(SPACE.format(500, 0) + 'space units: "µm" "microns" "um"\n'), 0.125, True),
        (NRRD.format(SPACE.format(2, 0) + 'space units: "pixel" "pixel" "pixel"\n'), None, True),
        (NRRD.format('spacings: 1 2 3\nunits: "cm" "mm" "mm"\n'), 60, False),
        (NRRD.format("spacings: 2 2 nan\n"), None, False),
        (NRRD.format(""), None, False),
        (MHA.format("ElementSpacing = 1 2 3\nOffset = 0 0 0\n"), 6, True),
        (MHA.format("ElementSpacing = 1 2 3\nDistanceUnits = cm\n"), 6000, False),
        (MHA.format("Offset = 1 2 3\n"), None, True),
    ],
)
def test_units_and_missing_spacing(tmp_path, header, mm3, has_position):
    (path := tmp_path / ("a.nrrd" if header.startswith("NRRD") else "a.mha")).write_bytes(header.encode() + b"12345678")
    scan = locum.read(path)
    assert (scan.voxel_mm3, scan.has_position) == (mm3 and pytest.approx(mm3), has_position)


def test_a_nifti_with_a_voxel_size_of_zero_has_none(tmp_path):
    nifti = nibabel.Nifti1Image(VOLUME, None)
    nifti.header.set_xyzt_units("mm")
    content = bytearray(nifti.to_bytes())
    content[80:92] = bytes(12)
    (tmp_path / "a.nii").write_bytes(content)
    scan = locum.read(tmp_path / "a.nii")
    assert not scan.in_mm and not scan.has_position


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("spacing", [(2, 3), (2, 3, 1), (2, 3, 5)])
def test_a_2d_file_gets_no_millilitres_from_an_invented_thickness(tmp_path, name, spacing):
    flat = SimpleITK.GetImageFromArray(GREY if len(spacing) == 2 else GREY[None])
    flat.SetSpacing(spacing)
    SimpleITK.WriteImage(flat, tmp_path / name)
    scan = locum.read(tmp_path / name)
    assert scan.in_mm and volume_ml(100, scan) == (pytest.approx(3) if spacing[-1] == 5 else None)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.jp2", "a.pgm", "a.tga", "a.pcx", "a.sgi", "no ending"])
def test_any_picture_that_pillow_opens(tmp_path, name):
    Image.fromarray(GREY).save(tmp_path / name, None if "." in name else "PNG", lossless=True)
    assert (locum.read(tmp_path / name).array == GREY).all()


def test_an_animation_is_a_clip(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.gif", save_all=True, append_images=[Image.fromarray(~GREY)])
    assert (locum.read(tmp_path / "a.gif").array == [GREY, ~GREY]).all()


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
@pytest.mark.parametrize(("dpi", "sides"), [((300, 300), [1, 1]), ((200, 100), [2, 1])])
def test_dots_per_inch_give_only_an_aspect_ratio(tmp_path, ending, dpi, sides):
    Image.fromarray(GREY).save(path := tmp_path / f"a.{ending}", dpi=dpi)
    scan = locum.read(path)
    assert not scan.in_mm and np.diag(scan.affine)[1:3] == pytest.approx(sides)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("report", b"%PDF-1.7", "a PDF"),
        ("a.npy", b"\x93NUMPY", "NumPy array.*NIfTI"),
        ("a.nii.gz", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.png", b"", "empty"),
        ("a.raw", b"1234", r"\.mhd"),
    ],
)
def test_what_is_not_a_scan_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(locum.InputError, match=cause):
        locum.read(tmp_path / name)


def test_a_disc_in_oblong_pixels_is_round_for_the_network_and_its_mask_lies_on_it(tmp_path):
    rows, columns = np.indices((40, 80))
    disc = (np.hypot(0.4 * (rows - 14), 0.2 * (columns - 50)) < 4).astype(np.uint8)
    export(tmp_path / "film", [image(200 * disc, Modality="DX", PixelSpacing=[0.4, 0.2])])
    Image.fromarray(disc).save(tmp_path / "mask.png")
    row = row_of(film=tmp_path / "film", copy=tmp_path / "mask.png", mask=tmp_path / "mask.png")
    case = load_case(row, Columns(("film", "copy"), "mask", voxelwise=True))
    assert (case.mask.affine == case.lead.affine).all()

    plan = fixed_shape(("film", "copy"), (1, 80, 80), kind="photograph")
    (film, copy), grid = preprocess(case, plan)
    seen = film[0] > film.mean()
    assert seen.any(axis=0).sum() == pytest.approx(seen.any(axis=1).sum(), abs=3)
    assert (seen == (copy[0] > copy.mean())).all()
    assert (
        seen == regrid(case.mask.channels[0], case.mask.affine, grid.affine, grid.shape, outside=0)[0]
    ).mean() > 0.97
    even = FixedSpacing(plane=None, spacing=(0.1, 0.1), side=10, slices="resampled")
    assert spaced_grid(case.lead, even).shape == (1, 160, 160)

    heats = [np.float32(seen[None] * each) for each in (0, 1)]
    plain, hot = (np.array(Image.open(write_saliency(tmp_path / "a", heat, grid.affine, case.lead))) for heat in heats)
    assert ((plain != hot).any(axis=-1) == disc).mean() > 0.95
