"""Reading of DICOM RTSTRUCT. Contours are placed by their positions, as their references to images are often wrong."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from locum.errors import InputError, quoted_list
from locum.images.masks.contours import Contours
from locum.images.masks.dicom_headers import MaskHeader, full_name, text
from locum.images.masks.dicom_placement import Drawing, enclosing_grid, require_position, to_mask
from locum.images.masks.planes import Planes, distinct_planes, slice_normals, slice_spacing
from locum.images.masks.selection import Selection
from locum.images.scan import Scan
from locum.images.structures import Mask

CLOSED, XOR = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR"
CONTOUR_DATA = 0x30060050
FLAT_MM = 0.2  # How far a contour may leave its plane, since its coordinates are rounded.
MAX_WARP_MM = 1.0
MIN_AREA = 1e-6  # In mm².


@dataclass(frozen=True, eq=False)
class _Contour:
    roi: int
    points: np.ndarray  # n × 3, in RAS mm.
    normal: np.ndarray
    area: float
    is_xor: bool


def read_rtstruct(header: MaskHeader, selection: Selection, scan: Scan | None) -> Mask:
    """Read the chosen regions onto the scan's grid. With no scan, that is one of 1 mm around them."""
    dataset = pydicom.dcmread(header.file, force=True)
    # pydicom gives what there is of a sequence that was cut short, and says nothing.
    stored = dataset.get_item("ROIContourSequence")
    if stored is None or (isinstance(stored, RawDataElement) and len(stored.value or b"") < stored.length):
        raise InputError(f"{header.file} is truncated: it lacks some of its contours. Export it again.")
    rois = {int(roi.ROINumber): roi for roi in dataset.StructureSetROISequence}
    names = {
        number: full_name(text(roi, "ROIName"), text(roi, "ROIDescription")) or f"ROI {number}"
        for number, roi in rois.items()
    }
    contours, kinds = _contours(header, dataset)
    if undeclared := kinds.keys() - rois.keys():
        raise InputError(f"{header.file} has contours of ROI {min(undeclared)}, but no name for it. Export it again.")
    # Points and open lines, such as an isocentre or a catheter, enclose nothing.
    regions = [number for number in rois if not kinds[number] or kinds[number] & {CLOSED, XOR}]
    chosen, notices = selection.among([names[number] for number in regions])
    if scan is None:
        points = np.concatenate([each.points for each in contours] or [np.zeros((1, 3))])
        scan = enclosing_grid(points, np.eye(3), points[0])
    require_position(header, scan)

    drawings, by_frame = [], defaultdict(list)
    for contour in contours:
        frame = text(rois[contour.roi], "ReferencedFrameOfReferenceUID") or min(header.frames, default="")
        by_frame[frame].append(contour)
    for frame, in_frame in by_frame.items():
        for normal, parallel in _by_orientation(in_frame, scan):
            wanted = [each for each in parallel if names[each.roi] in chosen]
            if warped := [names[each.roi] for each in wanted if np.ptp(each.points @ normal) > MAX_WARP_MM]:
                raise InputError(f"a contour of '{warped[0]}' does not lie in one plane. Export the mask again.")
            depths = np.array([each.points.mean(axis=0) @ normal for each in parallel])
            depths, plane_of = distinct_planes(depths, _tolerance(scan, normal))
            planes = Planes.of(normal, depths, scan, is_own=header.refers_to(scan))
            figures = _figures(parallel, plane_of.tolist())
            drawings += [Drawing(names[roi], planes, figures[roi], frame) for roi in rois if roi in figures]
    drawings = [each for each in drawings if each.name in chosen]
    mask = to_mask(header, chosen, drawings, scan)
    if sparse := [each.name for each in drawings if _skips_slices(each)]:
        notices += (f"{quoted_list(sparse)} skips slices, which stay empty: contours are not interpolated",)
    return replace(mask, notices=(*notices, *mask.notices))


