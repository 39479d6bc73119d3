"""Pictures of a mask on its scan."""

import numpy as np
from scipy import ndimage

from locum.tasks.segment.labels import UNKNOWN

SHOWN = 3
LEAST_SIDE = 256
REFERENCE, PREDICTED = (0.0, 0.55, 1.0), (0.9, 0.62, 0.0)
TINT = 0.25
LINE = 2  # Pixels.


def overlay(scan: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The slices with the most lesion or error, side by side: the reference in outline, the prediction tinted."""
    reference = reference * (reference != UNKNOWN)
    interest = np.count_nonzero(reference | predicted, axis=(1, 2))
    low, high = np.percentile(scan, (1, 99.5))
    panels = []
    for index in sorted(np.argsort(-interest, kind="stable")[:SHOWN]):
        zoom = max(1, LEAST_SIDE // max(scan.shape[2:]))
        channels = ndimage.zoom(
            scan[:, index].astype(np.float32), (1, zoom, zoom), order=1, grid_mode=True, mode="nearest"
        )
        picture = np.moveaxis((channels - low) / max(high - low, 1e-6), 0, -1).clip(0, 1) * np.ones(3)
        truth, guess = (labels[index].repeat(zoom, 0).repeat(zoom, 1) for labels in (reference, predicted))
        picture[guess > 0] += TINT * (PREDICTED - picture[guess > 0])
        for labels, colour in ((guess, PREDICTED), (truth, REFERENCE)):
            picture[labels > ndimage.minimum_filter(labels, 2 * LINE + 1)] = colour
        panels.append(picture)
    return np.hstack(panels)
