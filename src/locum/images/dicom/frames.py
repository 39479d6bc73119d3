"""Per-frame metadata from DICOM headers, for both single-frame and multi-frame files."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from locum.errors import InputError
from locum.images.dicom.acquisition import Acquisition, b_value
from locum.images.dicom.objects import known_object, sop_class
from locum.images.dicom.placement import is_spect, patient_geometry, pixel_size, spect_slice_spacing
from locum.images.dicom.suv import suv_factor
from locum.images.dicom.tags import FrameTags, as_list
from locum.images.dicom.values import ValueTransform, map_unit
from locum.images.identify import first_bytes, is_dicom
from locum.images.limits import require_plausible

HEADER_CACHE_SIZE = 20_000  # Many table rows may select their series from the same folder.
VIEW_VECTORS = {"window": "EnergyWindowVector", "detector": "DetectorVector"}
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
    pixel_size: tuple[float, float]  # Between rows and between columns: in mm if `in_mm`, or else only a ratio.
    in_mm: bool
    spect_spacing: float | None  # Between the slices of a reconstructed SPECT, or 0 if unknown. None for all else.
    transform: ValueTransform
    suv_factor: float | None
    image_type: tuple[str, ...]
    echo: int | None
    echo_time: float | None
    b_value: float | None
    view: Mapping[str, str]  # A nuclear medicine frame's energy window and detector, as keys to choose it by.
    acquisition: Acquisition
    unpacked: object = None  # Keeps the temporary folder of a frame from an archive.


def group_by(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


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
    head = first_bytes(file)
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True) if is_dicom(head) else Dataset()
    if known_object(header):
        return ()
    if "Rows" not in header or "BitsAllocated" not in header:
        is_cut_short = not sop_class(header) and (head[128:] or size == 0) and file.suffix.lower() == ".dcm"
        if "Image Storage" in sop_class(header).name or is_cut_short:
            raise InputError(f"{file} is truncated, or was saved without its pixels. Export it again.")
        return ()
    count = int(header.get("NumberOfFrames") or 1)
    require_plausible(file, (count, header.Rows, header.Columns), stored_bytes=8 * count)
    return tuple(_parse_frames(file, header, count))


def _parse_frames(file: Path, header: Dataset, count: int) -> Iterator[Frame]:
    tags = {name: str(header.get(name) or "").strip() for name in SERIES_TAGS}
    to_suv = suv_factor(header) if tags["Units"] else None
    for number in range(count):
        tag = FrameTags(header, number)
        position, steps = patient_geometry(tag, count) or (None, None)
        size, in_mm = pixel_size(tag)
        # A PET's factor to SUV is for its rescaled values, so a map must not convert them as well.
        transform = ValueTransform.of(tag, is_placed=position is not None, uses_map=not to_suv)
        echo, thickness = tag("EchoNumbers"), tag.hint("SliceThickness", "PixelMeasuresSequence")
        image_type = as_list(tag("FrameType", "MRImageFrameTypeSequence") or tag("ImageType"))
        yield Frame(
            file=file,
            number=number,
            tags=tags,
            instance=int(tag.hint("InstanceNumber")),
            shape=(header.Rows, header.Columns),
            position=position,
            steps=steps,
            thickness=abs(thickness) or None,
            pixel_size=size,
            in_mm=in_mm,
            spect_spacing=spect_slice_spacing(tag) if is_spect(tag) else None,
            transform=transform,
            suv_factor=1.0 if "suvbw" in map_unit(transform.maps) else to_suv,
            image_type=(*image_type, *as_list(tag("ComplexImageComponent", "MRImageFrameTypeSequence"))),
            echo=int(echo) if isinstance(echo, int) else None,
            echo_time=tag.hint("EffectiveEchoTime", "MREchoSequence") or tag.hint("EchoTime"),
            b_value=b_value(tag),
            view={key: str(value) for key, name in VIEW_VECTORS.items() if (value := tag.vector(name))},
            acquisition=Acquisition.of(tag),
        )
