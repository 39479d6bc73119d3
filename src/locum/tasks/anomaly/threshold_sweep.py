"""Counts what a score map finds at every threshold, and chooses the threshold from the counts of held-out cases."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.detection import label_lesions, match_lesions, voxel_average_precision
from locum.evidence.segmentation import dice
from locum.tasks.anomaly.config import Thresholding

SIZE_EDGES = (1000, 10_000)  # Between small, medium and large lesions, in mm³ or voxels.


@dataclass(frozen=True, eq=False)
class ThresholdSweep:
    """One case's results at every threshold, strictest first."""

    lesions: np.ndarray  # The number of reference lesions of each size.
    found: np.ndarray  # Thresholds × sizes.
    dice: np.ndarray
    false: np.ndarray  # Thresholds × 2: the number of false components, and their share of the region.
    false_on_healthy: np.ndarray  # The same, from knowing only which slices are healthy.
    healthy_share: float  # The share of the region that lies in healthy slices.
    average_precision: float
    levels: bytes  # How many thresholds each voxel exceeds, compressed.
    shape: tuple[int, ...]

    @classmethod
    def of(
        cls,
        score: np.ndarray,
        region: np.ndarray,
        reference: np.ndarray,
        healthy: np.ndarray,
        voxel_size: float,
        thresholds: Sequence[float],
    ) -> "ThresholdSweep":
        """Sweep a score map. All four maps share a grid, and `healthy` is true throughout the slices with no lesion."""
        lesions = label_lesions(reference)
        sizes = np.bincount(lesions.ravel())[1:]
        by_size = np.eye(len(SIZE_EDGES) + 1, dtype=int)[np.digitize(sizes * voxel_size, SIZE_EDGES)]
        levels = np.searchsorted(thresholds[::-1], score).astype(np.uint8)
        searched, box, rows = int(region.sum()), None, []
        for level, added in reversed(list(enumerate(ndimage.find_objects(levels, len(thresholds)), 1))):
            box = _union(box, added)  # Only the bounding box of the prediction is labelled, which is far quicker.
            within = box or (slice(1),) * 3
            predicted = levels[within] >= level
            matched, on_healthy = match_lesions(predicted, lesions[within], sizes), healthy[within][predicted]
            component = matched.component
            mostly_healthy = 2 * np.bincount(component, on_healthy) > np.bincount(component)
            overlap = dice(matched.shared, len(component), sizes.sum()) if len(sizes) else np.nan
            false = matched.is_false.sum(), matched.is_false[component].sum() / searched
            rows.append((matched.found @ by_size, overlap, false, (mostly_healthy.sum(), on_healthy.sum() / searched)))
        found, dices, falses, false_on_healthy = map(np.array, zip(*rows, strict=True))
        share, precision = (healthy & region).sum() / searched, voxel_average_precision(score, reference)
        packed = zlib.compress(levels.tobytes(), 1)
        return cls(by_size.sum(axis=0), found, dices, falses, false_on_healthy, share, precision, packed, score.shape)

    def mask(self, at: int) -> np.ndarray:
        """Give the mask at the threshold with this index."""
        return np.frombuffer(zlib.decompress(self.levels), np.uint8).reshape(self.shape) >= len(self.found) - at


def _union(one: tuple[slice, ...] | None, other: tuple[slice, ...] | None) -> tuple[slice, ...] | None:
    if not one or not other:
        return one or other
    return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def choose_threshold(cases: Sequence[ThresholdSweep], plan: Thresholding) -> float:
    """Choose the allowed threshold that finds most lesions, with Dice breaking ties. With no lesions, the lowest."""
    if plan.uses_lesions and (with_lesions := [case for case in cases if case.lesions.any()]):
        allowed = _count_allowed([case.false for case in cases], np.ones(len(cases)), plan)
        found = np.sum([case.found for case in with_lesions], axis=(0, 2))
        dices = np.sum([case.dice for case in with_lesions], axis=0)
        return plan.thresholds[max(range(allowed), key=lambda row: (found[row], dices[row]))]
    if not (shares := np.array([case.healthy_share for case in cases])).any():
        return plan.fallback
    return plan.thresholds[_count_allowed([case.false_on_healthy for case in cases], shares, plan) - 1]


def _count_allowed(false: Sequence[np.ndarray], scans: np.ndarray, plan: Thresholding) -> int:
    """Count the thresholds before the first with too many false positives. Each case counts as its share in `scans`."""
    components, shares = np.moveaxis(np.array(false), 2, 0)
    rate = components.sum(axis=0) / scans.sum()
    error = np.linalg.norm(components - scans[:, None] * rate, axis=0) / scans.sum()
    is_few = rate + plan.standard_errors * error <= plan.false_positives
    return int(np.cumprod(is_few & (shares.sum(axis=0) / scans.sum() <= plan.max_false_share)).sum())
