"""Volumes, clips, photographs and masks: read right, or refused with the cause."""

import gzip
import tracemalloc

import cv2
import nibabel
import numpy as np
import pytest
import SimpleITK
from helpers import fixed_shape, in_memory, saved
from PIL import Image

import locum
from locum.images.masks import read_mask
from locum.images.scan import Scan
from locum.preprocessing.plan import Sector
from locum.preprocessing.resampling import preprocess
from locum.preprocessing.sector import without_surround

RANDOM = np.random.default_rng(0)
VOLUME = RANDOM.integers(0, 4000, (20, 16, 6)).astype(np.int16)
DISC = (np.hypot(*np.ogrid[-20:20, -24:24]) < 12).astype(np.uint8)


def test_metres_become_millimetres(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, np.diag([0.001, 0.002, 0.005, 1]))
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "a.nii")
    assert locum.read(tmp_path / "a.nii").affine == pytest.approx(np.diag([1, 2, 5, 1]))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.MHA"])
@pytest.mark.parametrize("as_vector", [False, True])
def test_one_volume_of_several_is_chosen(tmp_path, name, as_vector):
    parts = [SimpleITK.GetImageFromArray((VOLUME + extra).T) for extra in range(3)]
    for part in parts:
        part.SetSpacing((2, 3, 4))
    SimpleITK.WriteImage((SimpleITK.Compose if as_vector else SimpleITK.JoinSeries)(parts), tmp_path / name.lower())
    path = (tmp_path / name.lower()).rename(tmp_path / name)
    with pytest.raises(locum.InputError, match="#volume=0; #volume=1; #volume=2"):
        locum.read(path)
    scan = locum.read(f"{path}#volume=2")
    assert (scan.array == VOLUME + 2).all()
    assert scan.affine == pytest.approx(np.diag([-2, -3, 4, 1]))


def test_a_hash_in_a_real_name_is_not_a_choice(tmp_path):
    (tmp_path / "visit").mkdir()
    (tmp_path / "visit#2").mkdir()
    assert (locum.read(saved(tmp_path / "visit#2/a.nii", VOLUME)).array == VOLUME).all()


def write_any(path):
    pixels = RANDOM.integers(0, 256, (30, 64, 64), np.uint8)
    if path.suffix in (".mp4", ".avi", ".mov"):
        video = cv2.VideoWriter(
            str(path), cv2.VideoWriter.fourcc(*"MJPG" if path.suffix == ".avi" else "mp4v"), 10, (64, 64), False
        )
        for frame in pixels:
            video.write(frame)
        video.release()
    else:
        SimpleITK.WriteImage(
            SimpleITK.GetImageFromArray(pixels[0] if path.suffix in (".png", ".jpg", ".tif") else pixels), path
        )
    return path


@pytest.mark.parametrize("ending", ["nii", "nii.gz", "nrrd", "mha", "mp4", "avi", "mov", "png", "jpg", "tif"])
def test_a_truncated_file_is_refused(tmp_path, ending):
    path = write_any(tmp_path / f"a.{ending}")
    assert locum.read(path).shape[1] == 64
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(locum.InputError, match=r"truncated|cannot be read"):
        locum.read(path)


@pytest.mark.parametrize("side", [900, 30_000])
@pytest.mark.parametrize("ending", ["nii", "nii.gz", "nrrd", "mha"])
def test_an_absurd_size_is_refused_before_memory_is_taken(tmp_path, ending, side):
    header = nibabel.Nifti1Image(VOLUME, np.eye(4)).header
    header.set_data_shape((side,) * 3)
    sides = f"{side} {side} {side}"
    contents = {
        "nii": header.binaryblock + bytes(100),
        "nii.gz": gzip.compress(header.binaryblock + bytes(100)),
        "nrrd": f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sides}\nendian: little\nencoding: raw\n\n00".encode(),
        "mha": f"NDims = 3\nDimSize = {sides}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n00".encode(),
    }
    (path := tmp_path / f"a.{ending}").write_bytes(contents[ending])
    tracemalloc.start()
    with pytest.raises(locum.InputError, match="claims"):
        locum.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_sixteen_bits_are_kept(tmp_path, ending):
    pixels = RANDOM.integers(0, 65536, (8, 9, 3)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / f"a.{ending}"), pixels[..., ::-1])
    assert (locum.read(tmp_path / f"a.{ending}").array == pixels).all()


