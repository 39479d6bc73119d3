"""Crops, resamples and normalises a case. Training and prediction of every task on scans go through `preprocess`."""

from dataclasses import dataclass, replace

import numpy as np

from locum.errors import InputError, error_location
from locum.images.geometry import Region, full_region, resample
from locum.images.scan import Scan
from locum.preprocessing.loading import LoadedCase
from locum.preprocessing.normalisation import normalise, with_channels
from locum.preprocessing.plan import FixedShape, FixedSpacing, Preprocessing
from locum.preprocessing.sector import without_surround


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid: its shape, and the affine from its indices to RAS mm."""

    affine: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, scan: Scan) -> "Grid":
        return cls(scan.affine, scan.shape)


@dataclass(frozen=True, eq=False)
class Crop:
    """The boxes that a case can be cropped to."""

    scan: Region
    sector: Region
    roi: Region | None
    centre: np.ndarray | None
    is_volume: bool

    @classmethod
    def of(cls, case: LoadedCase, blanked: Scan) -> "Crop":
        """Measure the boxes. `blanked` is the case's lead scan without its surround."""
        scan = full_region(blanked)
        roi = scan.around(case.roi) if case.roi else None
        return cls(scan, _sector_region(blanked), roi, case.centre, blanked.kind == "volume")

    def region(self, box: tuple[float, ...] | None, roi_margin: float, to_sector: bool) -> Region:
        """Choose the crop: the ROI, or else the sector or the scan, and then any centre and any box in mm."""
        region = self.sector if to_sector else self.scan
        if self.roi:
            margins = np.array([roi_margin if self.is_volume else 1, roi_margin, roi_margin])
            region = replace(self.roi, extent=self.roi.extent * margins)
        region = region if self.centre is None else replace(region, centre=self.centre)
        return region.with_box(box) if box else region


def preprocess(case: LoadedCase, plan: Preprocessing) -> tuple[np.ndarray, Grid]:
    """Give the case as float16 channels × slices × rows × columns, and their grid. A missing scan is all zeros."""
    scans = {column: without_surround(scan, plan.sector_of(column)) for column, scan in case.scans.items()}
    lead, channels = scans[case.lead_column], []
    if isinstance(plan.grid, FixedShape):
        region = Crop.of(case, lead).region(plan.grid.box, plan.grid.roi_margin, plan.sector.enabled)
        grid = Grid(region.grid(plan.grid.shape, plan.grid.min_pixel), plan.grid.shape)
    else:
        grid = spaced_grid(lead, plan.grid)
    for column, expected in plan.inputs.items():
        if not (scan := scans.get(column)):
            channels.append(np.zeros((expected.channels, *grid.shape), np.float16))
            continue
        is_aligned = isinstance(plan.grid, FixedSpacing) or _lies_on(scan, lead, has_roi=bool(case.roi))
        affine = grid.affine if is_aligned else _sector_region(scan).grid(grid.shape)
        resampled = with_channels(resample(scan, affine, grid.shape), expected.channels)
        resampled *= (expected.suv and scan.suv_factor) or 1
        with error_location(case.row.place(column)):
            if np.isnan(resampled).all():
                raise InputError("this volume does not overlap the first in world space. Register it first.")
            channels.append(normalise(resampled, expected).astype(np.float16))
    return np.concatenate(channels), grid


def spaced_grid(lead: Scan, plan: FixedSpacing) -> Grid:
    """Give the grid that covers a scan at the plan's spacing."""
    region = full_region(lead, plan.plane)
    slices, pixel = round(region.extent[0] / region.voxel[0]), max(region.extent[1:]) / plan.side
    if plan.spacing and lead.in_mm:
        thickness, pixel = plan.spacing
        is_near = 1 / plan.slice_tolerance <= region.voxel[0] / thickness <= plan.slice_tolerance
        if lead.kind == "volume" and (plan.slices == "resampled" or (plan.slices == "kept if near" and not is_near)):
            slices = max(1, round(region.extent[0] / thickness))
    shape = (slices, *np.ceil(region.extent[1:] / pixel - 1e-3).astype(int).tolist())
    return Grid(region.grid(shape, pixel), shape)


def _lies_on(scan: Scan, lead: Scan, *, has_roi: bool) -> bool:
    """Say whether a scan shares the lead's crop. One that does not, such as a clip beside a volume, fills the grid."""
    is_alike = scan.shape == lead.shape and (scan is lead or scan.sector is None or has_roi)
    return scan.kind == lead.kind and (scan.kind == "volume" or is_alike)


def _sector_region(scan: Scan) -> Region:
    region = full_region(scan)
    return region if scan.sector is None else region.around(Scan("photograph", scan.sector, scan.affine))
