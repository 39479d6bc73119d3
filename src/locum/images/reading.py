"""Reads volumes, clips and photographs."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import cv2
import nibabel
import numpy as np

from locum.errors import InputError
from locum.images.scan import Scan

MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def read(path: str | PathLike[str]) -> Scan:
    """Reads a NIfTI, NRRD or MHA volume, an MP4, AVI or MOV clip, or a PNG, JPEG, BMP or TIFF photograph."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Correct the path; in a table it is relative to the table.")
    reader = next((reader for ending, reader in READERS.items() if path.name.lower().endswith(ending)), None)
    if reader is None or path.is_dir():
        raise InputError(f"{path} is not a kind of file that Locum reads. Convert it to one of {' '.join(READERS)}.")
    try:
        return reader(path)
    except InputError:
        raise
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(f"{path} cannot be read ({cause}). Export it again.") from error


def read_usable(path: Path) -> Scan:
    """Reads a scan, and refuses one that would give a network nothing, or nonsense."""
    scan = read(path)
    if not np.isfinite(scan.array).all():
        raise InputError(f"{path} holds NaN or infinite values. Replace them, or empty this cell.")
    if scan.array.min() == scan.array.max():
        raise InputError(f"{path} is blank: every pixel is {scan.array.flat[0]}. Export it again, or empty this cell.")
    return scan


def _volume(path: Path, array: np.ndarray, affine: np.ndarray) -> Scan:
    if array.ndim < 2 or any(side > 1 for side in array.shape[3:]) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{path} is not one grey volume: its shape is {array.shape}. Save each volume in its own file."
        )
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{path} has no valid voxel size and orientation in its header. Export it again.")
    return Scan("volume", array.reshape((*array.shape, 1)[:3]), affine)


def _read_nifti(path: Path) -> Scan:
    image = nibabel.load(path, mmap=False)
    assert isinstance(image, nibabel.Nifti1Image)
    scale = MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    return _volume(path, np.asarray(image.dataobj), np.diag([scale, scale, scale, 1]) @ image.affine)


def _read_itk(path: Path) -> Scan:
    import SimpleITK

    image = SimpleITK.ReadImage(str(path))
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
        raise InputError(f"{path} is not one grey volume. Save each volume in its own file, and a 2D image as PNG.")
    to_lps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine = np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(to_lps, image.GetOrigin())
    return _volume(path, SimpleITK.GetArrayFromImage(image).T, affine)


def _read_clip(path: Path) -> Scan:
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    frames = []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    video.release()
    if not frames:
        raise ValueError("no frame could be decoded")
    return Scan("clip", _grey_or_rgb(np.stack(frames)))


def _read_photograph(path: Path) -> Scan:
    if path.suffix.lower() in (".tif", ".tiff") and cv2.imcount(str(path)) > 1:
        raise InputError(f"{path} has several pages. Save a volume as NIfTI, or a clip as MP4.")
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError("it is not a whole image")
    return Scan("photograph", _grey_or_rgb(pixels))


def _grey_or_rgb(bgr: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(bgr[..., 0] if (bgr == bgr[..., :1]).all() else bgr[..., ::-1])


READERS: dict[str, Callable[[Path], Scan]] = {
    **dict.fromkeys([".nii", ".nii.gz"], _read_nifti),
    **dict.fromkeys([".nrrd", ".mha"], _read_itk),
    **dict.fromkeys([".mp4", ".avi", ".mov"], _read_clip),
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"], _read_photograph),
}
