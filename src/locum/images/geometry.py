"""Regions of a scan in world space, and resampling onto them."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import io_orientation
from scipy import ndimage

from locum.errors import InputError
from locum.images.scan import Scan

AXIAL = 2
ROUNDING = 1e-9
THICK_SLICE_RATIO = 1.5
MASK_MARGIN = 1.2  # What borders an organ often matters too.


@dataclass(frozen=True, eq=False)
class Region:
    """A box whose axes run across slices (or frames), down rows and along columns. Lengths are in mm or pixels."""

    directions: np.ndarray  # A unit vector in each column.
    centre: np.ndarray
    extent: np.ndarray
    voxel: np.ndarray  # The scan's own spacing along each axis.

    def with_box(self, sides_ras: tuple[float, ...]) -> "Region":
        """The same centre, with these sides from left to right, back to front and foot to head."""
        nearest = io_orientation(from_matvec(self.directions))[:, 0].astype(int)
        return replace(self, extent=np.asarray(sides_ras, float)[nearest])

    def around(self, mask: Scan, margin: float = MASK_MARGIN) -> "Region":
        """The box around a mask, which may be on another grid. A 2D mask holds for every frame of a clip."""
        found = ndimage.find_objects((mask.channels > 0).any(axis=0).astype(np.uint8))
        if not found:
            raise InputError("the mask is empty. Draw the region, or empty this cell to leave the case out.")
        edges = [(axis.start - 0.5, axis.stop - 0.5) for axis in found[0]]
        corners = np.linalg.solve(self.directions, apply_affine(mask.affine, list(product(*edges))).T)
        centre = self.directions @ corners.mean(axis=1)
        extent = np.ptp(corners, axis=1) * margin
        if mask.kind != "volume":
            centre[0], extent[0] = self.centre[0], self.extent[0]
        return replace(self, centre=centre, extent=extent)

    def grid(self, shape: tuple[int, ...], finest: float = 0.0) -> np.ndarray:
        """The affine of a grid that covers the region, with square pixels of at least `finest` a side."""
        pixel = max(finest, *(self.extent[1:] / shape[1:]))
        steps = self.directions * [self.extent[0] / shape[0], pixel, pixel]
        return from_matvec(steps, self.centre - steps @ ((np.array(shape) - 1) / 2))


def acquired_plane(scan: Scan) -> int:
    """The RAS axis that a volume's slices are stacked along: axial, unless they are clearly thick along another."""
    voxel, nearest = voxel_sizes(scan.affine), io_orientation(scan.affine)[:, 0]
    thickest = max(range(3), key=lambda axis: (scan.shape[axis] == 1, round(voxel[axis], 3), nearest[axis]))
    is_clear = scan.shape[thickest] == 1 or voxel[thickest] > THICK_SLICE_RATIO * np.median(voxel)
    return int(nearest[thickest]) if is_clear else AXIAL


def full_region(scan: Scan, plane: int | None = None) -> Region:
    """All of a scan, sliced along the RAS axis `plane` or as it was acquired.

    A volume gives the same region however it is stored: flipped or with its axes permuted.
    """
    voxel = voxel_sizes(scan.affine)
    directions = scan.affine[:3, :3] / voxel
    order = [0, 1, 2]
    if scan.kind == "volume":
        nearest, sign = io_orientation(scan.affine).T
        across = acquired_plane(scan) if plane is None else plane
        order.sort(key=lambda axis: (nearest[axis] != across, -nearest[axis]))
        directions = -directions * sign  # As radiologists show it: head or front at the top, right on the left.
    centre = apply_affine(scan.affine, (np.array(scan.shape) - 1) / 2)
    return Region(directions[:, order], centre, (voxel * scan.shape)[order], voxel[order])


def contains(scan: Scan, points: np.ndarray) -> np.ndarray:
    index = apply_affine(np.linalg.inv(scan.affine), points)
    return ((index >= -0.5) & (index <= np.array(scan.shape) - 0.5)).all(axis=-1)


