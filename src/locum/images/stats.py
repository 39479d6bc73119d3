"""Summary statistics that characterise a scan without revealing its anatomy."""

from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from scipy import ndimage

from locum.images.geometry import full_region
from locum.images.scan import Kind, Scan

SAMPLE_SIDE = 48
# These define `appearance`. Saved models hold weights for it, so a change needs a new model format.
APPEARANCE_SLICES, APPEARANCE_SIDE = 12, 64
SHELLS = ((0, 0.15), (0.15, 0.35), (0.35, 1))  # Depths below the body's outline, as shares of the greatest.
PERCENTILES = (0.2, 2, 10, 25, 50, 75, 90, 98, 99.8)
BLURS = (1, 3)
APPEARANCE_SIZE = len(SHELLS) * (len(PERCENTILES) + 3 * len(BLURS))


@dataclass(frozen=True)
class ImageStats:
    kind: Kind
    shape: tuple[int, ...]  # Slices or frames, rows and columns.
    spacing: tuple[float, ...] | None  # In mm, in that order.
    in_colour: bool
    mean: float
    low: float  # The 1st percentile.
    high: float  # The 99th percentile.
    # These three are measured after scaling `low` to 0 and `high` to 1, so they do not depend on intensity units.
    dark_share: float  # The fraction of pixels below 0.1.
    roughness: float  # The mean in-plane gradient, divided by the standard deviation.
    border: float  # The mean intensity at the edges of the slices.
    appearance: tuple[float, ...]  # Contrast and texture, which tell one sequence from another.
    notices: tuple[str, ...]


def image_stats(scan: Scan) -> ImageStats:
    region = full_region(scan)
    shape = tuple(np.rint(region.extent / region.voxel).astype(int).tolist())
    to_index = np.linalg.inv(scan.affine)[:3, :3] @ region.directions
    grey = scan.channels[len(scan.channels) // 2].transpose(np.abs(to_index).argmax(axis=0))
    small = ndimage.zoom(grey, np.minimum(1, SAMPLE_SIDE / np.array(grey.shape)), np.float32, order=0)
    low, high = np.percentile(small, (1, 99))
    scaled = ((small - low) / max(high - low, 1e-12)).clip(0, 1)
    gradients = [np.abs(np.diff(scaled, axis=axis)).mean() for axis in (1, 2) if scaled.shape[axis] > 1]
    return ImageStats(
        kind=scan.kind,
        shape=shape,
        spacing=tuple(region.voxel.tolist()) if scan.in_mm else None,
        in_colour=scan.is_colour,
        mean=float(scan.array.mean()),
        low=float(low),
        high=float(high),
        dark_share=float((scaled < 0.1).mean()),
        roughness=float(np.mean(gradients or [0]) / max(scaled.std(), 1e-6)),
        border=float((scaled[:, [0, -1]].mean() + scaled[:, :, [0, -1]].mean()) / 2),
        appearance=_appearance(grey),
        notices=scan.notices,
    )


def _appearance(grey: np.ndarray) -> tuple[float, ...]:
    """Describe contrast and texture from the skin inwards, whatever the intensities' scale and offset."""
    chosen = np.unique(((np.arange(APPEARANCE_SLICES) + 0.5) * len(grey) / APPEARANCE_SLICES).astype(int))
    slices, size = grey[chosen].astype(np.float32), (APPEARANCE_SIDE, APPEARANCE_SIDE)
    small = np.stack([cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in slices])
    low, high = np.percentile(small, (1, 99))
    if high <= low:
        return (0.0,) * APPEARANCE_SIZE
    scaled = (small - low) / (high - low)
    body = np.stack([ndimage.binary_fill_holes(each) for each in scaled > 0.1])
    depth = np.stack([ndimage.distance_transform_edt(np.pad(each, 1))[1:-1, 1:-1] for each in body])
    tissue = max(np.median(scaled[body]), 0.1)
    blurred = [scaled, *(ndimage.gaussian_filter(scaled, (0, sigma, sigma)) for sigma in BLURS)]
    features = []
    for outer, inner in SHELLS:
        shell = (depth > outer * depth.max()) & (depth <= inner * depth.max())
        shell = shell if shell.any() else body
        levels = np.percentile(scaled[shell], PERCENTILES)
        features += list(levels / (np.abs(levels) + tissue))
        for sharp, smooth in pairwise(blurred):  # The detail's strength, skewness and lightness of tails.
            least, lower, middle, upper, most = np.percentile((sharp - smooth)[shell], (2, 25, 50, 75, 98))
            width = most - least + 1e-3
            features += [width / (width + tissue), (most + least - 2 * middle) / width, (upper - lower) / width]
    return tuple(map(float, features))
