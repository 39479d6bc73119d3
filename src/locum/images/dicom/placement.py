"""Where a DICOM frame lies in the patient, and how large its pixels are."""

import numpy as np
from pydicom import Dataset

from locum.images.dicom.tags import FrameTags, as_list

# In order of preference. The first is calibrated to the patient, and the others are at the detector or the film.
SPACING_TAGS = (
    ("PixelSpacing", "PixelMeasuresSequence"),
    ("ImagerPixelSpacing", "FramePixelDataPropertiesSequence"),
    ("ImagePlanePixelSpacing", ""),
    ("NominalScannedPixelSpacing", ""),
)
REGION_2D, REGION_CM = 1, 3  # Codes in an ultrasound region's RegionSpatialFormat and PhysicalUnits.
MAX_OVERHANG = 1.05


def patient_geometry(tag: FrameTags, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Give a frame's position in LPS mm, and the vectors to its next row and column, if it has patient coordinates."""
    position = tag("ImagePositionPatient", "PlanePositionSequence")
    cosines = tag("ImageOrientationPatient", "PlaneOrientationSequence")
    spacing, depth = _pair(tag("PixelSpacing", "PixelMeasuresSequence")), 0.0
    if is_spect(tag):
        detector = next(iter(tag.items("DetectorInformationSequence")), Dataset())
        position = detector.get("ImagePositionPatient") or position
        cosines = detector.get("ImageOrientationPatient") or cosines
        # A negative spacing means that the slices are stacked against the normal.
        if not (between := spect_slice_spacing(tag)) and count > 1:
            return None
        depth = ((tag.vector("SliceVector") or tag.index + 1) - 1) * between
    elif count > 1 and not tag.is_enhanced:
        return None
    if not (len(as_list(position)) == 3 and len(as_list(cosines)) == 6 and spacing):
        return None
    along, down = np.reshape(np.array(cosines, float), (2, 3))
    if not (normal := np.cross(along, down)).any():
        return None
    return np.array(position, float) + depth * normal, np.array([down, along]) * np.array(spacing)[:, None]


def is_spect(tag: FrameTags) -> bool:
    """Say whether the file holds the reconstructed slices of a nuclear medicine scan."""
    return any(word in ("RECON TOMO", "RECON GATED TOMO") for word in as_list(tag("ImageType")))


def spect_slice_spacing(tag: FrameTags) -> float:
    return tag.number("SpacingBetweenSlices") or tag.number("SliceThickness") or 0.0


def pixel_size(tag: FrameTags) -> tuple[tuple[float, float], bool]:
    """Give a picture's spacing between rows and between columns, and whether that is in mm or only a ratio."""
    for name, group in SPACING_TAGS:
        if (spacing := _pair(tag(name, group))) and spacing != (1, 1):  # Converters write 1 where they know none.
            return spacing, True
    regions = {
        _pair([10 * abs(region.get(name) or 0) for name in ("PhysicalDeltaY", "PhysicalDeltaX")])
        for region in tag.items("SequenceOfUltrasoundRegions")
        if region.get("RegionSpatialFormat") == REGION_2D
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == REGION_CM
        # A region that overhangs the picture was measured before the picture was shrunk.
        and (region.get("RegionLocationMaxX1") or 0) <= MAX_OVERHANG * tag.header.Columns
    }
    if len(regions) == 1 and (spacing := regions.pop()):  # Panes at different zooms have no one spacing.
        return spacing, True
    return _pair(tag("PixelAspectRatio")) or (1.0, 1.0), False


def _pair(value: object) -> tuple[float, float] | None:
    sides = [float(side or 0) for side in as_list(value)]
    return (sides[0], sides[-1]) if len(sides) in (1, 2) and min(sides) > 0 else None
