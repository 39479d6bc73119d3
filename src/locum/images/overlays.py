"""Drawing of slices with mask overlays."""

from colorsys import hsv_to_rgb

import numpy as np
from scipy import ndimage

REFERENCE_COLOUR, PREDICTED_COLOUR = (0.0, 0.55, 1.0), (0.9, 0.62, 0.0)
FILL_OPACITY = 0.25
STRUCTURE_OPACITY = 0.45  # A fill that has no outline of its own must be stronger.
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ((230, 159, 0), (0, 158, 115), (204, 121, 167), (86, 180, 233), (240, 228, 66), (213, 94, 0), (0, 114, 178))
OUTLINE_WIDTH = 2  # Pixels.


def structure_colour(index: int) -> tuple[int, ...]:
    """Give the 8-bit RGB colour of a model's structure, from 0. It is the same in every picture and file."""
    if index < len(COLOURS):
        return COLOURS[index]
    return tuple(round(255 * each) for each in hsv_to_rgb(0.618034 * index % 1, 0.5 + 0.25 * (index % 3), 0.95))


def upscale(plane: np.ndarray, zoom: int) -> np.ndarray:
    return ndimage.zoom(plane.astype(np.float32), zoom, order=1, grid_mode=True, mode="nearest")


def to_rgb(channels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Convert 1 or 3 channels × rows × columns to an RGB image, scaling `low` to 0 and `high` to 1."""
    return np.moveaxis((channels - low) / max(high - low, 1e-6), 0, -1).clip(0, 1) * np.ones(3)


def draw_masks(picture: np.ndarray, reference: np.ndarray, predicted: np.ndarray, zoom: int) -> np.ndarray:
    """Outline the reference and fill the prediction, on an RGB picture that is `zoom` times their size."""
    picture = picture.copy()
    reference, predicted = (labels.repeat(zoom, 0).repeat(zoom, 1) for labels in (reference, predicted))
    picture[predicted > 0] += FILL_OPACITY * (PREDICTED_COLOUR - picture[predicted > 0])
    for labels, colour in ((predicted, PREDICTED_COLOUR), (reference, REFERENCE_COLOUR)):
        picture[labels > ndimage.minimum_filter(labels, 2 * OUTLINE_WIDTH + 1)] = colour
    return picture


def draw_structures(picture: np.ndarray, reference: np.ndarray, predicted: np.ndarray, zoom: int) -> np.ndarray:
    """Outline each structure's reference and fill its prediction, in its own colour. Structures are numbered from 1."""
    reference, predicted = (labels.repeat(zoom, 0).repeat(zoom, 1) for labels in (reference, predicted))
    colours = np.array([(0, 0, 0), *map(structure_colour, range(max(reference.max(), predicted.max())))]) / 255
    picture = picture + STRUCTURE_OPACITY * (predicted > 0)[..., None] * (colours[predicted] - picture)
    is_edge = (reference > 0) & (ndimage.morphological_gradient(reference, 2 * OUTLINE_WIDTH + 1) > 0)
    return np.where(is_edge[..., None], colours[reference], picture)
