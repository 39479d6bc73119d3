"""Reading of DICOM SEG: binary, fractional and label map.

Frames are decoded one at a time and cropped. highdicom's reader needs evenly spaced, untilted frames to give a volume,
and then gives all segments at full size at once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pydicom
from nibabel.affines import apply_affine, from_matvec
from pydicom import Dataset
from pydicom.pixels import iter_pixels
from scipy import ndimage

from locum.errors import InputError
from locum.images.limits import require_plausible
from locum.images.masks.dicom_headers import MaskHeader, full_name, text
from locum.images.masks.dicom_placement import Drawing, enclosing_grid, require_position, to_mask
from locum.images.masks.placement import require_picture_size, shares_lattice
from locum.images.masks.planes import Planes, distinct_planes, slice_spacing
from locum.images.masks.selection import Selection
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.structures import Crop, Mask

BACKGROUND_CODE = "125040"
SAME_PLANE_MM = 0.01


@dataclass(frozen=True, eq=False)
class _Tiles:
    """One segment's pixels on one plane: crops of columns × rows × 1, each with the affine of its frame."""

    tiles: Sequence[tuple[Crop, np.ndarray]]

    @property
    def bounds(self) -> np.ndarray:
        corners = []
        for crop, affine in self.tiles:
            sides = [(side.start - 0.49, side.stop - 0.51) for side in crop.box[:2]]  # Just inside the pixels' edges.
            corners.append(apply_affine(affine, list(product(*sides, [0]))))
        return np.concatenate(corners)

    def draw(self, to_pixel: np.ndarray, size: Sequence[int]) -> np.ndarray:
        picture = np.zeros(size, bool, order="F")
        for crop, affine in self.tiles:
            forward = to_pixel @ affine @ from_matvec(np.eye(3), crop.corner)
            back = np.linalg.inv(np.vstack([forward[:, [0, 1, 3]], (0, 0, 1)])).round(6)
            pixels = crop.inside[..., 0].view(np.uint8)
            picture |= ndimage.affine_transform(pixels, back, 0, tuple(size), order=0, mode="grid-constant").view(bool)
        return picture


def read_seg(header: MaskHeader, selection: Selection, scan: Scan | None) -> Mask:
    """Read the chosen segments onto the scan's grid or, with no scan, onto the file's own."""
    dataset = pydicom.dcmread(header.file, force=True)
    if "PixelData" not in dataset:
        raise InputError(f"{header.file} has no pixels: it is truncated, or is a surface. Export it as a DICOM SEG.")
    if "TotalPixelMatrixRows" in dataset:
        raise InputError(f"{header.file} belongs to a whole slide, which Locum does not read. Export it as a picture.")
    require_plausible(header.file, (dataset.Rows, dataset.Columns))
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    groups = [[own, *shared] for own in dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]]
    if len(groups) != int(dataset.get("NumberOfFrames") or 1):
        raise InputError(f"{header.file} does not describe each of its frames. Export it again.")
    names = _segment_names(dataset)
    chosen, notices = selection.among([name for name in names.values() if name])
    if dataset.SegmentationType == "FRACTIONAL":
        notices += ("it holds fractions, and a voxel counts where its fraction is a half or more",)
    crops = list(_crops(header, dataset, groups, names, chosen))
    affines = [_affine(each) for each in groups]
    placed = [affine for affine in affines if affine is not None]
    if len(placed) < len(affines) or (scan and scan.kind != "volume"):
        mask = _on_picture(header, dataset, groups, chosen, crops, scan)
    else:
        mask = _on_volume(header, dataset, groups, chosen, crops, placed, scan)
    return replace(mask, notices=(*notices, *mask.notices))


def _segment_names(dataset: Dataset) -> dict[int, str]:
    """Give each segment's name by its number. It is empty for a label map's background, which is no structure."""
    names = {}
    for segment in dataset.SegmentSequence:
        number = int(segment.SegmentNumber)
        code = _tag([segment], "SegmentedPropertyTypeCodeSequence", "CodeValue")
        label = full_name(text(segment, "SegmentLabel"), text(segment, "SegmentDescription"))
        is_ground = code == BACKGROUND_CODE or number == dataset.get("PixelPaddingValue")
        is_ground |= number == 0 and label.casefold() in ("background", "")
        names[number] = "" if is_ground and dataset.SegmentationType == "LABELMAP" else label or f"Segment {number}"
    return names


