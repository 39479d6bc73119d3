"""Draws training patches with foreground oversampling, and finds sequences to swap in as augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.images.geometry import crop_or_pad
from locum.preprocessing.labels import IGNORE
from locum.preprocessing.plan import Preprocessing
from locum.tasks.segment.config import Distillation, SegmentPlan


@dataclass(frozen=True)
class Source:
    """Cases with their masks, and their relative share of each batch."""

    cases: Sequence[Case]
    masks: Cache
    share: float


class PatchSampler:
    """Draws patches with a margin, so that rotation and scaling find pixels at the corners."""

    def __init__(self, scans: Cache, sources: Sequence[Source], plan: SegmentPlan, classes: int) -> None:
        self._scans, self._foreground_share = scans, plan.sampling.foreground_share
        self._patch, self._context = np.array(plan.patch.size), np.array([plan.patch.neighbours, 0, 0])
        self._size = np.array([plan.patch.size[0], *map(plan.augmentation.with_margin, plan.patch.size[1:])])
        self._cases = [(case, source.masks) for source in sources for case in source.cases]
        weights = np.array([source.share / len(source.cases) for source in sources for _ in source.cases])
        self._probabilities = weights / weights.sum()
        per_slice = plan.sampling.locations
        self._locations = [_locations(np.array(masks[case]), classes, per_slice) for case, masks in self._cases]

    def draw(
        self, random: np.random.Generator, batch_size: int, channels: Sequence[int]
    ) -> tuple[list[Case], dict[str, np.ndarray]]:
        """Give each patch's case, and the `scans` (only these channels) and `labels` of the batch."""
        cases, scans, labels = [], [], []
        for index in random.choice(len(self._cases), batch_size, p=self._probabilities):
            (case, masks), (known_slices, by_class) = self._cases[index], self._locations[index]
            mask = masks[case]
            spare = mask.shape - self._patch
            corner = random.integers(np.maximum(spare, 0) + 1)
            corner[0] = random.choice(known_slices) - self._patch[0] // 2
            if by_class and random.random() < self._foreground_share:
                point = random.choice(by_class[random.integers(len(by_class))])
                corner = point - random.integers(self._patch // 8, self._patch - self._patch // 8)
            corner = np.where(spare < 0, spare // 2, corner.clip(0, spare)) - (self._size - self._patch) // 2
            cases.append(case)
            patch = crop_or_pad(self._scans[case], corner - self._context, self._size + 2 * self._context)
            scans.append(patch[channels])
            labels.append(crop_or_pad(mask, corner, self._size, outside=IGNORE))
        return cases, {"scans": np.stack(scans), "labels": np.stack(labels)}


def _locations(mask: np.ndarray, classes: int, per_slice: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give the slices whose labels are known, and voxels of each class. Each slice of a lesion gets as many."""
    by_class = []
    for number in range(1, classes + 1):
        points = np.argwhere(mask == number).astype(np.int16)
        _, firsts, counts = np.unique(points[:, 0], return_index=True, return_counts=True)
        if len(points):
            evenly = firsts + counts * (np.arange(per_slice)[:, None] + 0.5) / per_slice
            by_class.append(points[evenly.astype(int).ravel()])
    return np.flatnonzero((mask != IGNORE).any(axis=(1, 2))), by_class


def find_modality_swaps(
    own: Sequence[str],
    theirs: Sequence[str],
    cases: Sequence[Case],
    cached: Preprocessing,
    scans: Cache,
    plan: Distillation,
) -> dict[str, str]:
    """Map each of the student's grey columns to the teacher's that correlates best with it around lesions."""

    def correlation(pair: Sequence[str]) -> float:
        found = []
        for case in [case for case in cases if all(case.row[column] for column in pair)][: plan.swap_cases]:
            mask = scans.part("masks")[case]
            near = ndimage.maximum_filter((mask > 0) & (mask != IGNORE), 2 * plan.swap_radius + 1, axes=(1, 2))
            values = np.array([scans[case][channel][near] for channel in cached.channels_of(pair)], float)
            if near.any() and values.std(axis=1).all():
                found.append(np.corrcoef(values)[0, 1])
        return float(np.median(found)) if found else 0.0

    # Another scan in the place of a CT or a PET would teach the student wrong values.
    grey = {column: each.normalisation for column, each in cached.inputs.items() if each.channels == 1}
    grey, swaps = {column: each for column, each in grey.items() if not cached.inputs[column].keeps_scale}, {}
    for column in (column for column in grey if column in own):
        others = [other for other in grey if other in theirs and other not in own and grey[other] == grey[column]]
        scores = {other: correlation((column, other)) for other in others}
        if scores and max(scores.values()) >= plan.swap_min_correlation:
            swaps[column] = max(scores, key=scores.__getitem__)
    return swaps
