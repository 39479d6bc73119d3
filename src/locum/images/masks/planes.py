"""Puts structures that were drawn on parallel planes, as in DICOM SEG and RTSTRUCT, on the grid of any scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes

from locum.images.geometry import contains
from locum.images.scan import Scan
from locum.images.structures import Crop

ON_SLICE = 0.25  # The distance from a slice within which a plane is that slice, as a share of the spacing.
MAX_SLICE_MM = 12.0  # A wider gap between two planes is empty space, and not a thick slice.
MAX_SIDE, COARSE_SIDE = 768, 100  # Pixels of the planes that oblique structures, and estimates, are drawn on.


class Figure(Protocol):
    """What one structure has on one plane."""

    @property
    def bounds(self) -> np.ndarray:
        """Give points (n × 3, in RAS mm) whose convex hull holds the figure."""

    def draw(self, to_pixel: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Give a boolean picture of `size`. `to_pixel` (2 × 4) takes RAS mm to its indices."""


def slice_spacing(scan: Scan, normal: np.ndarray) -> float:
    """Give how far a scan's voxels are apart along a direction."""
    return float(np.abs(normal @ scan.affine[:3, :3]).max())


def slice_normals(scan: Scan) -> np.ndarray:
    """Give the unit normal of the slices across each array axis, as rows. Under shear these are not the axes."""
    rows = np.linalg.inv(scan.affine)[:3, :3]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def distinct_planes(depths: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Group positions along a normal into planes. Give the planes' depths in order, and the plane of each position."""
    order = np.argsort(depths)
    plane = np.empty(len(depths), int)
    plane[order] = np.cumsum(np.diff(depths[order], prepend=depths[order[0]]) > tolerance)
    return np.bincount(plane, depths) / np.bincount(plane), plane


@dataclass(frozen=True, eq=False)
class Planes:
    """Parallel planes, each of which stands for a slab of space."""

    normal: np.ndarray
    depths: np.ndarray  # Along the normal, in mm, in order.
    below: np.ndarray  # Where each plane's slab begins and ends.
    above: np.ndarray
    axis: int | None  # The scan's array axis whose slices are parallel to the planes.
    are_slices: bool  # Whether each slab is one of the scan's slices.

    @classmethod
    def of(
        cls, normal: np.ndarray, depths: np.ndarray, scan: Scan, *, is_own: bool, spacing: float | None = None
    ) -> "Planes":
        """Find how thick the planes are.

        Args:
            normal: Their unit normal.
            depths: Every plane of the file, whichever structures are wanted.
            scan: The scan that they will be put on.
            is_own: Whether they are known to be drawn on this scan, so that a slice with no plane is empty.
            spacing: What the file says. It is ignored unless the planes bear it out, since it is often stale.
        """
        tilt = np.linalg.norm(np.cross(slice_normals(scan), normal), axis=1)
        own, gaps = slice_spacing(scan, normal), np.diff(depths)
        is_parallel = tilt.min() * np.linalg.norm(voxel_sizes(scan.affine) * scan.shape) < ON_SLICE * own
        axis = int(tilt.argmin()) if is_parallel else None
        middle = apply_affine(scan.affine, np.array(scan.shape) // 2) @ normal
        on_slices = is_parallel and _are_whole((depths - middle) / own)
        near = np.sort(gaps[gaps <= max(MAX_SLICE_MM, 1.1 * own)])
        if is_parallel and (slabs := _source_slabs(scan, normal, depths, own)):
            return cls(normal, depths, *slabs, axis, are_slices=True)
        if spacing and (len(gaps) or not (is_own and on_slices)) and _are_whole(gaps / spacing, least=1):
            reach = np.full(len(depths) + 1, spacing / 2)
        elif not len(near) or (on_slices and (is_own or len(near) < 2 or near[0] < 1.5 * own)):
            reach = np.full(len(depths) + 1, own / 2)
        else:
            # A series may change its thickness, so a wide gap that repeats is a thick slice too.
            usual, repeats = near[(len(near) - 1) // 2], np.isclose(gaps[1:], gaps[:-1], rtol=0.1)
            is_slice = (gaps < 1.5 * usual) | ((gaps <= near[-1]) & (np.r_[repeats, False] | np.r_[False, repeats]))
            ends = np.where(is_slice, gaps, usual) / 2
            reach = np.r_[ends[0], ends, ends[-1]]
        halves = np.r_[np.inf, gaps / 2, np.inf]
        reach = np.where(reach > 0.9 * halves, halves, reach)  # Neighbours meet exactly, despite rounded positions.
        are_slices = bool(on_slices and np.allclose(reach, own / 2, rtol=ON_SLICE))
        return cls(normal, depths, depths - reach[:-1], depths + reach[1:], axis, are_slices)

    def at(self, depths: np.ndarray) -> np.ndarray:
        """Give the plane whose slab holds each depth, or -1."""
        depths = depths + 1e-4  # A voxel exactly between two planes always goes the same way.
        plane = np.searchsorted(self.below, depths, side="right") - 1
        return np.where(depths < self.above[plane] + 1e-9, plane, -1)

    def sample(self, figures: Mapping[int, Figure], scan: Scan) -> Crop:
        """Give the scan's voxels whose centres lie in one structure, from its figure on each plane."""
        bounds = {plane: figure.bounds for plane, figure in figures.items()}
        points = np.concatenate(
            [
                each + (end[plane] - self.depths[plane]) * self.normal
                for plane, each in bounds.items()
                for end in (self.below, self.above)
            ]
        )
        index = apply_affine(np.linalg.inv(scan.affine), points)
        corner = np.floor(index.min(axis=0)).clip(0, scan.shape).astype(int)
        shape = np.ceil(index.max(axis=0) + 1).clip(0, scan.shape).astype(int) - corner
        if not shape.all():
            return Crop()
        inside, to_world = np.zeros(shape, bool, order="F"), scan.affine @ from_matvec(np.eye(3), corner)
        if self.axis is None:
            self._sample_oblique(figures, to_world, inside)
        else:
            self._sample_parallel(figures, to_world, inside, self.axis)
        return Crop.of(inside, corner)

    def share_outside(self, figures: Mapping[int, Figure], scan: Scan) -> float:
        """Estimate the share of one structure that lies outside the scan."""
        bounds = np.concatenate([figure.bounds for figure in figures.values()])
        if (is_inside := contains(scan, bounds)).all():
            return 0.0
        to_pixel, size = self._lattice(bounds, 0, COARSE_SIDE)
        to_pixel[:, 3] -= 0.5  # No sample then lies on the very edge.
        to_world = np.linalg.inv(np.vstack([to_pixel, [*self.normal, 0], [0, 0, 0, 1]]))
        pixels = [np.argwhere(figure.draw(to_pixel, size)) for figure in figures.values()]
        depths = np.repeat(self.depths[list(figures)], list(map(len, pixels)))
        if len(depths):
            is_inside = contains(scan, apply_affine(to_world, np.column_stack([np.concatenate(pixels), depths])))
        return 1 - float(is_inside.mean())

    def _sample_parallel(
        self, figures: Mapping[int, Figure], to_world: np.ndarray, inside: np.ndarray, axis: int
    ) -> None:
        slices, others = np.moveaxis(inside, axis, 0), [each for each in range(3) if each != axis]
        centres = np.tile(np.array(inside.shape) / 2, (len(slices), 1))
        centres[:, axis] = range(len(slices))
        depths, to_index = apply_affine(to_world, centres) @ self.normal, np.linalg.inv(to_world)[others]
        flatten = np.eye(3) - np.outer(self.normal, self.normal)
        for number, plane in enumerate(self.at(depths).tolist()):
            if plane in figures:
                onto_slice = from_matvec(flatten, depths[number] * self.normal)
                slices[number] = figures[plane].draw(to_index @ onto_slice, slices.shape[1:])

    def _sample_oblique(self, figures: Mapping[int, Figure], to_world: np.ndarray, inside: np.ndarray) -> None:
        """Draw the figures on their own planes, finer than the scan, and look each voxel up there."""
        corners = apply_affine(to_world, np.indices((2, 2, 2)).reshape(3, -1).T * inside.shape - 0.5)
        to_pixel, size = self._lattice(corners, voxel_sizes(to_world).min() / 4, MAX_SIDE)
        stack, position = np.zeros((len(figures) + 1, *size), bool), np.zeros(len(self.depths) + 1, int)
        reached = corners @ self.normal
        for number, (plane, figure) in enumerate(figures.items(), 1):
            if self.above[plane] >= reached.min() and self.below[plane] <= reached.max():
                stack[number], position[plane] = figure.draw(to_pixel, size), number
        to_planes = np.vstack([to_pixel, [*self.normal, 0]]) @ to_world
        first = np.tensordot(to_planes[:, :2], np.indices(inside.shape[:2]), 1) + to_planes[:, 3, None, None]
        for number in range(inside.shape[2]):
            rows, columns, depths = first + number * to_planes[:, 2, None, None]
            inside[..., number] = stack[
                position[self.at(depths)], rows.round().astype(int), columns.round().astype(int)
            ]

    def _lattice(self, points: np.ndarray, pixel: float, max_side: int) -> tuple[np.ndarray, tuple[int, ...]]:
        """Give the map from RAS mm to pixels within the planes, and the size of a picture that holds these points."""
        axes = np.linalg.svd(self.normal[None])[2][1:]
        flat = points @ axes.T
        pixel = max(pixel, np.ptp(flat, axis=0).max() / max_side)
        size = np.ceil(np.ptp(flat, axis=0) / pixel).astype(int) + 1
        return np.column_stack([axes, -flat.min(axis=0)]) / pixel, tuple(size.tolist())


def _source_slabs(
    scan: Scan, normal: np.ndarray, depths: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Give the slabs of planes that lie on the original slices of a series that was resampled to one thickness."""
    frames = set(scan.frames)
    if not 1 < len(frames) < len(scan.frames):
        return None
    slices = np.sort([frame.position * (-1, -1, 1) @ normal for frame in frames])
    nearest = np.abs(depths[:, None] - slices).argmin(axis=1)
    if np.abs(depths - slices[nearest]).max() > ON_SLICE * spacing or len(set(nearest)) < len(nearest):
        return None
    ends = np.r_[slices[0] - spacing, (slices[1:] + slices[:-1]) / 2, slices[-1] + spacing]
    return ends[nearest], ends[nearest + 1]


def _are_whole(values: np.ndarray, least: float = -np.inf) -> bool:
    return bool(((np.abs(values - values.round()) < ON_SLICE) & (values.round() >= least)).all())
