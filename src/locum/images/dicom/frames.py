"""What DICOM headers say of each frame, whether it has a file of its own or shares one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import UID

from locum.errors import InputError
from locum.images.limits import require_plausible

HEADERS_REMEMBERED = 20_000  # Many rows may choose their series from one folder.
SIEMENS_B_VALUE = 0x0019100C
SERIES_TAGS = (
    *("PatientID", "PatientAge", "PatientBirthDate", "PatientSex", "BodyPartExamined", "Modality"),
    *("StudyInstanceUID", "StudyDate", "StudyDescription"),
    *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "ProtocolName"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    file: Path
    number: int  # Within its file, from 0.
    tags: Mapping[str, str]  # `SERIES_TAGS`, as text.
    instance: int
    shape: tuple[int, int]
    position: np.ndarray | None  # LPS mm. None for a picture, which has no place in the patient.
    steps: np.ndarray | None  # In LPS mm: to the next row, and to the next column.
    thickness: float | None
    slope: float
    intercept: float
    image_type: tuple[str, ...]
    echo: int | None
    echo_time: float | None
    b_value: float | None
    moment: tuple[float, ...]  # Orders the frames that share a position.


def files_under(path: Path) -> list[Path]:
    """Without the hidden files that operating systems leave in folders."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def frames_of(file: Path) -> tuple[Frame, ...]:
    """None for a file that is not a DICOM image, such as an index, a report or a viewer."""
    status = file.stat()
    try:
        return _frames_of(file, status.st_size, status.st_mtime_ns)
    except InputError:
        raise
    except Exception as error:  # pydicom parses lazily, so damage surfaces as any kind of exception.
        raise InputError(f"{file} has a damaged header ({error}). Export it again.") from error


@lru_cache(HEADERS_REMEMBERED)
def _frames_of(file: Path, size: int, modified: int) -> tuple[Frame, ...]:
    with file.open("rb") as stream:
        start = stream.read(132)
    is_dicom = start[128:] == b"DICM" or (start[:2] in (b"\x08\x00", b"\x02\x00") and start[3:4] == b"\x00")
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True) if is_dicom else Dataset()
    if "Rows" not in header or "BitsAllocated" not in header:
        kind = UID(header.get("SOPClassUID") or getattr(header, "file_meta", {}).get("MediaStorageSOPClassUID", ""))
        if "Image Storage" in kind.name or (not kind and (start[128:] or size == 0) and file.suffix.lower() == ".dcm"):
            raise InputError(f"{file} is truncated: it ends before its pixels. Export it again.")
        return ()
    if header.get("Modality") in ("SEG", "RTDOSE"):
        return ()
    count = int(header.get("NumberOfFrames") or 1)
    require_plausible(file, (count, header.Rows, header.Columns), stored_bytes=8 * count)
    return tuple(_describe(file, header, count))


def _describe(file: Path, header: Dataset, count: int) -> Iterator[Frame]:
    tags = {name: str(header.get(name) or "").strip() for name in SERIES_TAGS}
    shared, own = header.get("SharedFunctionalGroupsSequence") or [], header.get("PerFrameFunctionalGroupsSequence")
    for number in range(count):
        tag = _Tags(header, [*([own[number]] if own else []), *shared])
        position = tag("ImagePositionPatient", "PlanePositionSequence")
        cosines = tag("ImageOrientationPatient", "PlaneOrientationSequence")
        spacing = tag("PixelSpacing", "PixelMeasuresSequence")
        is_placed = bool(position and cosines and spacing and (own or count == 1))
        echo = tag("EchoNumbers")
        yield Frame(
            file=file,
            number=number,
            tags=tags,
            instance=int(header.get("InstanceNumber") or 0),
            shape=(header.Rows, header.Columns),
            position=np.array(position, float) if is_placed else None,
            steps=np.reshape(np.array(cosines, float), (2, 3))[::-1] * np.array(spacing, float)[:, None]
            if is_placed
            else None,
            thickness=tag.number("SliceThickness", "PixelMeasuresSequence"),
            slope=tag.number("RescaleSlope", "PixelValueTransformationSequence") or 1.0,
            intercept=tag.number("RescaleIntercept", "PixelValueTransformationSequence") or 0.0,
            image_type=tuple(
                np.atleast_1d(tag("FrameType", "MRImageFrameTypeSequence") or tag("ImageType") or []).tolist()
            ),
            echo=int(echo) if isinstance(echo, int) else None,
            echo_time=tag.number("EffectiveEchoTime", "MREchoSequence") or tag.number("EchoTime"),
            b_value=tag.number("DiffusionBValue", "MRDiffusionSequence") or _siemens_b_value(header),
            moment=(
                tag.number("TemporalPositionIndex", "FrameContentSequence")
                or tag.number("TemporalPositionIdentifier")
                or 0,
                tag.number("NominalCardiacTriggerDelayTime", "CardiacSynchronizationSequence")
                or tag.number("TriggerTime")
                or 0,
                tag.number("AcquisitionNumber") or 0,
                float(str(tag("AcquisitionTime") or 0).replace(":", "")),
            ),
        )


@dataclass(frozen=True)
class _Tags:
    """Looks in a frame's own functional groups, then in the shared ones, then in the header."""

    header: Dataset
    groups: list[Dataset]

    def __call__(self, name: str, group: str = "") -> Any:
        items = (item for each in self.groups if group for item in each.get(group) or [])
        return next((item.get(name) for item in (*items, self.header) if item.get(name) not in (None, "")), None)

    def number(self, name: str, group: str = "") -> float | None:
        value = self(name, group)
        return None if value is None else float(value)


def _siemens_b_value(header: Dataset) -> float | None:
    value = header[SIEMENS_B_VALUE].value if SIEMENS_B_VALUE in header else None
    return (
        float(value)
        if isinstance(value, int | float) and "SIEMENS" in str(header.get("Manufacturer")).upper()
        else None
    )