@pytest.mark.parametrize("ending", ["png", "jpg", "tif"])
def test_exif_rotation_is_applied(tmp_path, ending):
    upright, exif = np.tril(np.full((40, 60), 200, np.uint8)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / f"a.{ending}", exif=exif)
    assert np.abs(locum.read(tmp_path / f"a.{ending}").array.astype(int) - upright).mean() < 5


def test_masks_are_read_as_labels(tmp_path):
    two = DISC * (1 + (np.arange(48) > 24)).astype(np.uint8)
    indexed = Image.fromarray(two).convert("P")
    indexed.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0])
    indexed.save(tmp_path / "palette.png")
    assert (read_mask(tmp_path / "palette.png").array == two).all()
    assert (read_mask(saved(tmp_path / "floats.nii", two[..., None] * np.float32(1.00001))).array[..., 0] == two).all()
    assert (read_mask(saved(tmp_path / "slope.nii", two[..., None].choose([0, 0.996, 2]))).array[..., 0] == two).all()
    for ground, stroke in ((255, 255), (0, 0)):
        Image.fromarray(np.dstack([np.where(DISC, stroke, ground)] * 3 + [255 * DISC]).astype(np.uint8)).save(
            tmp_path / "a.png"
        )
        assert (read_mask(tmp_path / "a.png").array == 255 * DISC).all()
    many = np.arange(30, dtype=np.uint8).reshape(6, 5).repeat(4, 0).repeat(4, 1)[..., None]
    assert (read_mask(saved(tmp_path / "atlas.nii", many)).array == many).all()


@pytest.mark.parametrize("name", ["blurred.png", "lossy.jpg", "chances.nii", "scan.nii"])
def test_grey_masks_are_refused_with_their_values(tmp_path, name):
    cv2.imwrite(str(tmp_path / "blurred.png"), cv2.GaussianBlur(255 * DISC, (3, 3), 0))
    cv2.imwrite(str(tmp_path / "lossy.jpg"), 255 * DISC)
    saved(tmp_path / "chances.nii", DISC[..., None] * np.float32(0.5))
    saved(tmp_path / "scan.nii", VOLUME // 40)
    with pytest.raises(locum.InputError, match=r"is grey, not a mask: it has \d+ values \(0, "):
        read_mask(tmp_path / name)


def screen(text):
    """A speckled sector under a banner, with a diagnosis typed beside it and calipers in a corner."""
    frames = []
    for seed in range(3):
        sector = cv2.ellipse(np.zeros((300, 400), np.uint8), (200, 50), (220, 220), 0, 55, 125, 1, -1)
        frame = sector * np.random.default_rng(seed).integers(20, 200, sector.shape, np.uint8)
        frame[:24] = 90
        for place in ((8, 18), (5, 70), (5, 90), (275, 80), (20, 290)):
            cv2.putText(frame, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255)
        frames.append(frame)
    return np.stack(frames), sector > 0


@pytest.mark.parametrize("kind", ["clip", "photograph"])
def test_what_is_burned_in_around_a_sector_never_reaches_the_network(kind):
    plan = fixed_shape(shape=(1, 64, 64), kind=kind, modality="us")
    scans = [Scan(kind, screen(text)[0][... if kind == "clip" else 0]) for text in ("EFFUSION + 3cm", "normal")]
    ill, well = (preprocess(in_memory(scan), plan)[0] for scan in scans)
    assert (ill == well).all()
    sector, cleaned = screen("")[1], without_surround(scans[0], Sector())
    assert (cleaned.array == scans[0].array)[..., sector].mean() > 0.99
    assert (ill > ill.min()).mean() > 1.4 * sector.mean()


def test_a_picture_with_no_surround_is_left_alone():
    scan = Scan("photograph", RANDOM.integers(0, 256, (90, 120), np.uint8))
    assert without_surround(scan, Sector()) is scan
