"""Reading of a scan in any supported format."""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np

from locum.errors import InputError, InputWarning
from locum.images.choices import Choice, split_choice
from locum.images.pictures import read_clip, read_photograph
from locum.images.scan import Scan
from locum.images.volumes import read_itk, read_nifti

READERS: dict[str, Callable[[Path, Choice], Scan]] = {
    **dict.fromkeys([".nii", ".nii.gz"], read_nifti),
    **dict.fromkeys([".nrrd", ".nhdr", ".mha", ".mhd"], read_itk),
    **dict.fromkeys([".mp4", ".avi", ".mov"], read_clip),
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"], read_photograph),
}


def read(path: str | PathLike[str]) -> Scan:
    """Read a DICOM file or folder, a NIfTI, NRRD or MHA volume, a video clip, or a photograph.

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
        name = "" if path.is_dir() else path.name.lower()
        return next((reader for ending, reader in READERS.items() if name.endswith(ending)), _read_dicom)(path, choice)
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


def _read_dicom(path: Path, choice: Choice) -> Scan:
    from locum.images.dicom.series import read_series

    if (scan := read_series(path, choice)) is None:
        raise InputError(f"{path} holds no DICOM image. Name a DICOM file or folder, or one of {' '.join(READERS)}.")
    return scan
