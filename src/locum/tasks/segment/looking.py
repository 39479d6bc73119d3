"""Runs a network on a batch of windows, and spares it the air around the body and the mirror image of empty tissue."""

from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from locum.images.intensity import AIR
from locum.images.patches import whole_side
from locum.tasks.contract import Network
from locum.tasks.segment.description import Architecture
from locum.tasks.segment.labels import UNKNOWN

NEARLY_AIR = 0.75 * AIR
SUSPICIOUS = 0.1  # A chance of foreground.
AROUND_BODY, AROUND_FINDING = 4, 16  # In pixels.
Box = tuple[EllipsisType, slice, slice]


def look(network: Network, windows: np.ndarray, plan: Architecture) -> np.ndarray:
    """The probabilities. The network never gets fewer rows and columns than the patch that it trained on."""
    if plan.thorough:
        found, mirrors = network(windows)
        return (found + _mirrored(network, windows)) / 2 if mirrors else found
    patch = plan.patch[1:]
    box = _around((windows.max(axis=(0, 1, 2)) > NEARLY_AIR) | (not plan.skips_air), AROUND_BODY, patch)
    inside, mirrors = network(windows[box])
    found = np.zeros((*inside.shape[:3], *windows.shape[3:]), np.float32)
    found[:, 0] = 1
    found[box] = inside
    if _reaches_a_cut(_suspicious(found).max(axis=0), box):  # So the air itself may have a label.
        found = network(windows)[0]
    if mirrors and (again := (suspicious := _suspicious(found)).any(axis=(1, 2))).any():
        box = _around(suspicious.max(axis=0), AROUND_FINDING, patch)
        part = found[box]
        part[again] = (part[again] + _mirrored(network, windows[box][again])) / 2
    return found


def _mirrored(network: Network, windows: np.ndarray) -> np.ndarray:
    return network(windows[..., ::-1].copy())[0][..., ::-1]


def is_drawn_in_air(scans: np.ndarray, channels: Sequence[int], mask: np.ndarray) -> bool:
    """Whether skipping the air around any one slice would lose some of this mask."""
    for number, classes in enumerate(mask):
        if (drawn := (classes > 0) & (classes != UNKNOWN)).any():
            box = _around(scans[channels, number].max(axis=0) > NEARLY_AIR, AROUND_BODY, (1, 1))
            if drawn[box].sum() < drawn.sum():
                return True
    return False


def _suspicious(found: np.ndarray) -> np.ndarray:
    return found[:, 0].min(axis=1) < 1 - SUSPICIOUS


def _around(marked: np.ndarray, margin: int, least: Sequence[int]) -> Box:
    box = []
    for axis, whole in enumerate(marked.shape):
        places = np.flatnonzero(marked.any(axis=1 - axis))
        first, end = (places[0], places[-1] + 1) if len(places) else (0, 0)
        side = min(max(whole_side(end - first + 2 * margin), least[axis]), whole)
        start = int(np.clip((first + end - side) // 2, 0, whole - side))
        box.append(slice(start, start + side))
    return ..., box[0], box[1]


def _reaches_a_cut(marked: np.ndarray, box: Box) -> bool:
    return any(
        (side.start > 0 and marked.take(side.start, axis).any())
        or (side.stop < marked.shape[axis] and marked.take(side.stop - 1, axis).any())
        for axis, side in enumerate(box[1:])
    )
