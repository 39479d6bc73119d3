"""Pictures of a mask on its scan."""

import numpy as np

from locum.images.overlays import draw_masks, to_rgb, upscale
from locum.tasks.segment.labels import UNKNOWN

SHOWN = 3
LEAST_SIDE = 256


def overlay(scan: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The slices with the most lesion or error, side by side: the reference in outline, the prediction tinted."""
    reference = reference * (reference != UNKNOWN)
    interest = np.count_nonzero(reference | predicted, axis=(1, 2))
    if reference.any():  # Else a miss could be hidden by larger false alarms.
        interest[np.count_nonzero(reference, axis=(1, 2)).argmax()] = interest.max() + 1
    low, high = np.percentile(scan, (1, 99.5))
    zoom, panels = max(1, LEAST_SIDE // max(scan.shape[2:])), []
    for index in sorted(np.argsort(-interest, kind="stable")[:SHOWN]):
        picture = to_rgb(np.array([upscale(channel, zoom) for channel in scan[:, index]]), low, high)
        panels.append(draw_masks(picture, reference[index], predicted[index], zoom))
    return np.hstack(panels)
