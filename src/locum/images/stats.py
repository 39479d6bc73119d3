"""Summary statistics that characterise a scan without revealing its anatomy."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.images.geometry import full_region
from locum.images.scan import Kind, Scan

SAMPLE_SIDE = 48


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
        notices=scan.notices,
    )
