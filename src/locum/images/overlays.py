"""Draws a slice, and masks on it."""

import numpy as np
from scipy import ndimage

REFERENCE, PREDICTED = (0.0, 0.55, 1.0), (0.9, 0.62, 0.0)
TINT = 0.25
LINE = 2  # Pixels.


def upscale(plane: np.ndarray, zoom: int) -> np.ndarray:
    return ndimage.zoom(plane.astype(np.float32), zoom, order=1, grid_mode=True, mode="nearest")


def to_rgb(channels: np.ndarray, low: float, high: float) -> np.ndarray:
    """One channel, or three, as an RGB picture from 0 to 1."""
    return np.moveaxis((channels - low) / max(high - low, 1e-6), 0, -1).clip(0, 1) * np.ones(3)


def draw_masks(picture: np.ndarray, reference: np.ndarray, predicted: np.ndarray, zoom: int) -> np.ndarray:
    """The reference in outline and the prediction tinted, on a picture that is `zoom` times their size."""
    picture = picture.copy()
    truth, guess = (labels.repeat(zoom, 0).repeat(zoom, 1) for labels in (reference, predicted))
    picture[guess > 0] += TINT * (PREDICTED - picture[guess > 0])
    for labels, colour in ((guess, PREDICTED), (truth, REFERENCE)):
        picture[labels > ndimage.minimum_filter(labels, 2 * LINE + 1)] = colour
    return picture
