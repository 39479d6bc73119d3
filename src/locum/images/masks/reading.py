"""Reading of a mask in any supported format."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import file_digest, sha256
from pathlib import Path

import numpy as np

from locum.errors import InputError
from locum.images.identify import first_bytes, is_dicom
from locum.images.masks.folders import read_folder, structure_files
from locum.images.masks.label_maps import read_label_map
from locum.images.masks.placement import Witnesses, place
from locum.images.masks.selection import Selection
from locum.images.masks.slicer import read_segments
from locum.images.scan import Scan
from locum.images.signature import content_digest
from locum.images.structures import Mask


def read_mask(
    path: Path,
    scan: Scan | None = None,
    others: Sequence[Scan] = (),
    witnesses: Witnesses = tuple,
    ignore: int | None = None,
) -> Mask:
    """Read a mask, and place it in the world space of `scan` if given. It may stay on a grid of its own.

    Args:
        path: The file or folder, with any `#structure=`.
        scan: The scan that the mask must fit.
        others: The case's other scans, any of which the mask may have been drawn on.
        witnesses: Reads further scans of the case, which may confirm a header that would otherwise be refused.
        ignore: The value that a label map has where nobody labelled it.
    """

    def placed(mask: Mask) -> Mask:
        return place(mask, scan, others, witnesses) if scan else mask

    try:
        selection = Selection.of(path)
        if mask := _read_dicom_mask(selection, [scan, *others] if scan else []):
            return placed(mask)  # It is on the grid of the scan that it was drawn on, which may be one of the others.
        if _is_folder_of_structures(selection.path):
            return read_folder(selection, scan, placed)
        return placed(read_segments(selection, scan) or _chosen_labels(selection, scan, ignore))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # pydicom parses lazily, so damage surfaces as any kind of exception.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise InputError(f"{path} cannot be read ({cause}). Export it again.") from error


def mask_digest(path: Path) -> str:
    """Give a checksum that changes whenever a mask or its names would. It needs no scan."""
    selection = Selection.of(path)
    if not _may_be_dicom(selection.path):
        try:
            mask = read_mask(path)
        except InputError:  # A picture that is mostly unlabelled can only be read with its study's ignore label.
            return sha256(path.name.encode() + selection.path.read_bytes()).hexdigest()
        members = {value: sorted(names) for value, names in mask.members.items()}
        return sha256(repr((content_digest(mask), mask.has_position, mask.names, members)).encode()).hexdigest()
    from locum.images.dicom.frames import files_under

    # Contours have no voxels without their scan, and hashing a folder's files is much faster than decoding them.
    has_names = _is_folder_of_structures(selection.path)
    if has_names:
        files = files_under(selection.path)
    else:
        from locum.images.masks.dicom_headers import find_mask

        if not (header := find_mask(selection)):
            return content_digest(read_mask(path))
        files = [header.file]
    digest = sha256(repr(selection.structures).encode())
    for file in files:
        with file.open("rb") as stream:
            digest.update(repr((file.name * has_names, file_digest(stream, "sha256").hexdigest())).encode())
    return digest.hexdigest()


def _read_dicom_mask(selection: Selection, scans: Sequence[Scan]) -> Mask | None:
    path = selection.path
    if not _may_be_dicom(path):
        return None
    from locum.images.masks.dicom_headers import drawn_on, find_mask, require_same_patient
    from locum.images.masks.rtstruct import read_rtstruct
    from locum.images.masks.seg import read_seg

    if _is_folder_of_structures(path) or not (header := find_mask(selection)):
        return None
    if scan := drawn_on(header, scans) if scans else None:
        require_same_patient(header, scan)
    return (read_seg if header.modality == "SEG" else read_rtstruct)(header, selection, scan)


def _may_be_dicom(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and is_dicom(first_bytes(path)))


def _is_folder_of_structures(path: Path) -> bool:
    """Say whether a path is a folder of images. A DICOM export may hold a stray picture, and is none."""
    if not path.is_dir() or not structure_files(path):
        return False
    from locum.images.dicom.frames import files_under

    return not any(is_dicom(first_bytes(file)) for file in files_under(path))


def _chosen_labels(selection: Selection, scan: Scan | None, ignore: int | None) -> Mask:
    """Read a plain label map, whose structures can only be chosen by their numbers."""
    mask = read_label_map(selection.as_scan, scan, ignore)
    if selection.structures in (None, "*"):
        return mask
    chosen, notices = selection.among([str(value) for value in np.unique(mask.array).tolist() if value])
    array = mask.array * np.isin(mask.array, list(map(int, chosen)))
    return replace(mask, array=array, notices=(*mask.notices, *notices))
