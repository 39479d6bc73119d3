"""Writing of a mask as a DICOM SEG that refers to its source images."""

from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes

from locum import __version__
from locum.files import atomic_write
from locum.images.scan import Scan

# DICOM requires these tags to be present, even if empty, but anonymisers remove them anyway.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
SHARED_GROUPS = ("PixelMeasuresSequence", "PlaneOrientationSequence")
SERIES_NUMBER = 9000  # High, so that viewers list it after the scanner's own series.


def write_segmentation(path: Path, classes: np.ndarray, names: Sequence[str], source: Scan) -> None:
    """Write a label map shaped like one channel of `source`. 0 is background, and `names` are classes 1, 2, ..."""
    headers = {frame.file: _header(frame.file) for frame in source.frames}
    for header in headers.values() if source.kind == "volume" else []:
        _complete_geometry(header, source)
    planes = classes.T if source.kind == "volume" else classes
    first = next(iter(headers.values()))
    if (count := int(first.get("NumberOfFrames") or 1)) > 1:
        if len(headers) > 1:
            raise ValueError("the series is spread over several multi-frame files")
        in_file_order = np.zeros((count, *planes.shape[1:]), np.uint8)
        in_file_order[[frame.number for frame in source.frames]] = planes
        planes = in_file_order
    algorithm = highdicom.AlgorithmIdentificationSequence("Locum", codes.cid7162.ArtificialIntelligence, __version__)
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "AUTOMATIC", algorithm)
        for number, name in enumerate(names, 1)
    ]
    segmentation = highdicom.seg.Segmentation(
        source_images=list(headers.values()),
        pixel_array=np.ascontiguousarray(planes),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=highdicom.UID(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="Locum",
        manufacturer_model_name="Locum",
        software_versions=__version__,
        device_serial_number="none",
        series_description="Locum mask, for research only",
        omit_empty_frames=False,
    )
    with atomic_write(path) as partial:
        segmentation.save_as(partial)


def _header(file: Path) -> pydicom.Dataset:
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    header.decode()
    header.SpecificCharacterSet = "ISO_IR 192"  # UTF-8, whatever the scanner's was.
    for name in MAY_BE_EMPTY:
        header.setdefault(name, "")
    return header


def _complete_geometry(header: pydicom.Dataset, source: Scan) -> None:
    """Copy the geometry tags to where highdicom looks, and add those that a SEG requires but an image may lack."""
    if not header.get("FrameOfReferenceUID"):
        header.FrameOfReferenceUID = pydicom.uid.generate_uid(entropy_srcs=[header.SeriesInstanceUID])
    measures = header
    if per_frame := header.get("PerFrameFunctionalGroupsSequence"):
        header.SharedFunctionalGroupsSequence = header.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()]
        shared, own = header.SharedFunctionalGroupsSequence[0], per_frame[source.frames[0].number]
        shared.update({own[name].tag: own[name] for name in SHARED_GROUPS if name in own})
        [measures] = shared.PixelMeasuresSequence
    measures.SliceThickness = measures.get("SliceThickness") or f"{np.linalg.norm(source.affine[:3, 2]):.6g}"
