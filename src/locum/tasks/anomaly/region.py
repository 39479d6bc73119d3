"""Finds the region that is searched for lesions, and crops and scales a case to it, in training and prediction."""

import math
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from locum.cohort.table import Row
from locum.errors import InputError
from locum.images.geometry import regrid
from locum.images.masks import drawn_slices
from locum.images.scan import Scan
from locum.preprocessing.loading import Columns, LoadedCase, load_as_planned
from locum.preprocessing.normalisation import AIR
from locum.preprocessing.plan import FixedSpacing, Input, Preprocessing
from locum.preprocessing.resampling import Grid, preprocess
from locum.tasks.anomaly.config import SearchRegion


@dataclass(frozen=True, eq=False)
class CroppedCase:
    """A case on the `grid` that the generator sees. Arrays named `native` are on the grid of the target's file."""

    loaded: LoadedCase
    grid: Grid
    scans: np.ndarray  # The target and then each source, as sequences × slices × rows × columns.
    region: np.ndarray  # The voxels that are searched.
    unseen: float  # The share of the ROI or the body that is not searched, since a scan does not cover it.
    native_region: np.ndarray
    native_lesions: np.ndarray  # It is empty if no mask was read.
    native_healthy: np.ndarray  # It is true throughout each slice that has no lesion.

    def to_native(self, values: np.ndarray) -> np.ndarray:
        """Resample a map to the target's grid, with zeros outside the region."""
        target = self.loaded.lead
        return regrid(values.astype(np.float32), self.grid.affine, target.affine, target.shape) * self.native_region

    def from_native(self, mask: np.ndarray) -> np.ndarray:
        return _regridded(mask, self.loaded.lead.affine, self.grid)


def load_cropped(row: Row, scans: Preprocessing, plan: SearchRegion, roi: str | None, mask: str | None) -> CroppedCase:
    """Read, register and preprocess a row's scans, and crop them to its ROI or else to the inside of the body."""
    case = load_as_planned(row, Columns(tuple(scans.columns), mask, roi, voxelwise=True), scans)
    (channels, grid), native = preprocess(case, scans), Grid.of(case.lead)
    channels = channels.astype(np.float32)
    wanted = _mask_on(case.roi, grid) if case.roi else inner_body(channels, plan)
    region = wanted & ~blank_slices(channels, plan)[:, None, None]
    for scan in case.scans.values():
        region &= _regridded(np.ones(scan.shape, bool), scan.affine, grid)
    if not region.any():
        what = "its region of interest is empty, or lies" if case.roi else "no body was found, or it lies"
        raise InputError(f"{row.place()}: {what} outside one of its scans. Check that they are all this case's.")

    [box] = ndimage.find_objects(ndimage.maximum_filter(region, 2 * plan.margin + 1, axes=(1, 2)).view(np.uint8))
    scaled = [_scaled(each[box], region[box], plan, own) for each, own in zip(channels, scans.channels, strict=True)]
    lesions = _mask_on(case.mask, native) if case.mask else np.zeros(native.shape, bool)
    assert isinstance(scans.grid, FixedSpacing)
    return CroppedCase(
        loaded=case,
        grid=Grid(grid.affine @ from_matvec(np.eye(3), [side.start for side in box]), region[box].shape),
        scans=np.array(scaled, np.float16),
        region=region[box],
        unseen=1 - region.sum() / wanted.sum(),
        native_region=_regridded(region, grid.affine, native) & (_mask_on(case.roi, native) if case.roi else True),
        native_lesions=lesions,
        native_healthy=_healthy_slices(lesions, native, scans.grid.plane),
    )


def inner_body(channels: np.ndarray, plan: SearchRegion) -> np.ndarray:
    """Give the mask of the body without any skin, found slice by slice in sequences × slices × rows × columns."""
    tissue = (channels > plan.tissue_level).any(axis=0)
    gap = 2 * round(plan.body_gap * max(tissue.shape[1:]) / 2) + 1
    padded = np.pad(tissue, ((0, 0), (gap, gap), (gap, gap)))
    closed = ndimage.minimum_filter(ndimage.maximum_filter(padded, gap, axes=(1, 2)), gap, axes=(1, 2))
    depth = np.stack([ndimage.distance_transform_edt(ndimage.binary_fill_holes(each)) for each in closed])
    depth = depth[:, gap:-gap, gap:-gap]
    has_rim = plan.rim == "always" or any(has_skin(channel, depth, plan) for channel in channels)
    return depth > has_rim * plan.body_rim * depth.max()


def has_skin(scan: np.ndarray, depth: np.ndarray, plan: SearchRegion) -> bool:
    """Say whether the body ends in a bright layer of skin or fat, from the mean value at each depth in pixels.

    A stripped brain may end in bright fluid too. So if the background was masked, a dark skull must lie under it.
    """
    layers = np.ceil(depth).astype(int)
    means = np.bincount(layers.ravel(), scan.ravel())[1:] / np.bincount(layers.ravel())[1:].clip(1)
    if len(outer := means[: math.ceil(2 * plan.body_rim * len(means)) + 1]) < 2:
        return False
    drop = np.maximum.accumulate(outer) - outer
    rise = means[: max(len(means) * 2 // 3, len(outer))][drop.argmax() :].max() - outer[drop.argmax()]
    is_masked = (layers > 0).all() or np.mean(scan[layers == 0] == scan.min()) > 0.95
    return bool(drop.max() > plan.skin_contrast and (not is_masked or rise > plan.skin_contrast / 2))


def blank_slices(channels: np.ndarray, plan: SearchRegion) -> np.ndarray:
    """Say which slices some sequence lacks, as happens at the ends of a scan that was resampled onto another."""
    shown = np.count_nonzero(channels > plan.tissue_level, axis=(2, 3))
    return shown.min(axis=0) < plan.min_shown * shown.max(axis=0)


def _scaled(scan: np.ndarray, region: np.ndarray, plan: SearchRegion, scale: Input) -> np.ndarray:
    """Bring the region's usual tissue to 0. The paper's z-score also blanks everything outside the region."""
    values = scan[region]
    if scale.keeps_scale and not plan.centres_quantitative:
        return scan
    if plan.scaling == "zscore":
        return (scan - values.mean()) / max(values.std(), 1e-3) * region
    if scale.keeps_scale:
        return scan - np.median(values)
    return (scan - AIR) / max(1 - np.median(values) / AIR, plan.darkest_tissue) + AIR


def _healthy_slices(lesions: np.ndarray, grid: Grid, plane: int | None) -> np.ndarray:
    """Mark every voxel of the slices along the RAS axis `plane` that have no lesion. A 2D image is one slice."""
    healthy = np.ones(grid.shape, bool)
    if plane is None:
        return healthy & ~lesions.any()
    axis, drawn = drawn_slices(Scan("volume", lesions, grid.affine), plane)
    np.moveaxis(healthy, axis, 0)[drawn] = False
    return healthy


def _mask_on(mask: Scan, grid: Grid) -> np.ndarray:
    return _regridded(mask.channels[0] > 0, mask.affine, grid)


def _regridded(mask: np.ndarray, affine: np.ndarray, onto: Grid) -> np.ndarray:
    return regrid(mask.view(np.uint8), affine, onto.affine, onto.shape, outside=0) > 0