def overlap(one: Scan, other: Scan) -> float:
    """The share of the smaller of two volumes that lies inside the larger, in world space."""

    def share(inner: Scan, outer: Scan) -> float:
        points = (np.indices((8, 8, 8)).reshape(3, -1).T + 0.5) / 8 * inner.shape - 0.5
        return float(contains(outer, apply_affine(inner.affine, points)).mean())

    return max(share(one, other), share(other, one))


def crop_or_pad(array: np.ndarray, corner: np.ndarray, shape: np.ndarray, outside: int | None = None) -> np.ndarray:
    """A box of the last three axes that overlaps the array. Beyond it is the value `outside`, or else its edge."""
    start = np.maximum(corner, 0)
    slices, rows, columns = map(slice, start, corner + shape)
    inner = array[..., slices, rows, columns]
    before = start - corner
    widths = [*[(0, 0)] * (array.ndim - 3), *zip(before, shape - before - inner.shape[-3:], strict=True)]
    return np.pad(inner, widths, "edge") if outside is None else np.pad(inner, widths, constant_values=outside)


def regrid(
    array: np.ndarray, affine: np.ndarray, grid: np.ndarray, shape: tuple[int, ...], *, outside: int | None = None
) -> np.ndarray:
    """Moves a map to a grid. Given a label for `outside`, it takes the nearest voxel; otherwise it interpolates."""
    to_index = np.linalg.inv(affine) @ grid
    if outside is None:
        return _sampled(array, to_index, shape, order=1, mode="nearest")
    return _sampled(array, to_index, shape, order=0, mode="grid-constant", cval=outside)


def _sampled(array: np.ndarray, to_index: np.ndarray, shape: tuple[int, ...], order: int, **edge: Any) -> np.ndarray:
    """SciPy is several times faster if each axis is only scaled, and again if nothing has to be interpolated."""
    matrix, offset = to_index[:3, :3], to_index[:3, 3]
    if is_whole := np.abs(to_index - to_index.round()).max() < ROUNDING:
        order = 0
    if np.count_nonzero(np.abs(matrix) > ROUNDING) == 3:
        axes = np.abs(matrix).argmax(axis=0)
        array, matrix, offset = array.transpose(axes), matrix[axes, range(3)], offset[axes]
        if is_whole and array.shape == tuple(shape):  # It may only be stored in another order.
            is_flipped = matrix < 0
            if np.allclose(np.abs(matrix), 1) and np.allclose(offset, is_flipped * (np.array(shape) - 1)):
                return np.flip(array, tuple(np.flatnonzero(is_flipped))).copy()
    return ndimage.affine_transform(array, matrix, offset, shape, order=order, **edge)


def resample(scan: Scan, grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The scan on a grid, as channels × `shape`, with NaN wherever the grid leaves the scan."""
    to_index = np.linalg.inv(scan.affine) @ grid
    # Blur before shrinking, or fine texture aliases. Frames are picked whole, since blending them smears motion.
    sigma = np.maximum(np.linalg.norm(to_index[:3, :3], axis=1) - 1, 0) / 2
    source = scan.channels
    if scan.kind == "clip":
        frames = np.rint(to_index[0, 0] * np.arange(shape[0]) + to_index[0, 3]).astype(int)
        source = source[:, frames.clip(0, scan.shape[0] - 1)]
        sigma[0], to_index[0] = 0, (1, 0, 0, 0)
    channels = [
        _sampled(
            ndimage.gaussian_filter(channel.astype(np.float32), sigma.round(3), mode="nearest"),
            to_index,
            shape,
            order=1,
            mode="nearest",
        )
        for channel in source
    ]
    inside = _sampled(np.ones(source.shape[1:], np.uint8), to_index, shape, order=0, mode="grid-constant")
    return np.where(inside, np.stack(channels), np.nan)
