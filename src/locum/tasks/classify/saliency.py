"""Where a classifier looked, found by covering parts of the scan. It needs no gradient, so any runtime can do it."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from locum.images.geometry import resample
from locum.images.scan import Scan
from locum.images.writing import write_picture, write_volume

CELLS = 8  # A side of the plane is cut into this many, and a window covers two by two of them.
SLABS = 4
BATCH = 8
PANELS = 4
HEAT = np.array([1.0, 0.35, 0.0])


def occlusion_map(prepared: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """How much covering each place weakens the favoured class, from 0 to 1, on the prepared grid.

    Windows are covered through all slices, and slabs across the whole plane. Their product stands for a search in
    three dimensions, at a quarter of its cost.
    """
    shape = prepared.shape[1:]
    rows, columns = (np.linspace(0, side, CELLS + 1).astype(int) for side in shape[1:])
    depths = np.linspace(0, shape[0], min(SLABS, shape[0]) + 1).astype(int)
    corners = list(product(range(CELLS - 1), repeat=2))
    windows = [np.s_[:, rows[i] : rows[i + 2], columns[j] : columns[j + 2]] for i, j in corners]
    slabs = [np.s_[depths[i] : depths[i + 1], :, :] for i in range(len(depths) - 1)]

    uncovered = logits_of(prepared[None])
    favoured = int(uncovered.argmax())

    def lead(logits: np.ndarray) -> np.ndarray:
        return logits[:, favoured] - np.delete(logits, favoured, axis=1).max(axis=1)

    places, drops = windows + slabs, []
    for start in range(0, len(places), BATCH):
        covered = np.repeat(prepared[None], len(places[start : start + BATCH]), axis=0)
        for copy, place in zip(covered, places[start:], strict=False):
            copy[:, *place] = 0  # The scan's mean.
        drops += list((lead(uncovered) - lead(logits_of(covered))).clip(min=0))

    in_plane, covers, by_slab = np.zeros((3, *shape), np.float32)
    for place, drop in zip(windows, drops, strict=False):
        in_plane[place] += drop
        covers[place] += 1
    for place, drop in zip(slabs, drops[len(windows) :], strict=True):
        by_slab[place] = drop
    heat = in_plane / covers * (by_slab if by_slab.any() else 1)
    heat = ndimage.gaussian_filter(heat, (0, shape[1] / CELLS / 2, shape[2] / CELLS / 2))
    return heat / max(heat.max(), 1e-12)


def contact_sheet(prepared: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Slices spread through the first channel: plain above, and with the heat below."""
    count = min(PANELS, len(heat))
    shown = ((np.arange(count) + 0.5) * len(heat) / count).astype(int)
    grey = np.hstack(list(_to_unit(prepared[0])[shown]))
    return np.vstack([_overlay(grey, np.zeros_like(grey)), _overlay(grey, np.hstack(list(heat[shown])))])


def write_saliency(stem: Path, heat: np.ndarray, grid: np.ndarray, scan: Scan) -> Path:
    """A volume's map goes on its own grid, as NIfTI. A clip's is drawn on its most telling frame, at full size."""
    on_grid = Scan("volume", heat, grid)
    if scan.kind == "volume":
        path = stem.with_name(f"{stem.name}_saliency.nii.gz")
        write_volume(path, np.nan_to_num(resample(on_grid, scan.affine, scan.shape)[0]), scan.affine)
        return path
    frame = int(np.clip(round(grid[0, 0] * heat.sum(axis=(1, 2)).argmax() + grid[0, 3]), 0, scan.shape[0] - 1))
    at_frame = np.eye(4)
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
