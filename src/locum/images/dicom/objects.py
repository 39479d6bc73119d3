"""Naming of the DICOM objects that are not scans."""

from pathlib import Path

import pydicom
from pydicom import Dataset
from pydicom.uid import UID

from locum.images.identify import NAME_THE_SCAN, first_bytes, is_dicom

AS_MASK = "Give it as a mask. As the scan, name the series that it was drawn on."
# A part of the SOP class's name, the usual Modality, what the object is, and the remedy.
OBJECTS = (
    ("Surface Segmentation", "", "a DICOM surface mesh", NAME_THE_SCAN),
    ("Segmentation Storage", "SEG", "a mask (DICOM SEG)", AS_MASK),
    ("Structure Set", "RTSTRUCT", "a mask (RTSTRUCT, an RT structure set)", AS_MASK),
    ("RT Dose", "RTDOSE", "an RT dose (RTDOSE)", NAME_THE_SCAN),
    ("Plan Storage", "RTPLAN", "an RT plan (RTPLAN)", NAME_THE_SCAN),
    (" SR Storage", "SR", "a structured report (DICOM SR)", NAME_THE_SCAN),
    ("Encapsulated PDF", "", "a PDF document in DICOM", NAME_THE_SCAN),
    ("Waveform", "ECG", "a waveform, such as an ECG", NAME_THE_SCAN),
    ("Presentation State", "PR", "a viewer's presentation state", NAME_THE_SCAN),
    ("Spectroscopy", "", "an MR spectrum", NAME_THE_SCAN),
    ("Directory Storage", "", "a DICOMDIR index", "Name the folder that holds the images."),
)


def sop_class(header: Dataset) -> UID:
    return UID(header.get("SOPClassUID") or getattr(header, "file_meta", {}).get("MediaStorageSOPClassUID", ""))


def known_object(header: Dataset) -> tuple[str, str] | None:
    """Say what a header is, and give the remedy, if it is one of the usual objects that are not scans."""
    name, modality = sop_class(header).name, header.get("Modality")
    # A screenshot of a report or a plan keeps their Modality, but one of a mask or a dose is never a scan.
    modality = modality if modality in ("SEG", "RTDOSE") or "Rows" not in header else None
    by_class = ((what, remedy) for part, _, what, remedy in OBJECTS if part in name)
    by_modality = ((what, remedy) for _, usual, what, remedy in OBJECTS if usual and usual == modality)
    return next(by_class, None) or next(by_modality, None)


def describe_object(file: Path) -> tuple[str, str] | None:
    """Say what a file with no DICOM image is, and give the remedy. Give None if it is not DICOM."""
    if not is_dicom(first_bytes(file)):
        return None
    header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    name = sop_class(header).name.removesuffix(" Storage")
    return known_object(header) or (f"DICOM with no pixels ({name or 'of no stated class'})", NAME_THE_SCAN)
