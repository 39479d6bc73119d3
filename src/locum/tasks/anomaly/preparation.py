"""Crops a case to the region that is searched, and scales it there. Training and prediction both come through here."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from locum.cohort.alignment import Aligned
from locum.cohort.preparation import Grid, Preparation
from locum.cohort.table import Row
from locum.errors import InputError
from locum.images.body import blank_slices, inner_body
from locum.images.geometry import regrid
from locum.images.intensity import AIR
from locum.images.scan import Scan
from locum.tasks.anomaly.description import Scaling

MARGIN = 6  # Pixels around the region.
DARKEST_TISSUE = 0.25  # Of the scan's usual tissue. To scale a darker region any further would only magnify its noise.


@dataclass(frozen=True, eq=False)
class Cropped:
    scans: np.ndarray  # The target and then each source, as sequences × slices × rows × columns.
    region: np.ndarray  # What is searched.
    grid: Grid
    own_region: np.ndarray  # The same, on the target's own grid.
    own_grid: Grid
    unseen: float  # The share of the wanted region that some sequence does not cover.

    def to_own_grid(self, values: np.ndarray) -> np.ndarray:
        """Zero outside the region."""
        moved = regrid(values.astype(np.float32), self.grid.affine, self.own_grid.affine, self.own_grid.shape)
        return moved * self.own_region

    def from_own_grid(self, mask: np.ndarray) -> np.ndarray:
        return _moved(mask, self.own_grid, self.grid)


def crop(row: Row, aligned: Aligned, preparation: Preparation, scaling: Scaling) -> Cropped:
    grid, own = preparation.grid(aligned.lead), Grid.of(aligned.lead)
    scans = preparation.prepare(row, aligned).astype(np.float32)
    wanted = mask_on(aligned.roi, grid) if aligned.roi else inner_body(scans)
    seen = np.broadcast_to(~blank_slices(scans)[:, None, None], grid.shape).copy()
    for scan in aligned.scans.values():
        seen &= _moved(np.ones(scan.shape, bool), Grid.of(scan), grid)
    region = wanted & seen
    if not region.any():
        what = "its region of interest is empty, or lies" if aligned.roi else "no body was found, or it lies"
        raise InputError(f"{row.place()}: {what} outside one of its scans. Check that they are all this case's.")

    own_region = _moved(region, grid, own)
    if aligned.roi:
        own_region &= mask_on(aligned.roi, own)
    [box] = ndimage.find_objects(ndimage.maximum_filter(region, 2 * MARGIN + 1, axes=(1, 2)).view(np.uint8))
    scans, inside = scans[:, *box], region[box]
    scaled = [
        _scaled(each, inside, scaling, is_ct=scan.is_ct) for each, scan in zip(scans, preparation.inputs, strict=True)
    ]
    cropped = Grid(grid.affine @ from_matvec(np.eye(3), [side.start for side in box]), inside.shape)
    return Cropped(np.array(scaled, np.float16), inside, cropped, own_region, own, 1 - region.sum() / wanted.sum())


def mask_on(mask: Scan, grid: Grid) -> np.ndarray:
    return _moved(mask.channels[0] > 0, Grid.of(mask), grid)


def _moved(region: np.ndarray, grid: Grid, onto: Grid) -> np.ndarray:
    return regrid(region.view(np.uint8), grid.affine, onto.affine, onto.shape, outside=0) > 0


def _scaled(scan: np.ndarray, region: np.ndarray, scaling: Scaling, *, is_ct: bool) -> np.ndarray:
    """The region's usual tissue comes to 0. The paper also blanks all that lies outside."""
    values = scan[region]
    if scaling == "z-score":
        return (scan - values.mean()) / max(values.std(), 1e-3) * region
    if is_ct:
        return scan - np.median(values)
    return (scan - AIR) / max(1 - np.median(values) / AIR, DARKEST_TISSUE) + AIR