def _crops(
    header: MaskHeader,
    dataset: Dataset,
    groups: Sequence[Sequence[Dataset]],
    names: Mapping[int, str],
    chosen: Collection[str],
) -> Iterator[tuple[str, int, Crop]]:
    """Yield each chosen segment's name, frame and crop of columns × rows × 1, wherever it has pixels."""
    is_label_map, is_fractional = (dataset.SegmentationType == each for each in ("LABELMAP", "FRACTIONAL"))
    least = int(dataset.get("MaximumFractionalValue") or 255) / 2 if is_fractional else 1
    for frame, pixels in enumerate(_frames(header, dataset, len(groups))):
        if is_label_map:
            numbers = np.flatnonzero(np.bincount(pixels.ravel())).tolist()
        else:
            number = _tag(groups[frame], "SegmentIdentificationSequence", "ReferencedSegmentNumber")
            numbers = [next(iter(names)) if number is None and len(names) == 1 else number]
        for number in numbers:
            if number not in names and number != 0:
                raise InputError(f"{header.file} has pixels of a segment that it does not describe. Export it again.")
            if names.get(number) in chosen:
                inside = pixels == number if is_label_map else pixels >= least if is_fractional else pixels
                if (crop := Crop.of(inside.T[..., None])).inside.size:
                    yield names[number], frame, crop


