"""Per-frame metadata from DICOM headers, for both single-frame and multi-frame files."""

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
from locum.images.dicom.suv import suv_factor
from locum.images.limits import require_plausible

HEADER_CACHE_SIZE = 20_000  # Many table rows may select their series from the same folder.
SIEMENS_B_VALUE = 0x0019100C
SERIES_TAGS = (
    *("PatientID", "PatientAge", "PatientBirthDate", "PatientSex", "BodyPartExamined", "Modality", "Units"),
    *("StudyInstanceUID", "StudyDate", "StudyDescription", "FrameOfReferenceUID"),
    *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "ProtocolName"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    file: Path
    number: int  # The frame's index in its file, from 0.
    tags: Mapping[str, str]  # `SERIES_TAGS`, as text.
    instance: int
    shape: tuple[int, int]
    position: np.ndarray | None  # In LPS mm. None for a 2D image with no patient coordinates.
    steps: np.ndarray | None  # 2 × 3, in LPS mm: the vectors to the next row and to the next column.
    thickness: float | None
    slope: float
    intercept: float
    suv_factor: float | None
    image_type: tuple[str, ...]
    echo: int | None
    echo_time: float | None
    b_value: float | None
    time_key: tuple[float, ...]  # Sorts the frames at one position by time.


def files_under(path: Path) -> list[Path]:
    """List the files at or under `path`, without the hidden ones that operating systems leave in folders."""
    if not path.is_dir():
        return [path]
    found = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def frames_of(file: Path) -> tuple[Frame, ...]:
    """Return a file's frames. A file that is not a DICOM image (an index, a report or a viewer) has none."""
    status = file.stat()
    try:
        return _cached_frames(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except InputError:
        raise
    except Exception as error:  # pydicom parses lazily, so damage surfaces as any kind of exception.
        raise InputError(f"{file} has a damaged header ({error}). Export it again.") from error


@lru_cache(HEADER_CACHE_SIZE)
def _cached_frames(file: Path, size: int, modified: int, changed: int) -> tuple[Frame, ...]:
    with file.open("rb") as stream:
        preamble = stream.read(132)
    is_dicom = preamble[128:] == b"DICM" or (preamble[:2] in (b"\x08\x00", b"\x02\x00") and preamble[3:4] == b"\x00")
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True) if is_dicom else Dataset()
    if "Rows" not in header or "BitsAllocated" not in header:
        file_meta = getattr(header, "file_meta", {})
        sop_class = UID(header.get("SOPClassUID") or file_meta.get("MediaStorageSOPClassUID", ""))
        is_cut_short = not sop_class and (preamble[128:] or size == 0) and file.suffix.lower() == ".dcm"
        if "Image Storage" in sop_class.name or is_cut_short:
            raise InputError(f"{file} is truncated: it ends before its pixels. Export it again.")
        return ()
    if header.get("Modality") in ("SEG", "RTDOSE"):
        return ()
    count = int(header.get("NumberOfFrames") or 1)
    require_plausible(file, (count, header.Rows, header.Columns), stored_bytes=8 * count)
    return tuple(_parse_frames(file, header, count))


def _parse_frames(file: Path, header: Dataset, count: int) -> Iterator[Frame]:
    tags = {name: str(header.get(name) or "").strip() for name in SERIES_TAGS}
    shared = header.get("SharedFunctionalGroupsSequence") or []
    per_frame = header.get("PerFrameFunctionalGroupsSequence")
    for number in range(count):
        tag = _TagLookup(header, [*([per_frame[number]] if per_frame else []), *shared])
        position = tag("ImagePositionPatient", "PlanePositionSequence")
        cosines = tag("ImageOrientationPatient", "PlaneOrientationSequence")
        spacing = tag("PixelSpacing", "PixelMeasuresSequence")
        has_geometry = bool(position and cosines and spacing and (per_frame or count == 1))
        echo = tag("EchoNumbers")
        yield Frame(
            file=file,
            number=number,
            tags=tags,
            instance=int(header.get("InstanceNumber") or 0),
            shape=(header.Rows, header.Columns),
            position=np.array(position, float) if has_geometry else None,
            steps=np.reshape(np.array(cosines, float), (2, 3))[::-1] * np.array(spacing, float)[:, None]
            if has_geometry
            else None,
            thickness=tag.number("SliceThickness", "PixelMeasuresSequence"),
            slope=tag.number("RescaleSlope", "PixelValueTransformationSequence") or 1.0,
            intercept=tag.number("RescaleIntercept", "PixelValueTransformationSequence") or 0.0,
            suv_factor=suv_factor(header) if tags["Units"] else None,
            image_type=tuple(
                np.atleast_1d(tag("FrameType", "MRImageFrameTypeSequence") or tag("ImageType") or []).tolist()
            ),
            echo=int(echo) if isinstance(echo, int) else None,
            echo_time=tag.number("EffectiveEchoTime", "MREchoSequence") or tag.number("EchoTime"),
            b_value=tag.number("DiffusionBValue", "MRDiffusionSequence") or _siemens_b_value(header),
            time_key=(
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
class _TagLookup:
    """A tag lookup that tries the frame's own functional groups, then the shared ones, then the header."""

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
    if isinstance(value, int | float) and "SIEMENS" in str(header.get("Manufacturer")).upper():
        return float(value)
    return None
