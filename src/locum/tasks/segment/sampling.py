"""Draws training patches with foreground oversampling, and finds sequences to swap in as augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.images.geometry import crop_or_pad
from locum.preprocessing.labels import IGNORE, in_structure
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

    def __init__(self, scans: Cache, sources: Sequence[Source], plan: SegmentPlan, members: np.ndarray) -> None:
        self._scans, self._foreground_share = scans, plan.sampling.foreground_share
        self._patch, self._context = np.array(plan.patch.size), np.array([plan.patch.neighbours, 0, 0])
        self._size = np.array([plan.patch.size[0], *map(plan.augmentation.with_margin, plan.patch.size[1:])])
        self._cases = [(case, source.masks) for source in sources for case in source.cases]
        weights = np.array([source.share / len(source.cases) for source in sources for _ in source.cases])
        self._probabilities = weights / weights.sum()
        per_slice = plan.sampling.locations
        self._locations = [_locations(np.array(masks[case]), members, per_slice) for case, masks in self._cases]
        self._drawn = np.array([np.array(masks.part("drawn")[case]) for case, masks in self._cases])

    @property
    def has_undrawn(self) -> bool:
        return not self._drawn.all()

    def draw(
        self, random: np.random.Generator, batch_size: int, channels: Sequence[int]
    ) -> tuple[list[Case], dict[str, np.ndarray]]:
        """Give each patch's case, and the batch's `scans` (only these channels), `labels` and `drawn` structures."""
        cases, scans, labels = [], [], []
        for index in (chosen := random.choice(len(self._cases), batch_size, p=self._probabilities)):
            (case, masks), (known_slices, by_structure) = self._cases[index], self._locations[index]
            mask = masks[case]
            spare = mask.shape - self._patch
            corner = random.integers(np.maximum(spare, 0) + 1)
            corner[0] = random.choice(known_slices) - self._patch[0] // 2
            if by_structure and random.random() < self._foreground_share:
                point = random.choice(by_structure[random.integers(len(by_structure))])
                corner = point - random.integers(self._patch // 8, self._patch - self._patch // 8)
            corner = np.where(spare < 0, spare // 2, corner.clip(0, spare)) - (self._size - self._patch) // 2
            cases.append(case)
            patch = crop_or_pad(self._scans[case], corner - self._context, self._size + 2 * self._context)
            scans.append(patch[channels])
            labels.append(crop_or_pad(mask, corner, self._size, outside=IGNORE))
        return cases, {"scans": np.stack(scans), "labels": np.stack(labels), "drawn": self._drawn[chosen]}


def _locations(mask: np.ndarray, members: np.ndarray, per_slice: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give the slices whose labels are known, and voxels of each structure. Each slice of a lesion gets as many."""
    by_structure = []
    for column in members.T:
        points = np.argwhere(in_structure(mask, column)).astype(np.int16)
        _, firsts, counts = np.unique(points[:, 0], return_index=True, return_counts=True)
        if len(points):
            evenly = firsts + counts * (np.arange(per_slice)[:, None] + 0.5) / per_slice
            by_structure.append(points[evenly.astype(int).ravel()])
    return np.flatnonzero((mask != IGNORE).any(axis=(1, 2))), by_structure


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

    swaps = {}
    for column, others in swap_candidates(own, theirs, cached).items():
        scores = {other: correlation((column, other)) for other in others}
        if max(scores.values()) >= plan.swap_min_correlation:
            swaps[column] = max(scores, key=scores.__getitem__)
    return swaps


def swap_candidates(own: Sequence[str], theirs: Sequence[str], cached: Preprocessing) -> dict[str, list[str]]:
    """List, for each of the student's grey columns that has any, the teacher's columns that are normalised alike."""
    # Another scan in the place of a CT or a PET would teach the student wrong values.
    rescaled = {name: each for name, each in cached.inputs.items() if not each.keeps_scale}
    grey = {name: each.normalisation for name, each in rescaled.items() if each.channels == 1}
    others = [other for other in grey if other in theirs and other not in own]
    alike = {column: [other for other in others if grey[other] == grey[column]] for column in own if column in grey}
    return {column: found for column, found in alike.items() if found}
