"""Reading of a scan in any supported format."""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np

from locum.errors import InputError, InputWarning
from locum.images.archives import read_archive
from locum.images.choices import Choice, choose, split_choice
from locum.images.identify import LFS_POINTER, count_endings, describe_file, first_bytes, has_dicom_preamble, is_dicom
from locum.images.pictures import is_picture, read_clip, read_picture
from locum.images.scan import Scan
from locum.images.tiff import read_tiff
from locum.images.volumes import read_itk, read_nibabel

Reader = Callable[[Path, Choice], Scan]


def _read_archive(path: Path, choice: Choice) -> Scan:
    return read_archive(path, lambda root: _read_unpacked(root, choice))


READERS: dict[str, Reader] = {
    **dict.fromkeys([".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz", ".mgz", ".mgh"], read_nibabel),
    **dict.fromkeys([".nrrd", ".nhdr", ".mha", ".mhd"], read_itk),
    **dict.fromkeys([".mp4", ".avi", ".mov", ".m4v", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg"], read_clip),
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".jp2", ".ppm", ".pgm"], read_picture),
    **dict.fromkeys([".tif", ".tiff"], read_tiff),
    **dict.fromkeys([".zip", ".gz"], _read_archive),
}


def read(path: str | PathLike[str]) -> Scan:
    """Read a DICOM file or folder, a volume such as NIfTI or NRRD, a video clip, a picture, or a ZIP file of one.

    Args:
        path: The file or folder. If it holds several scans, select one as in `read("export#series=5&echo=2")`.

    Returns:
        The scan. Any assumption or correction is listed in its `notices`, and issued as an `InputWarning`.
    """
    scan = read_scan(Path(path))
    for notice in scan.notices:
        warnings.warn(f"{path}: {notice}.", InputWarning, stacklevel=2)
    return scan


def read_scan(path: Path) -> Scan:
    try:
        path, choice = split_choice(path)
        if not path.exists():
            raise InputError(f"{path} does not exist. Correct the path; in a table it is relative to the table.")
        return _reader(path)(path, choice)
    except InputError:
        raise
    except Exception as error:  # Each decoder has its own exceptions for a damaged file.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise InputError(f"{path} cannot be read ({cause}). Export it again.") from error


def read_checked_scan(path: Path) -> Scan:
    """Read a scan, and reject it if it is blank or has NaN or infinite values."""
    scan = read_scan(path)
    if not np.isfinite(scan.array).all():
        raise InputError(f"{path} holds NaN or infinite values. Replace them, or empty this cell.")
    if scan.array.min() == scan.array.max():
        raise InputError(f"{path} is blank: every pixel is {scan.array.flat[0]}. Export it again, or empty this cell.")
    return scan


def _reader(path: Path) -> Reader:
    """Choose a reader by a file's ending or, without a known one, by its content. DICOM may have any ending."""
    if path.is_dir() or has_dicom_preamble(head := first_bytes(path)):
        return _read_dicom
    reader = _reader_by_ending(path)
    if head.startswith(LFS_POINTER) or not head:
        return _refuse
    if is_dicom(head) and (not reader or (path.suffix.lower() == ".img" and not _has_hdr(path))):
        return _read_dicom
    return reader or (read_picture if is_picture(path) else _refuse)


def _reader_by_ending(path: Path) -> Reader | None:
    return next((reader for ending, reader in READERS.items() if path.name.lower().endswith(ending)), None)


def _has_hdr(path: Path) -> bool:
    return any(path.with_suffix(ending).exists() for ending in (".hdr", ".HDR"))


def _read_dicom(path: Path, choice: Choice) -> Scan:
    from locum.images.dicom.series import read_series

    return read_series(path, choice) or _refuse(path, choice)


def _read_unpacked(root: Path, choice: Choice) -> Scan:
    """Read an archive's DICOM or, with none, its only scan or the one that `#file=` names."""
    from locum.images.dicom.frames import files_under
    from locum.images.dicom.series import read_series

    if root.is_dir():
        if "file" not in choice and (scan := read_series(root, choice)):
            return scan
        files = [file for file in files_under(root) if _reader_by_ending(file) not in (None, _read_archive)]
        files = [file for file in files if not file.name.lower().endswith((".img", ".img.gz"))]  # The .hdr is enough.
        if not files:
            return _refuse(root, choice)
        options = [{"file": file.relative_to(root).as_posix()} for file in files]
        root = files[choose(root, options, {key: value for key, value in choice.items() if key == "file"})]
    reader = _reader(root)
    rest = {key: value for key, value in choice.items() if key != "file"}
    return (_refuse if reader is _read_archive else reader)(root, rest)


def _refuse(path: Path, choice: Choice) -> Scan:
    """Raise an error that says what is at a path that holds no scan."""
    from locum.images.dicom.frames import files_under
    from locum.images.dicom.objects import describe_object

    files = files_under(path)
    found = [each for file in files if (each := describe_object(file))]
    if path.is_file() and (described := found[0] if found else describe_file(path)):
        raise InputError(f"{path} is {described[0]}. {described[1]}")
    if found:
        kinds = "; ".join(dict.fromkeys(what for what, _ in found))
        raise InputError(f"{path} holds no DICOM image, only {kinds}. {found[0][1]}")
    if path.is_dir() and (counts := count_endings(files, READERS)):
        raise InputError(f"{path} holds no DICOM image, but {counts}. Name one file, which holds the whole scan.")
    raise InputError(f"{path} holds no DICOM image. Name a DICOM file or folder, or one of {' '.join(READERS)}.")
