"""Draws training patches, half of them on a lesion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.images.geometry import crop_or_pad
from locum.images.patches import with_margin
from locum.tasks.segment.description import Architecture
from locum.tasks.segment.labels import UNKNOWN

ON_LESION = 0.5
LANDMARKS = 20  # Kept for each slice of each class, to centre patches on.
ONE_SIDED = 0.9


@dataclass(frozen=True)
class Source:
    """Cases with their masks, and their share of each batch."""

    cases: Sequence[Case]
    masks: Cache
    share: float


class Patches:
    def __init__(self, scans: Cache, sources: Sequence[Source], plan: Architecture) -> None:
        self._scans, self._patch, self._context = scans, np.array(plan.patch), np.array([plan.context, 0, 0])
        self.sides = plan.patch[1:]
        self._cut = np.array([plan.patch[0], *map(with_margin, self.sides)])
        self._cases = [(case, source.masks) for source in sources for case in source.cases]
        chance = np.array([source.share / len(source.cases) for source in sources for _ in source.cases])
        self._chance = chance / chance.sum()
        self._places = [_places(np.array(masks[case]), plan.outputs) for case, masks in self._cases]

    def draw(
        self, random: np.random.Generator, batch: int, channels: Sequence[int]
    ) -> tuple[list[Case], dict[str, np.ndarray]]:
        cases, scans, labels = [], [], []
        for index in random.choice(len(self._cases), batch, p=self._chance):
            (case, masks), (known, landmarks) = self._cases[index], self._places[index]
            mask = masks[case]
            spare = mask.shape - self._patch
            corner = random.integers(np.maximum(spare, 0) + 1)
            corner[0] = random.choice(known) - self._patch[0] // 2
            if landmarks and random.random() < ON_LESION:
                point = random.choice(landmarks[random.integers(len(landmarks))])
                corner = point - random.integers(self._patch // 8, self._patch - self._patch // 8)
            corner = np.where(spare < 0, spare // 2, corner.clip(0, spare)) - (self._cut - self._patch) // 2
            cases.append(case)
            scans.append(
                crop_or_pad(self._scans[case], corner - self._context, self._cut + 2 * self._context)[channels]
            )
            labels.append(crop_or_pad(mask, corner, self._cut, outside=UNKNOWN))
        return cases, {"scans": np.stack(scans), "labels": np.stack(labels)}


def _places(mask: np.ndarray, outputs: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The slices that are known, and points of each class. A lesion's thin ends get as many as its middle."""
    landmarks = []
    for number in range(1, outputs):
        points = np.argwhere(mask == number).astype(np.int16)
        _, firsts, counts = np.unique(points[:, 0], return_index=True, return_counts=True)
        if len(points):
            spread = (firsts + counts * (np.arange(LANDMARKS)[:, None] + 0.5) / LANDMARKS).astype(int)
            landmarks.append(points[spread.ravel()])
    return np.flatnonzero((mask != UNKNOWN).any(axis=(1, 2))), landmarks


def can_mirror(masks: Iterable[np.ndarray], outputs: int) -> bool:
    """Not if a class keeps to one side, as the left kidney does: its mirror image would be another organ."""
    by_case = [[np.count_nonzero(mask == number, axis=(0, 1)) for number in range(1, outputs)] for mask in masks]
    for profiles in zip(*by_case, strict=True):
        offsets = np.array([each @ np.linspace(-1, 1, len(each)) / each.sum() for each in profiles if each.any()])
        if len(offsets) and max(np.mean(offsets > 0.05), np.mean(offsets < -0.05)) >= ONE_SIDED:
            return False
    return True
