"""Writing of a mask as a DICOM RTSTRUCT, with contours on the planes of its source images."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, uid

from locum import __version__
from locum.files import atomic_write
from locum.images.dicom.sources import MAY_BE_EMPTY, SERIES_DESCRIPTION, SERIES_NUMBER, UTF_8, Sources
from locum.images.masks.contours import trace
from locum.images.masks.dicom_headers import long_description, short_label
from locum.images.overlays import structure_colour
from locum.images.scan import Scan
from locum.images.structures import Crop, Mask

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # The one that planning systems expect in a reference to a study.
CONTOUR_DATA = 0x30060050
COPIED_IF_PRESENT = ("StudyDescription", "IssuerOfPatientID", "PatientIdentityRemoved", "DeidentificationMethod")


def write_structure_set(path: Path, mask: Mask, scan: Scan, sources: Sources | None = None) -> None:
    """Write a named mask on the grid of the volume `scan`. Its contours hold exactly the centres of its voxels."""
    sources, now = sources or Sources.of(scan), datetime.now()
    header, frame = sources.header, sources.header.FrameOfReferenceUID
    series = _item(
        SeriesInstanceUID=header.SeriesInstanceUID,
        ContourImageSequence=[each.reference(Dataset()) for each in sources.slices],
    )
    study = _item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset = _item(
        SpecificCharacterSet=UTF_8,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID=header.StudyInstanceUID,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        SeriesNumber=SERIES_NUMBER + 1,
        SeriesDescription=SERIES_DESCRIPTION,
        OperatorsName="",
        InstanceNumber=1,
        Manufacturer="Locum",
        ManufacturerModelName="Locum",
        SoftwareVersions=__version__,
        FrameOfReferenceUID=frame,
        PositionReferenceIndicator="",
        StructureSetLabel="Locum research",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    dataset.update({header[name].tag: header[name] for name in (*MAY_BE_EMPTY, *COPIED_IF_PRESENT) if name in header})
    for number, (name, crop) in enumerate(mask.crops(), 1):
        roi = _item(ROINumber=number, ReferencedFrameOfReferenceUID=frame, ROIName=short_label(name))
        roi.ROIGenerationAlgorithm = "AUTOMATIC"
        if description := long_description(name):
            roi.ROIDescription = description
        drawn = _item(ReferencedROINumber=number, ROIDisplayColor=list(structure_colour(number - 1)))
        if contours := list(_contours(crop, sources)):
            drawn.ContourSequence = contours
        dataset.StructureSetROISequence.append(roi)
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
        )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # With explicit VR, a contour ends at 64 kB.
    with atomic_write(path) as partial:
        dataset.save_as(partial, enforce_file_format=True)


def _contours(crop: Crop, sources: Sources) -> Iterator[Dataset]:
    for source in (each for each in sources.slices if crop.box[2].start <= each.index < crop.box[2].stop):
        frame = source.frame
        assert frame.position is not None and frame.steps is not None
        for polygon in trace(crop.inside[..., source.index - crop.corner[2]]):
            points = frame.position + (polygon + crop.corner[:2]) @ frame.steps[::-1]
            contour = _item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points))
            contour.ContourImageSequence = [source.reference(Dataset())]
            # As bytes, since pydicom would check each number by itself. Implicit VR does not record the difference.
            data = "\\".join(map(repr, np.round(points, 4).ravel().tolist())).encode()
            contour.add(DataElement(CONTOUR_DATA, "OB", data + b" " * (len(data) % 2)))
            yield contour


def _item(**tags: Any) -> Dataset:
    dataset = Dataset()
    for name, value in tags.items():
        setattr(dataset, name, value)
    return dataset
