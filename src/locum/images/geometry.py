"""Regions of a scan in world space, and resampling onto them."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import io_orientation
from scipy import ndimage

from locum.images.scan import Scan

AXIAL = 2
TOLERANCE = 1e-9
THICK_SLICE_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class Region:
    """A box whose axes run across slices (or frames), down rows and along columns. Lengths are in mm or pixels."""

    directions: np.ndarray  # 3 × 3. Each column is the unit vector of one axis.
    centre: np.ndarray
    extent: np.ndarray
    voxel: np.ndarray  # The scan's own spacing along each axis.

    def with_box(self, sides_ras: tuple[float, ...]) -> "Region":
        """Return a box with the same centre and these side lengths: left-right, back-front and foot-head."""
        ras_axes = io_orientation(from_matvec(self.directions))[:, 0].astype(int)
        return replace(self, extent=np.asarray(sides_ras, float)[ras_axes])

    def around(self, mask: Scan) -> "Region":
        """Return the bounding box of a mask, which may be on another grid. A 2D mask applies to all of a clip."""
        [box] = ndimage.find_objects((mask.channels > 0).any(axis=0).astype(np.uint8))
        edges = [(axis.start - 0.5, axis.stop - 0.5) for axis in box]
        corners = np.linalg.solve(self.directions, apply_affine(mask.affine, list(product(*edges))).T)
        centre = self.directions @ corners.mean(axis=1)
        extent = np.ptp(corners, axis=1)
        if mask.kind != "volume":
            centre[0], extent[0] = self.centre[0], self.extent[0]
        return replace(self, centre=centre, extent=extent)

    def grid(self, shape: tuple[int, ...], finest: float = 0.0) -> np.ndarray:
        """Return the affine of a grid that covers the region, with square pixels of spacing `finest` or more."""
        pixel = max(finest, *(self.extent[1:] / shape[1:]))
        steps = self.directions * [self.extent[0] / shape[0], pixel, pixel]
        return from_matvec(steps, self.centre - steps @ ((np.array(shape) - 1) / 2))


def acquired_plane(scan: Scan) -> int:
    """Return the RAS axis that the slices are stacked along: axial, unless they are clearly thick along another."""
    spacing, ras_axes = voxel_sizes(scan.affine), io_orientation(scan.affine)[:, 0]
    thickest = max(range(3), key=lambda axis: (scan.shape[axis] == 1, round(spacing[axis], 3), ras_axes[axis]))
    is_clear = scan.shape[thickest] == 1 or spacing[thickest] > THICK_SLICE_RATIO * np.median(spacing)
    return int(ras_axes[thickest]) if is_clear else AXIAL


def full_region(scan: Scan, plane: int | None = None) -> Region:
    """Return the region that covers a whole scan, sliced along the RAS axis `plane` or else as it was acquired.

    The result does not depend on whether the volume is stored flipped or with its axes permuted.
    """
    spacing = voxel_sizes(scan.affine)
    directions = scan.affine[:3, :3] / spacing
    order = [0, 1, 2]
    if scan.kind == "volume":
        ras_axes, sign = io_orientation(scan.affine).T
        slice_axis = acquired_plane(scan) if plane is None else plane
        order.sort(key=lambda axis: (ras_axes[axis] != slice_axis, -ras_axes[axis]))
        directions = -directions * sign  # Radiological view: head or front at the top, right on the left.
    centre = apply_affine(scan.affine, (np.array(scan.shape) - 1) / 2)
    return Region(directions[:, order], centre, (spacing * scan.shape)[order], spacing[order])


def contains(scan: Scan, points: np.ndarray) -> np.ndarray:
    """Return whether each of the world-space points (... × 3) lies inside the scan."""
    index = apply_affine(np.linalg.inv(scan.affine), points)
    return ((index >= -0.5) & (index <= np.array(scan.shape) - 0.5)).all(axis=-1)


def overlap(one: Scan, other: Scan) -> float:
    """Return the fraction of the smaller of two volumes that lies inside the larger, in world space."""

    def fraction_inside(inner: Scan, outer: Scan) -> float:
        points = (np.indices((8, 8, 8)).reshape(3, -1).T + 0.5) / 8 * inner.shape - 0.5
        return float(contains(outer, apply_affine(inner.affine, points)).mean())

    return max(fraction_inside(one, other), fraction_inside(other, one))


def crop_or_pad(array: np.ndarray, corner: np.ndarray, shape: np.ndarray, outside: int | None = None) -> np.ndarray:
    """Crop the last three axes to a box that overlaps the array. Pad with `outside`, or else with edge values."""
    start = np.maximum(corner, 0)
    slices, rows, columns = map(slice, start, corner + shape)
    inner = array[..., slices, rows, columns]
    before = start - corner
    widths = [*[(0, 0)] * (array.ndim - 3), *zip(before, shape - before - inner.shape[-3:], strict=True)]
    return np.pad(inner, widths, "edge") if outside is None else np.pad(inner, widths, constant_values=outside)


def regrid(
    array: np.ndarray, affine: np.ndarray, grid: np.ndarray, shape: tuple[int, ...], *, outside: int | None = None
) -> np.ndarray:
    """Resample an array to `grid`: linearly, or by nearest neighbour if `outside` gives a label for padding."""
    to_index = np.linalg.inv(affine) @ grid
    if outside is None:
        return _affine_sample(array, to_index, shape, order=1, mode="nearest")
    return _affine_sample(array, to_index, shape, order=0, mode="grid-constant", cval=outside)


def _affine_sample(
    array: np.ndarray, to_index: np.ndarray, shape: tuple[int, ...], order: int, **padding: Any
) -> np.ndarray:
    """Apply an affine transform, with SciPy's much faster paths for per-axis scaling and for no interpolation."""
    matrix, offset = to_index[:3, :3], to_index[:3, 3]
    if is_integer := np.abs(to_index - to_index.round()).max() < TOLERANCE:
        order = 0
    if np.count_nonzero(np.abs(matrix) > TOLERANCE) == 3:
        axes = np.abs(matrix).argmax(axis=0)
        array, matrix, offset = array.transpose(axes), matrix[axes, range(3)], offset[axes]
        if is_integer and array.shape == tuple(shape):  # A transpose and flips may be all that is needed.
            is_flipped = matrix < 0
            if np.allclose(np.abs(matrix), 1) and np.allclose(offset, is_flipped * (np.array(shape) - 1)):
                return np.flip(array, tuple(np.flatnonzero(is_flipped))).copy()
    return ndimage.affine_transform(array, matrix, offset, shape, order=order, **padding)


def resample(scan: Scan, grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a scan to `grid`. The result is channels × `shape`, with NaN outside the scan."""
    to_index = np.linalg.inv(scan.affine) @ grid
    # Blur before downsampling to avoid aliasing. Clips take the nearest frame, since interpolation smears motion.
    sigma = np.maximum(np.linalg.norm(to_index[:3, :3], axis=1) - 1, 0) / 2
    source = scan.channels
    if scan.kind == "clip":
        frames = np.rint(to_index[0, 0] * np.arange(shape[0]) + to_index[0, 3]).astype(int)
        source = source[:, frames.clip(0, scan.shape[0] - 1)]
        sigma[0], to_index[0] = 0, (1, 0, 0, 0)
    blurred = (ndimage.gaussian_filter(each.astype(np.float32), sigma.round(3), mode="nearest") for each in source)
    channels = [_affine_sample(channel, to_index, shape, order=1, mode="nearest") for channel in blurred]
    inside = _affine_sample(np.ones(source.shape[1:], np.uint8), to_index, shape, order=0, mode="grid-constant")
    return np.where(inside, np.stack(channels), np.nan)
