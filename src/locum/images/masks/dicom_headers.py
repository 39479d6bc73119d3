"""Finds DICOM SEG and RTSTRUCT files, and which scans they were drawn on."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import pydicom
from pydicom import Dataset

from locum.errors import InputError, quoted_list
from locum.images.dicom.frames import files_under
from locum.images.identify import first_bytes, is_dicom
from locum.images.masks.selection import Selection
from locum.images.scan import Scan

MODALITIES = ("SEG", "RTSTRUCT")
MODALITY_TAG, LAST_HEADER_TAG = 0x00080060, 0x30060020  # Contours and per-frame groups come after the last.
MAX_LABEL_BYTES, MAX_DESCRIPTION = 64, 1024


@dataclass(frozen=True)
class MaskHeader:
    """What a SEG or RTSTRUCT says about where it belongs."""

    file: Path
    modality: str
    patient: str
    study: str
    keys: dict[str, str]  # What selects it in `folder#key=value`.
    series: frozenset[str]  # Those that it refers to.
    frames: frozenset[str]  # Its frames of reference.

    def refers_to(self, scan: Scan) -> bool:
        return scan.tag("SeriesInstanceUID") in self.series


def mask_header(file: Path) -> MaskHeader | None:
    """Read the start of a file, and give None unless it is a SEG or an RTSTRUCT."""
    try:
        if is_dicom(first_bytes(file)) and _read_until(file, MODALITY_TAG).get("Modality") in MODALITIES:
            return _parsed(file, _read_until(file, LAST_HEADER_TAG))
    except Exception as error:  # pydicom parses lazily, so damage surfaces as any kind of exception.
        raise InputError(f"{file} has a damaged header ({error}). Export it again.") from error
    return None


def _parsed(file: Path, header: Dataset) -> MaskHeader:
    frames = list(header.get("ReferencedFrameOfReferenceSequence") or [])
    series = _items([header], "ReferencedSeriesSequence")
    series += _items(_items(frames, "RTReferencedStudySequence"), "RTReferencedSeriesSequence")
    tags = {"series": "SeriesNumber", "description": "SeriesDescription", "uid": "SeriesInstanceUID"}
    return MaskHeader(
        file=file,
        modality=header.Modality,
        patient=text(header, "PatientID"),
        study=text(header, "StudyInstanceUID"),
        keys={key: text(header, name) for key, name in tags.items()},
        series=frozenset(text(each, "SeriesInstanceUID") for each in series) - {""},
        frames=frozenset(text(each, "FrameOfReferenceUID") for each in (header, *frames)) - {""},
    )


def find_mask(selection: Selection) -> MaskHeader | None:
    """Give the SEG or RTSTRUCT that a path names, or the only one in its folder, or None if there is none."""
    found = [header for file in files_under(selection.path) if (header := mask_header(file))]
    if not selection.path.is_dir() and found:
        selection.require_no_choice()
    wanted = selection.choice.items()
    found = [each for each in found if all(each.keys.get(key, "").casefold() == to.casefold() for key, to in wanted)]
    if len(found) > 1:
        names = quoted_list(each.file.relative_to(selection.path).as_posix() for each in found)
        raise InputError(f"{selection.path} holds {len(found)} SEG or RTSTRUCT files: {names}. Name one of them.")
    return found[0] if found else None


def drawn_on(header: MaskHeader, scans: Sequence[Scan]) -> Scan:
    """Choose the scan that the file refers to, or else one in its frame of reference, or else the first."""
    alike = [scan for scan in scans if scan.kind == scans[0].kind]
    return min(alike, key=lambda scan: (not header.refers_to(scan), _is_elsewhere(header, scan)))


def require_same_patient(header: MaskHeader, scan: Scan) -> None:
    """Refuse another patient's file. Shared UIDs outweigh the ids, which an anonymiser may have changed in one."""
    patient = scan.tag("PatientID")
    is_linked = header.refers_to(scan) or scan.tag("FrameOfReferenceUID") in header.frames
    if patient and header.patient and patient.casefold() != header.patient.casefold() and not is_linked:
        raise InputError(
            f"the mask's PatientID is '{header.patient}', and the scan's is '{patient}'. Correct the paths."
        )


def text(dataset: Dataset, name: str) -> str:
    """Give a tag as text. pydicom splits it at a backslash, which some programs allow in names."""
    value = dataset.get(name)
    parts = value if isinstance(value, pydicom.multival.MultiValue) else [] if value is None else [value]
    return "\\".join(map(str, parts)).strip()


def short_label(name: str) -> str:
    """Fit a name to DICOM's labels, which have 64 bytes and no line break or backslash. Long names stay distinct."""
    label = re.sub(r"[\x00-\x1f\x7f\\]+", " ", name).strip().encode(errors="replace") or b"unnamed"
    if len(label) <= MAX_LABEL_BYTES:
        return label.decode()
    return f"{label[: MAX_LABEL_BYTES - 7].decode(errors='ignore')}~{sha256(label).hexdigest()[:6]}"


def long_description(name: str) -> str | None:
    """Give the description that keeps a name whole, if its label cannot."""
    description = re.sub(r"[\x00-\x09\x0b\x0e-\x1f\x7f]+", " ", name).strip()
    return description if short_label(name) != name and len(description.encode()) <= MAX_DESCRIPTION else None


def full_name(label: str, description: str) -> str:
    """Give a structure's name: its description if the label is only a shortened form of that, or else the label."""
    return description if description and short_label(description) == label else label


def _is_elsewhere(header: MaskHeader, scan: Scan) -> bool:
    frame = scan.tag("FrameOfReferenceUID")
    return bool(frame and header.frames and frame not in header.frames)


def _read_until(file: Path, last: int) -> Dataset:
    with file.open("rb") as stream:
        return pydicom.filereader.read_partial(stream, lambda tag, *_: tag > last, force=True)


def _items(datasets: Iterable[Dataset], sequence: str) -> list[Dataset]:
    return [item for dataset in datasets for item in dataset.get(sequence) or []]
