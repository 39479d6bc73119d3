"""The moving photograph on the fixed one's pixels, a checkerboard of the two, and their mosaic."""

from collections.abc import Sequence

import cv2
import numpy as np

from locum.tasks.match.preparation import filled, outline, resized, shift
from locum.tasks.match.transform import Transform, moved, warp

SQUARES = 8  # To a side.
FEATHER_SIDE = 256
MOST_MARGIN = 1  # Of the fixed photograph's sides, by which a mosaic may reach beyond it.


def warped(moving: np.ndarray, transform: Transform, shape: Sequence[int]) -> np.ndarray:
    """In its own number type. If it shrinks it is averaged first, so that thin vessels don't break up."""
    pixels = moving if moving.dtype in (np.uint8, np.uint16) else moving.astype(np.float32)
    zoom = np.sqrt(abs(np.linalg.det(transform.slopes(transform.centre[None])[0])))
    pixels, scaling = resized(pixels, zoom) if zoom < 0.75 else (pixels, np.eye(3))
    return warp(pixels, lambda points: moved(transform.to_moving(points), scaling), shape, cv2.INTER_CUBIC)


def for_show(pixels: np.ndarray) -> np.ndarray:
    """8-bit RGB."""
    if pixels.dtype != np.uint8:
        pixels = np.rint(255 * (pixels / max(float(pixels.max()), 1e-12)).clip(0)).astype(np.uint8)
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def checkerboard(fixed: np.ndarray, moved_onto_it: np.ndarray) -> np.ndarray:
    """Where the fit is right, vessels run unbroken from square to square."""
    board, other = for_show(fixed).copy(), for_show(moved_onto_it)
    rows, columns = (np.arange(side) * SQUARES // max(board.shape) % 2 for side in board.shape[:2])
    return cv2.copyTo(other, (rows[:, None] != columns).view(np.uint8), board)


def mosaic(fixed: np.ndarray, moving: np.ndarray, transform: Transform) -> np.ndarray:
    """At the fixed photograph's scale, with room for both. Each fades towards the edge of its field."""
    fixed, moving = for_show(fixed), for_show(moving)
    size, corners = np.array(fixed.shape[1::-1]), outline(moving)
    edge = np.vstack([corners, (corners + np.roll(corners, 1, axis=0)) / 2])
    reach = np.nan_to_num(transform.to_fixed(edge)).clip(-MOST_MARGIN * size, (1 + MOST_MARGIN) * size)
    origin = np.floor(reach.min(axis=0).clip(max=0))
    shape = (np.ceil(reach.max(axis=0).clip(size)) - origin).astype(int)[::-1].tolist()
    layers = [
        (fixed, Transform.projective(shift(*-origin), size / 2)),
        (moving, transform.between(np.eye(3), shift(*-origin))),
    ]
    pictures = [warped(pixels, onto, shape) for pixels, onto in layers]
    weights = [  # Where both have faded, the one that is lit wins, so the mosaic keeps its true rim.
        _feather(pixels, onto, shape) + picture[..., 0] * np.float32(1e-3)
        for (pixels, onto), picture in zip(layers, pictures, strict=True)
    ]
    return cv2.blendLinear(pictures[0], pictures[1], weights[0], weights[1])


def _feather(pixels: np.ndarray, onto: Transform, shape: Sequence[int]) -> np.ndarray:
    zoom = FEATHER_SIDE / max(pixels.shape)
    field = filled(outline(pixels) * zoom + 1, np.ceil(np.multiply(pixels.shape[:2], zoom) + 2).astype(int).tolist())
    depth = cv2.distanceTransform(field.view(np.uint8), cv2.DIST_L2, 3)
    return warp((depth - 1.5).clip(0) ** 2, lambda points: onto.to_moving(points) * zoom + 1, shape)