def _frames(header: MaskHeader, dataset: Dataset, count: int) -> Iterator[np.ndarray]:
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ExplicitVRLittleEndian).value
    size, data = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
    if not syntax.is_encapsulated and 8 * len(data) < count * size * dataset.BitsAllocated:
        raise InputError(f"{header.file} is truncated: it lacks some of its frames. Export it again.")
    if syntax.is_encapsulated or dataset.BitsAllocated > 1:
        yield from iter_pixels(dataset, raw=True)
        return
    # A frame of bits may start within a byte, where pydicom cannot cut it out. Some old programs padded each instead.
    padded = 8 * -(-size // 8)
    is_padded = 8 * len(data) >= count * padded and 8 * len(data) >= count * size + 16
    for start in range(0, count * (step := padded if is_padded else size), step):
        bits = np.unpackbits(data[start // 8 : (start + size) // 8 + 1], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _affine(groups: Sequence[Dataset]) -> np.ndarray | None:
    """Give the map from a frame's column and row, and mm along its normal, to RAS mm."""
    position = _tag(groups, "PlanePositionSequence", "ImagePositionPatient")
    cosines = _tag(groups, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = _tag(groups, "PixelMeasuresSequence", "PixelSpacing")
    if not (position and cosines and spacing):
        return None
    steps = np.array(cosines, float).reshape(2, 3) * np.array(spacing, float)[::-1, None]
    normal = np.cross(*steps)
    return LPS_TO_RAS @ from_matvec(
        np.column_stack([*steps, normal / np.linalg.norm(normal)]), np.array(position, float)
    )


def _on_volume(
    header: MaskHeader,
    dataset: Dataset,
    groups: Sequence[Sequence[Dataset]],
    chosen: Sequence[str],
    crops: Sequence[tuple[str, int, Crop]],
    affines: Sequence[np.ndarray],
    scan: Scan | None,
) -> Mask:
    normal = affines[0][:3, 2]
    if any(abs(each[:3, 2] @ normal) < 0.9999 for each in affines):
        raise InputError(f"{header.file} has frames that are not parallel. Export a mask for each orientation.")
    depths, plane_of = distinct_planes(np.array([each[:3, 3] @ normal for each in affines]), SAME_PLANE_MM)
    spacing, thickness = (
        abs(float(_tag(groups[0], "PixelMeasuresSequence", name) or 0))
        for name in ("SpacingBetweenSlices", "SliceThickness")
    )
    if scan is None:
        step = np.diff(depths).min() if len(depths) > 1 else spacing or thickness or 1.0
        step = spacing if spacing and np.isclose(step / spacing, max(1, round(step / spacing)), atol=0.01) else step
        far = (dataset.Columns - 1, dataset.Rows - 1, 0, 1)
        points = np.array([corner[:3] for each in affines for corner in (each[:, 3], each @ far)])
        scan = enclosing_grid(points, affines[0][:3, :3] * (1, 1, step), affines[0][:3, 3])
    require_position(header, scan)
    has_its_pixels = _has_pixels_of(scan, affines[0], (dataset.Columns, dataset.Rows))
    if not spacing and not has_its_pixels and (len(depths) == 1 or np.isclose(np.diff(depths), thickness, 0.05).any()):
        spacing = thickness
    planes = Planes.of(normal, depths, scan, is_own=has_its_pixels, spacing=spacing)
    tiles: dict[str, dict[int, list[tuple[Crop, np.ndarray]]]] = defaultdict(lambda: defaultdict(list))
    for name, frame, crop in crops:
        tiles[name][int(plane_of[frame])].append((crop, affines[frame]))
    frame_uid = text(dataset, "FrameOfReferenceUID")
    drawings = [
        Drawing(name, planes, {plane: _Tiles(each) for plane, each in tiles[name].items()}, frame_uid)
        for name in chosen
        if name in tiles
    ]
    has_its_size = not {dataset.Rows, dataset.Columns} - set(scan.shape)
    return to_mask(header, chosen, drawings, scan, has_its_grid=has_its_pixels and has_its_size and planes.are_slices)


def _has_pixels_of(scan: Scan, affine: np.ndarray, size: tuple[int, int]) -> bool:
    """Say whether a frame's pixels are voxels of the scan."""
    along = np.abs(affine[:3, 2] @ scan.affine[:3, :3]) >= slice_spacing(scan, affine[:3, 2])
    steps = np.column_stack([affine[:3, :2], scan.affine[:3, along.argmax()]])
    frame = Scan("volume", np.broadcast_to(np.uint8(0), (*size, 1)), from_matvec(steps, affine[:3, 3]))
    return shares_lattice(frame, scan.affine)


def _on_picture(
    header: MaskHeader,
    dataset: Dataset,
    groups: Sequence[Sequence[Dataset]],
    chosen: Sequence[str],
    crops: Sequence[tuple[str, int, Crop]],
    scan: Scan | None,
) -> Mask:
    """Lay the frames on a picture, or on every frame of a clip, pixel by pixel."""
    if scan and scan.kind == "volume":
        raise InputError(f"{header.file} states no position, so it cannot be a volume's mask. Check the paths.")
    scan = scan or Scan("photograph", np.zeros((dataset.Rows, dataset.Columns), np.uint8))
    require_picture_size((dataset.Rows, dataset.Columns), scan)
    sources = [(_tag(each, "DerivationImageSequence", "SourceImageSequence") or [Dataset()])[0] for each in groups]
    images = [text(source, "ReferencedSOPInstanceUID") for source in sources]
    if scan.frames and any(images):
        own = text(pydicom.dcmread(scan.frames[0].file, stop_before_pixels=True, force=True), "SOPInstanceUID")
        if own not in images:
            raise InputError("the mask was drawn on another image than this one. Check the paths.")
        crops = [each for each in crops if images[each[1]] == own]
    drawn = {(images[at], str(sources[at].get("ReferencedFrameNumber"))) for _, at, _ in crops}
    positions = {str(_tag(groups[at], "PlanePositionSequence", "ImagePositionPatient")) for _, at, _ in crops}
    if len(positions) > 1 or (len(drawn) > 1 and scan.kind != "clip"):
        raise InputError("the mask was drawn on several images, and the scan is one picture. Check the paths.")
    turned = [(name, Crop(crop.corner[::-1], crop.inside.T)) for name, _, crop in crops]
    mask = Mask.of_crops([*((name, Crop()) for name in chosen), *turned], scan)
    return replace(mask, notices=("its frames were united, and apply to the whole clip",) * (len(drawn) > 1))


def _tag(groups: Sequence[Dataset], sequence: str, name: str) -> Any:
    """Give a tag from the first of these functional groups that has it."""
    values = (item.get(name) for group in groups for item in group.get(sequence) or [])
    return next((value for value in values if value not in (None, "")), None)
