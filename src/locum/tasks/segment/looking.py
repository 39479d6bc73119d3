"""Runs a network on a batch of windows, and spares it the air around the body and the mirror image of empty tissue."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
VOXELS_AT_ONCE = 2**17
Box = tuple[EllipsisType, slice, slice]


def look(network: Network, windows: np.ndarray, plan: Architecture) -> np.ndarray:
    """The probabilities. Each window is cut by what it alone holds, and never to less than the training patch."""
    slices, patch = windows.shape[2] - 2 * plan.context, plan.patch[1:]
    found = np.zeros((len(windows), plan.outputs, slices, *windows.shape[3:]), np.float32)
    found[:, 0] = 1

    def run(boxes: Mapping[int, Box], *, mirrored: bool = False) -> bool:
        """Gives whether the network was trained on mirror images."""
        mirrors, across = False, np.s_[..., :: -1 if mirrored else 1]
        for numbers in _batches({number: found[number][box].shape[1:] for number, box in boxes.items()}):
            chances, flag = network(np.stack([windows[number][boxes[number]][across] for number in numbers]))
            mirrors = bool(flag)
            for number, seen in zip(numbers, chances[across], strict=True):
                part = found[number][boxes[number]]
                part[:] = (part + seen) / 2 if mirrored else seen
        return mirrors

    whole: Box = np.s_[..., 0 : found.shape[3], 0 : found.shape[4]]
    boxes = dict.fromkeys(range(len(windows)), whole)
    if plan.skips_air and not plan.thorough:
        boxes = {number: _around(windows[number].max(axis=(0, 1)) > NEARLY_AIR, AROUND_BODY, patch) for number in boxes}
    mirrors = run(boxes)
    spilled = [number for number, box in boxes.items() if _reaches_a_cut(_suspicious(found[number]), box)]
    run(dict.fromkeys(spilled, whole))  # The air itself may have a label.
    if mirrors:
        if not plan.thorough:
            marks = enumerate(map(_suspicious, found))
            boxes = {number: _around(marked, AROUND_FINDING, patch) for number, marked in marks if marked.any()}
        run(boxes, mirrored=True)
    return found


def _batches(shapes: Mapping[int, tuple[int, ...]]) -> Iterator[list[int]]:
    for shape in dict.fromkeys(shapes.values()):
        alike = [number for number, own in shapes.items() if own == shape]
        at_once = max(1, VOXELS_AT_ONCE // math.prod(shape))
        yield from (alike[start : start + at_once] for start in range(0, len(alike), at_once))


def is_drawn_in_air(scans: np.ndarray, channels: Sequence[int], mask: np.ndarray) -> bool:
    """Whether skipping the air around any one slice would lose some of this mask."""
    for number, classes in enumerate(mask):
        if (drawn := (classes > 0) & (classes != UNKNOWN)).any():
            box = _around(scans[channels, number].max(axis=0) > NEARLY_AIR, AROUND_BODY, (1, 1))
            if drawn[box].sum() < drawn.sum():
                return True
    return False


def _suspicious(found: np.ndarray) -> np.ndarray:
    return found[0].min(axis=0) < 1 - SUSPICIOUS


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
