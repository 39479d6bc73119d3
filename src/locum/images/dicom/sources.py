"""The source images of a DICOM SEG or an RTSTRUCT: their patient and study, and a reference to each slice."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine
from pydicom import Dataset

from locum.images.dicom.frames import Frame
from locum.images.scan import LPS_TO_RAS, Scan

# DICOM requires these tags to be present, even if empty, but anonymisers remove them anyway.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
UTF_8 = "ISO_IR 192"
SERIES_NUMBER = 9000  # High, so that viewers list it after the scanner's own series.
SERIES_DESCRIPTION = "Locum mask, for research only"
SOP_INSTANCE_UID = 0x00080018


@dataclass(frozen=True, eq=False)
class SourceSlice:
    index: int  # The scan's slice that lies on it.
    frame: Frame
    sop_class: str
    sop_instance: str
    is_multiframe: bool

    def reference(self, item: Dataset) -> Dataset:
        """Make a sequence's item refer to this slice."""
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = self.sop_class, self.sop_instance
        if self.is_multiframe:
            item.ReferencedFrameNumber = self.frame.number + 1
        return item


@dataclass(frozen=True, eq=False)
class Sources:
    """What a file that is derived from a DICOM scan needs to know of it."""

    header: Dataset  # The first image's, completed and in UTF-8.
    slices: list[SourceSlice]

    @classmethod
    def of(cls, scan: Scan) -> "Sources":
        header = pydicom.dcmread(scan.frames[0].file, stop_before_pixels=True, force=True)
        is_multiframe = "PerFrameFunctionalGroupsSequence" in header or int(header.get("NumberOfFrames") or 1) > 1
        header.pop("PerFrameFunctionalGroupsSequence", None)
        header.remove_private_tags()
        header.decode()
        header.SpecificCharacterSet = UTF_8
        for name in MAY_BE_EMPTY:
            header.setdefault(name, "")
        if scan.kind == "volume" and not header.get("FrameOfReferenceUID"):
            header.FrameOfReferenceUID = pydicom.uid.generate_uid(entropy_srcs=[header.SeriesInstanceUID])
        uids = {file: _uids(file) for file in {frame.file for frame in scan.frames}}
        return cls(header, [SourceSlice(at, frame, *uids[frame.file], is_multiframe) for at, frame in _slices(scan)])


def _slices(scan: Scan) -> list[tuple[int, Frame]]:
    """Give each source frame once, with the slice nearest to it. A resampled series has more slices than frames."""
    if scan.kind != "volume":
        return [(0, scan.frames[0])]
    if not scan.has_position:
        raise ValueError("the scan states no position")
    frames = list(dict.fromkeys(scan.frames))
    index = apply_affine(np.linalg.inv(scan.affine) @ LPS_TO_RAS, [frame.position for frame in frames])
    return list(zip(index[:, 2].round().clip(0, scan.shape[2] - 1).astype(int).tolist(), frames, strict=True))


def _uids(file: Path) -> tuple[str, str]:
    with file.open("rb") as stream:
        start = pydicom.filereader.read_partial(stream, lambda tag, *_: tag > SOP_INSTANCE_UID, force=True)
    return start.SOPClassUID, start.SOPInstanceUID
