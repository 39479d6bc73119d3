"""Occlusion saliency maps of a classifier. They need no gradient, so an export can make them too."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from locum.images.geometry import resample
from locum.images.scan import Scan
from locum.images.writing import write_picture, write_volume
from locum.tasks.classify.config import Saliency

BATCH = 8
PANELS = 4
HEAT = np.array([1.0, 0.35, 0.0])


def occlusion_map(scans: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray], plan: Saliency) -> np.ndarray:
    """Map how much covering each place weakens the predicted class, from 0 to 1, on the preprocessed grid.

    Windows are covered through all slices, and slabs across the whole plane. Their product stands for a search in
    three dimensions, at a quarter of its cost.
    """
    shape = scans.shape[1:]
    rows, columns = (np.linspace(0, side, plan.cells + 1).astype(int) for side in shape[1:])
    depths = np.linspace(0, shape[0], min(plan.slabs, shape[0]) + 1).astype(int)
    corners = list(product(range(plan.cells - 1), repeat=2))
    windows = [np.s_[:, rows[i] : rows[i + 2], columns[j] : columns[j + 2]] for i, j in corners]
    slabs = [np.s_[depths[i] : depths[i + 1], :, :] for i in range(len(depths) - 1)]

    uncovered = logits_of(scans[None])
    predicted = int(uncovered.argmax())

    def margin(logits: np.ndarray) -> np.ndarray:
        return logits[:, predicted] - np.delete(logits, predicted, axis=1).max(axis=1)

    places, drops = windows + slabs, []
    for start in range(0, len(places), BATCH):
        covered = np.repeat(scans[None], len(places[start : start + BATCH]), axis=0)
        for copy, place in zip(covered, places[start:], strict=False):
            copy[:, *place] = 0  # The scan's mean.
        drops += list((margin(uncovered) - margin(logits_of(covered))).clip(min=0))

    in_plane, covers, by_slab = np.zeros((3, *shape), np.float32)
    for place, drop in zip(windows, drops, strict=False):
        in_plane[place] += drop
        covers[place] += 1
    for place, drop in zip(slabs, drops[len(windows) :], strict=True):
        by_slab[place] = drop
    heat = in_plane / covers * (by_slab if by_slab.any() else 1)
    heat = ndimage.gaussian_filter(heat, (0, shape[1] / plan.cells / 2, shape[2] / plan.cells / 2))
    return heat / max(heat.max(), 1e-12)


def contact_sheet(scans: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Draw evenly spaced slices of the first channel, plain in the top row and under the heat map in the bottom one."""
    count = min(PANELS, len(heat))
    shown = ((np.arange(count) + 0.5) * len(heat) / count).astype(int)
    grey = np.hstack(list(_to_unit(scans[0])[shown]))
    return np.vstack([_overlay(grey, np.zeros_like(grey)), _overlay(grey, np.hstack(list(heat[shown])))])


def write_saliency(stem: Path, heat: np.ndarray, grid: np.ndarray, scan: Scan) -> Path:
    """Write a volume's map as NIfTI on its own grid, and draw any other on its most salient frame at full size."""
    on_grid = Scan("volume", heat, grid)
    if scan.kind == "volume":
        path = stem.with_name(f"{stem.name}_saliency.nii.gz")
        write_volume(path, np.nan_to_num(resample(on_grid, scan.affine, scan.shape)[0]), scan.affine)
        return path
    frame = int(np.clip(round(grid[0, 0] * heat.sum(axis=(1, 2)).argmax() + grid[0, 3]), 0, scan.shape[0] - 1))
    at_frame = scan.affine.copy()
    at_frame[0, 3] = frame
    plane = np.nan_to_num(resample(on_grid, at_frame, (1, *scan.shape[1:]))[0, 0])
    path = stem.with_name(f"{stem.name}_saliency.png")
    write_picture(path, _overlay(_to_unit(scan.channels[:, frame].mean(axis=0)), plane))
    return path


def _to_unit(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels.astype(np.float32)
    return (pixels - pixels.min()) / max(float(np.ptp(pixels)), 1e-12)


def _overlay(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    opacity = 0.65 * heat[..., None]
    return (1 - opacity) * grey[..., None] + opacity * HEAT
