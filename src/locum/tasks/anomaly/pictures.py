"""One slice at every step, from the source to the mask."""

import numpy as np
from matplotlib import colormaps

from locum.images.overlays import draw_masks, to_rgb, upscale
from locum.tasks.anomaly.postprocessing import Maps
from locum.tasks.anomaly.preparation import Cropped

LEAST_SIDE = 192


def side_by_side(cropped: Cropped, maps: Maps, predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Of the slice with most lesion or, in a healthy scan, with the highest scores."""
    index = int((reference if reference.any() else maps.score).sum(axis=(1, 2)).argmax())
    zoom = -(-LEAST_SIDE // max(cropped.grid.shape[1:]))
    real, source = cropped.scans[:2, index].astype(np.float32)
    region, healthy, uncertainty = cropped.region[index], maps.healthy[index], maps.uncertainty[index]
    low, high = np.percentile(real, (1, 99.5))

    def coloured(name: str, values: np.ndarray) -> np.ndarray:
        return colormaps[name](upscale(values, zoom))[..., :3] * region.repeat(zoom, 0).repeat(zoom, 1)[..., None]

    shown = to_rgb(upscale(real, zoom)[None], low, high)
    panels = [
        to_rgb(upscale(source, zoom)[None], *np.percentile(source, (1, 99.5))),
        shown,
        to_rgb(upscale(np.where(region, healthy, low), zoom)[None], low, high),
        coloured("RdBu_r", 0.5 + (real - healthy) / max(high - low, 1e-6)),
        coloured("viridis", uncertainty / max(np.percentile(maps.uncertainty[cropped.region], 99), 1e-6)),
        draw_masks(shown, reference[index], predicted[index], zoom),
    ]
    return np.hstack(panels)
