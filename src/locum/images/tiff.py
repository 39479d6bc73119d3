"""Reading of TIFF files: stacks as volumes, time series as clips, and single pages as photographs."""

import math
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.limits import require_plausible
from locum.images.pictures import SWAPS_AXES, decode_picture, grey_or_rgb
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.units import mm_per_unit, picture_affine
from locum.images.volumes import checked_volume, choose_volume

SLICE_AXES = "ZIQ"  # tifffile's codes for depth, for a plain sequence of pages, and for an axis with no name.
Spacing = list[float | None]  # In mm between columns, rows and slices, where the file gives it.


def read_tiff(path: Path, choice: Choice) -> Scan:
    with tifffile.TiffFile(path) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        if not pages:
            raise ValueError("it is not a whole image")
        if "page" not in choice:
            _require_whole(path, tiff)
        spacing, full = _spacing(tiff), [number for number, page in enumerate(pages) if not page.is_reduced] or [0]
        if "page" not in choice and len({pages[number].shape for number in full}) == 1:
            axes, shape = tiff.series[0].axes, tiff.series[0].shape
            is_deep = any(axis in SLICE_AXES and side > 1 for axis, side in zip(axes, shape, strict=True))
            if pages[0].samplesperpixel == 1 and (is_deep or (axes == "YX" and len(full) > 1)):
                return _read_stack(path, tiff, full, spacing, choice)
            if axes in ("TYX", "TYXS"):
                choose(path, [{}], choice)
                require_plausible(path, shape)
                frames = tiff.series[0].asarray()
                clip = Scan("clip", grey_or_rgb(frames[..., :3]) if "S" in axes else frames)
                return _with_pixel_size(clip, pages[0], spacing)
        offered = range(len(pages)) if "page" in choice else full
        number = offered[choose(path, [{"page": str(number)} for number in offered], choice)]
        require_plausible(path, pages[number].shape)
        return _with_pixel_size(Scan("photograph", decode_picture(path, number)), pages[number], spacing)


def _read_stack(path: Path, tiff: tifffile.TiffFile, pages: list[int], spacing: Spacing, choice: Choice) -> Scan:
    """Read a stack with the axes that ITK gives it. Time points and channels are volumes to choose from."""
    series = tiff.series[0]
    is_page_by_page = series.axes == "YX"  # Pages that were appended one at a time are a series each.
    axes, shape = ("IYX", (len(pages), *series.shape)) if is_page_by_page else (series.axes, series.shape)
    require_plausible(path, shape)
    depth = axes.index("Z") if "Z" in axes else max(map(axes.rfind, SLICE_AXES))
    count = math.prod(shape[:-2]) // shape[depth]
    parts = 1 if is_page_by_page else sum(each.shape == shape for each in tiff.series)
    part, index = divmod(choose_volume(path, parts * count, choice), count)
    chosen = [each for each in tiff.series if each.shape == series.shape][part]
    array = tiff.asarray(key=pages) if is_page_by_page else chosen.asarray()
    array = np.moveaxis(array, depth, -3).reshape(count, -1, *shape[-2:])[index]
    if tiff.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE and array.dtype.kind == "u":
        array = ~array
    sizes = [size for size in spacing if size]
    in_mm = len(sizes) == 3
    affine = LPS_TO_RAS @ np.diag([*sizes, 1.0] if in_mm else [1.0] * 4)
    array = checked_volume(path, array.T.astype(np.uint8) if array.dtype == bool else array.T, affine)
    return Scan("volume", array, affine, in_mm, has_position=False)


def _require_whole(path: Path, tiff: tifffile.TiffFile) -> None:
    """Refuse a stack that was cut short, of which tifffile reads the pages that are left."""
    assert tiff.pages.next_page_offset is not None
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    has_next_page = any(tiff.filehandle.read(tiff.tiff.offsetsize))
    found = tiff.series[0].size // max(tiff.pages.first.size, 1)
    if has_next_page or found < (tiff.imagej_metadata or {}).get("images", 0):
        raise InputError(f"{path} is truncated: its last pages are missing. Export it again, or choose a #page.")


def _spacing(tiff: tifffile.TiffFile) -> Spacing:
    """Give the spacing in OME's or ImageJ's metadata. A plain TIFF's resolution is for printing, and is no size."""
    if tiff.ome_metadata and (pixels := ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")) is not None:
        sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    elif metadata := tiff.imagej_metadata:
        sizes = [*(1 / each if each else 0 for each in tiff.pages.first.resolution), metadata.get("spacing", 0)]
        units = [str(metadata.get(name, metadata.get("unit", ""))) for name in ("unit", "yunit", "zunit")]
    else:
        return [None] * 3
    return [abs(size) * (mm_per_unit(unit) or 0) or None for size, unit in zip(sizes, units, strict=True)]


def _with_pixel_size(scan: Scan, page: tifffile.TiffPage, spacing: Spacing) -> Scan:
    sizes = [size for size in spacing[1::-1] if size]
    in_mm = len(sizes) == 2
    sides = sizes if in_mm else list(page.resolution)  # More pixels to the inch along a row make each one taller.
    is_turned = scan.kind == "photograph" and page.tags.valueof("Orientation") in SWAPS_AXES
    return replace(scan, affine=picture_affine(sides[::-1] if is_turned else sides, in_mm=in_mm), in_mm=in_mm)
