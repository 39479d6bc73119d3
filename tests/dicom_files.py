"""Writes DICOM as scanners do, for tests."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels import set_pixel_data

AXIAL = np.diag([-2.0, -3.0, 5.0, 1.0])  # RAS, for an array indexed by column, row and slice.


def image(pixels, photometric="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    set_pixel_data(dataset, np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    usual = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "p1",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": "1.2.3.1",
        "SeriesNumber": 1,
        "ImageType": ["ORIGINAL", "PRIMARY"],
    }
    for name, value in (usual | tags).items():
        setattr(dataset, name, value)
    return dataset


def slices(array, affine=AXIAL, **tags):
    to_lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(to_lps[:3, :2], axis=0)
    return [
        image(
            array[:, :, number].T,
            ImagePositionPatient=(to_lps @ (0, 0, number, 1))[:3].round(4).tolist(),
            ImageOrientationPatient=(to_lps[:3, :2] / spacing).T.ravel().round(8).tolist(),
            PixelSpacing=spacing[::-1].round(6).tolist(),
            InstanceNumber=number + 1,
            FrameOfReferenceUID="1.2.3.9",
            **tags,
        )
        for number in range(array.shape[2])
    ]


def enhanced(frames):
    """One multi-frame file, with each frame's tags in its functional groups."""

    def group(frame, **sequences):
        result = Dataset()
        for sequence, names in sequences.items():
            item = Dataset({frame[name].tag: frame[name] for name in names if name in frame})
            setattr(result, sequence, [item])
        return result

    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
        "FrameContentSequence": [
            "TemporalPositionIndex",
            "StackID",
            "FrameAcquisitionDateTime",
            "DimensionIndexValues",
        ],
    }
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    return image(
        np.stack([frame.pixel_array for frame in frames]),
        SOPClassUID=uid.EnhancedMRImageStorage,
        FrameOfReferenceUID="1.2.3.9",
        SharedFunctionalGroupsSequence=[group(frames[0], **shared)],
        PerFrameFunctionalGroupsSequence=[group(frame, **own) for frame in frames],
    )


def export(folder, datasets):
    """Under names that say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    for dataset in datasets:
        dataset.save_as(folder / dataset.SOPInstanceUID[-10:].replace(".", "_"), enforce_file_format=True)
    return folder
