"""Writing of a mask as a DICOM SEG that refers to its source images."""

from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from locum import __version__
from locum.files import atomic_write
from locum.images.dicom.sources import SERIES_DESCRIPTION, SERIES_NUMBER, Sources, SourceSlice
from locum.images.masks.dicom_headers import long_description, short_label
from locum.images.overlays import structure_colour
from locum.images.scan import Scan
from locum.images.structures import Crop, Mask

MAX_WITH_EMPTY_FRAMES = 600  # Readers then give the scan's whole grid. With more, empty frames are left out.
MULTIFRAME_TAGS = ("SharedFunctionalGroupsSequence", "NumberOfFrames")


def write_segmentation(path: Path, mask: Mask, scan: Scan, sources: Sources | None = None) -> None:
    """Write a named mask on the grid of `scan` as a binary SEG. Its structures may overlap or be empty."""
    sources, crops = sources or Sources.of(scan), list(mask.crops())
    slices, omits = sources.slices, len(sources.slices) * len(crops) > MAX_WITH_EMPTY_FRAMES
    if omits and scan.kind == "volume":
        slices = [each for each in slices if mask.array[..., each.index].any()] or slices[:1]
    images = _single_frame_images(sources, slices, scan) if scan.kind == "volume" else [sources.header]
    segmentation = highdicom.seg.Segmentation(
        source_images=images,
        pixel_array=_pixels(mask, [crop for _, crop in crops], slices),
        segmentation_type="BINARY",
        segment_descriptions=[_description(index, name) for index, (name, _) in enumerate(crops)],
        series_instance_uid=highdicom.UID(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="Locum",
        manufacturer_model_name="Locum",
        software_versions=__version__,
        device_serial_number="none",
        series_description=SERIES_DESCRIPTION,
        omit_empty_frames=omits,
    )
    if scan.kind == "volume":
        _refer_to_sources(
            segmentation, {image.SOPInstanceUID: each for image, each in zip(images, slices, strict=True)}, sources
        )
    with atomic_write(path) as partial:
        segmentation.save_as(partial)


def _description(index: int, name: str) -> highdicom.seg.SegmentDescription:
    algorithm = highdicom.AlgorithmIdentificationSequence("Locum", codes.cid7162.ArtificialIntelligence, __version__)
    tissue = codes.SCT.Tissue
    segment = highdicom.seg.SegmentDescription(index + 1, short_label(name), tissue, tissue, "AUTOMATIC", algorithm)
    segment.RecommendedDisplayCIELabValue = list(highdicom.color.CIELabColor.from_rgb(*structure_colour(index)).value)
    if description := long_description(name):
        segment.SegmentDescription = description
    return segment


def _pixels(mask: Mask, crops: Sequence[Crop], slices: Sequence[SourceSlice]) -> np.ndarray:
    """Give slices × rows × columns of segment numbers or, if segments overlap, a last axis with one for each."""
    turn, at = (np.transpose if mask.kind == "volume" else np.asarray), [each.index for each in slices]
    if all(len(names) < 2 for names in mask.members.values()):
        numbers = np.zeros(mask.shape, np.min_scalar_type(len(crops)), order="F")
        for number, crop in enumerate(crops, 1):
            np.copyto(numbers[crop.box], number, where=crop.inside)
        return turn(numbers)[at]
    stack = np.zeros((len(crops), len(at), *turn(mask.channels[0]).shape[1:]), np.uint8)
    for planes, crop in zip(stack, crops, strict=True):
        across, *within = crop.box[::-1] if mask.kind == "volume" else crop.box
        for plane, index in zip(planes, at, strict=True):
            if across.start <= index < across.stop:
                plane[tuple(within)] = turn(crop.inside)[index - across.start]
    return np.moveaxis(stack, 0, -1)


def _single_frame_images(sources: Sources, slices: Sequence[SourceSlice], scan: Scan) -> list[Dataset]:
    """Describe each slice to highdicom as a plain image, with the geometry that Locum measured.

    highdicom would copy a stale SpacingBetweenSlices, and it refuses sources that are several multi-frame files, that
    repeat a position over time, or whose orientations differ in the last digit.
    """
    first = slices[0].frame
    assert first.steps is not None
    spacing, normal = np.linalg.norm(first.steps, axis=1), np.cross(*first.steps)
    step = abs(scan.affine[:3, 2] * (-1, -1, 1) @ normal) / np.linalg.norm(normal)
    is_even = len(sources.slices) == scan.shape[2]
    shared = Dataset({each.tag: each for each in sources.header if each.keyword not in MULTIFRAME_TAGS})
    for name in ("SOPClassUID", "SOPInstanceUID", "ImagePositionPatient", "SpacingBetweenSlices"):
        shared.pop(name, None)
    shared.SOPClassUID = pydicom.uid.CTImageStorage
    shared.ImageOrientationPatient = _decimals((first.steps / spacing[:, None])[::-1].ravel())
    shared.PixelSpacing, [shared.SliceThickness] = _decimals(spacing), _decimals([first.thickness or step])
    if is_even:
        [shared.SpacingBetweenSlices] = _decimals([step])
    images = []
    for each in slices:
        assert each.frame.position is not None
        images.append(image := Dataset(dict(shared.items())))
        image.SOPInstanceUID, image.ImagePositionPatient = highdicom.UID(), _decimals(each.frame.position)
    return images


def _refer_to_sources(segmentation: Dataset, stand_ins: dict[str, SourceSlice], sources: Sources) -> None:
    """Replace each reference to one of `_single_frame_images` by one to the real image and frame."""
    frames = (
        source
        for groups in segmentation.PerFrameFunctionalGroupsSequence
        for derivation in groups.DerivationImageSequence
        for source in derivation.SourceImageSequence
    )
    for item in frames:
        if source := stand_ins.get(item.ReferencedSOPInstanceUID):  # Segments share their items.
            source.reference(item)
    instances = [each.reference(Dataset()) for each in {each.sop_instance: each for each in sources.slices}.values()]
    for item in instances:
        item.pop("ReferencedFrameNumber", None)
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
    if "SourceImageSequence" in segmentation:
        segmentation.SourceImageSequence = instances


def _decimals(values: Sequence[float] | np.ndarray) -> list[str]:
    return [format_number_as_ds(round(float(value), 10)) for value in values]
