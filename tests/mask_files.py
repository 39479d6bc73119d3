"""Writes mask files as other programs do, for tests."""

import highdicom
import numpy as np
from dicom_files import export, slices
from nibabel.affines import apply_affine, from_matvec
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.codedict import codes

import locum
from locum.images.structures import Mask

SHAPE = (30, 26, 12)
GRID = from_matvec(np.diag([-1.0, -1.0, 3.0]), (14, 12, -15))
FRAME, SERIES = "1.2.3.9", "1.2.3.1"


def noise(shape=SHAPE):
    return np.random.default_rng(0).integers(0, 1000, shape).astype(np.int16)


def block(*sides, shape=SHAPE):
    inside = np.zeros(shape, bool)
    inside[tuple(slice(*side) for side in sides)] = True
    return inside


def series(folder, affine=GRID, shape=SHAPE, **tags):
    """Export a DICOM series, and read it."""
    return locum.read(export(folder, slices(noise(shape), affine, **tags)))


def named(scan, **structures):
    return Mask.of_structures(structures.items(), scan)


def as_lists(segments):
    """In a form that `==` compares, in order."""
    return [(name, inside.shape, np.flatnonzero(inside).tolist()) for name, inside in segments.items()]


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def rectangle(columns, rows, number, affine=GRID):
    """The outline, in RAS mm, of these ranges of voxels on one slice."""
    (left, right), (top, bottom) = np.array([columns, rows]) - 0.5
    return apply_affine(
        affine, [(left, top, number), (right, top, number), (right, bottom, number), (left, bottom, number)]
    )


def rtstruct(path, rois, frame=FRAME, series=SERIES, kinds=None, **tags):
    """Write each name's list of contours, which are in RAS mm."""
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)])
    usual = {"PatientID": "p1", "StudyInstanceUID": "1.2.3", "SeriesInstanceUID": uid.generate_uid()}
    dataset = item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            item(ROINumber=50 - at, ROIName=name, ReferencedFrameOfReferenceUID=frame) for at, name in enumerate(rois)
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=50 - at,
                ContourSequence=[
                    item(
                        ContourGeometricType=(kinds or {}).get(name, "CLOSED_PLANAR"),
                        NumberOfContourPoints=len(points),
                        ContourData=np.multiply(points, (-1, -1, 1)).round(2).ravel().tolist(),
                    )
                    for points in contours
                ],
            )
            for at, (name, contours) in enumerate(rois.items())
        ][::-1],
        **usual | tags,
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def seg(path, sources, pixels, names, kind="BINARY", **options):
    """Write columns × rows × slices (× segments) with highdicom."""
    for source in sources:
        for name in ("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"):
            source.setdefault(name, "")
        source.StudyTime = ""
    tissue = codes.SCT.Tissue
    segments = [
        highdicom.seg.SegmentDescription(at, name, tissue, tissue, "MANUAL") for at, name in enumerate(names, 1)
    ]
    numbers = highdicom.UID(), 7, highdicom.UID(), 1
    pixels = np.swapaxes(pixels, 0, 2)
    highdicom.seg.Segmentation(sources, pixels, kind, segments, *numbers, *"abcd", **options).save_as(path)
    return path