def _contours(header: MaskHeader, dataset: Dataset) -> tuple[list[_Contour], defaultdict[int, set[str]]]:
    """Give the closed contours, the largest first, and the geometric types that each ROI has."""
    found, kinds = dict[object, _Contour](), defaultdict[int, set[str]](set)
    for roi in dataset.ROIContourSequence:
        number = int(roi.ReferencedROINumber)
        for item in roi.get("ContourSequence") or []:
            kinds[number].add(kind := text(item, "ContourGeometricType"))
            if kind not in (CLOSED, XOR):
                continue
            # pydicom would make an object of every number, which takes ten times as long.
            raw = (item.get_item(CONTOUR_DATA).value if CONTOUR_DATA in item else None) or b""
            values = np.array(raw.strip(b" \0").split(b"\\") if raw else [], float)
            if len(values) % 3 or len(values) < 3 * int(item.get("NumberOfContourPoints") or 0):
                raise InputError(f"{header.file} is truncated: a contour lacks some of its points. Export it again.")
            if not np.isfinite(values).all():
                raise InputError(f"{header.file} has a contour with NaN or infinite coordinates. Export it again.")
            points = values.reshape(-1, 3) * (-1, -1, 1)
            if len(points) > 2:
                # The triangles' signs are aligned, since the two halves of a figure of eight would cancel.
                triangles = np.cross(points[1:-1] - points[0], points[2:] - points[0]) / 2
                signs = np.sign(triangles @ triangles[np.square(triangles).sum(axis=1).argmax()])
                if (length := np.linalg.norm(normal := signs @ triangles)) > MIN_AREA:
                    area = float(np.linalg.norm(triangles.sum(axis=0)))
                    key = (number, raw) if kind == CLOSED else (number, len(found))  # A copy is not a hole.
                    found[key] = _Contour(number, points, normal / length, area, kind == XOR)
    return sorted(found.values(), key=lambda contour: -contour.area), kinds


def _by_orientation(contours: Sequence[_Contour], scan: Scan) -> Iterator[tuple[np.ndarray, list[_Contour]]]:
    """Group contours that are parallel. The normal is the scan's own where that fits, or else the largest one's."""
    while contours:
        largest = contours[0]
        normal = max(slice_normals(scan), key=lambda each: abs(each @ largest.normal))
        if np.ptp(largest.points @ normal) > _tolerance(scan, normal):
            normal = largest.normal
        tolerance = max(_tolerance(scan, normal), 2 * np.ptp(largest.points @ normal))
        fits = [np.ptp(each.points @ normal) <= tolerance for each in contours]
        yield normal, [each for each, is_flat in zip(contours, fits, strict=True) if is_flat]
        contours = [each for each, is_flat in zip(contours, fits, strict=True) if not is_flat]


def _tolerance(scan: Scan, normal: np.ndarray) -> float:
    return min(FLAT_MM, slice_spacing(scan, normal) / 5)


def _figures(contours: Sequence[_Contour], planes: Sequence[int]) -> dict[int, dict[int, Contours]]:
    """Group contours by ROI, and then by plane."""
    groups: dict[tuple[int, int], list[_Contour]] = defaultdict(list)
    for contour, plane in zip(contours, planes, strict=True):
        groups[contour.roi, plane].append(contour)
    figures: dict[int, dict[int, Contours]] = defaultdict(dict)
    for (roi, plane), group in groups.items():
        figures[roi][plane] = Contours([each.points for each in group], any(each.is_xor for each in group))
    return figures


def _skips_slices(drawing: Drawing) -> bool:
    """Say whether a structure was drawn on every second or third slice only, and never on two in a row."""
    planes, drawn = drawing.planes, sorted(drawing.figures)
    return len(drawn) > 2 and bool((planes.below[drawn[1:]] - planes.above[drawn[:-1]] > FLAT_MM).all())
