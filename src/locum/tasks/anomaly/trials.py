"""What a score map finds at every threshold, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.detection import match_lesions, number_lesions, voxel_average_precision
from locum.evidence.segmentation import dice

# Strictest first. Nothing is above the first.
THRESHOLDS = (1.0, 0.999, 0.995, 0.99, 0.98, 0.965, *(step / 40 for step in range(38, 0, -1)))
SIZE_EDGES = (1000, 10_000)  # Between small, medium and large, in mm³ or voxels.
MOST_FALSE_SHARE = 0.02  # Of the region. Without this, one giant blob would pass as a single false positive.
UNTESTED_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Trials:
    """One case. Arrays have a row for each of THRESHOLDS."""

    lesions: np.ndarray  # How many there are of each size.
    found: np.ndarray  # Of each size.
    dice: np.ndarray
    false: np.ndarray  # Pieces, and their share of the region.
    false_on_healthy: np.ndarray  # The same, from knowing only which slices are healthy.
    healthy_share: float  # Of the region.
    average_precision: float
    masks_set_threshold: bool

    @classmethod
    def of(
        cls,
        score: np.ndarray,
        region: np.ndarray,
        reference: np.ndarray,
        healthy: np.ndarray,
        voxel_size: float,
        *,
        masks_set_threshold: bool = True,
    ) -> "Trials":
        """All four maps are on one grid. `healthy` is true throughout the slices that have no lesion."""
        lesions = number_lesions(reference)
        sizes = np.bincount(lesions.ravel())[1:]
        by_size = np.eye(len(SIZE_EDGES) + 1, dtype=int)[np.digitize(sizes * voxel_size, SIZE_EDGES)]
        levels = np.searchsorted(THRESHOLDS[::-1], score).astype(np.uint8)
        boxes = ndimage.find_objects(levels, len(THRESHOLDS))[::-1]
        searched, box, rows = int(region.sum()), None, []
        for level, added in zip(range(len(THRESHOLDS), 0, -1), boxes, strict=True):
            box = _around(box, added)
            within = box or (slice(1),) * 3
            predicted = levels[within] >= level
            matched = match_lesions(predicted, lesions[within], sizes)
            on_healthy = healthy[within][predicted]
            mostly_healthy = 2 * np.bincount(matched.piece, on_healthy) > np.bincount(matched.piece)
            rows.append(
                (
                    matched.found @ by_size,
                    dice(matched.shared, len(matched.piece), sizes.sum()) if len(sizes) else np.nan,
                    (matched.is_false.sum(), matched.is_false[matched.piece].sum() / searched),
                    (mostly_healthy.sum(), on_healthy.sum() / searched),
                )
            )
        found, dices, false, false_on_healthy = map(np.array, zip(*rows, strict=True))
        share, precision = (healthy & region).sum() / searched, voxel_average_precision(score, reference)
        return cls(by_size.sum(axis=0), found, dices, false, false_on_healthy, share, precision, masks_set_threshold)


def _around(one: tuple[slice, ...] | None, other: tuple[slice, ...] | None) -> tuple[slice, ...] | None:
    if not one or not other:
        return one or other
    return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def choose_threshold(cases: Sequence[Trials], false_positives: float) -> float:
    """With lesions, the allowed threshold that finds most, and then has the best Dice. Without, the lowest allowed."""
    with_lesions = [case for case in cases if case.lesions.any() and case.masks_set_threshold]
    if with_lesions:
        allowed = _allowed([case.false for case in cases], np.ones(len(cases)), false_positives)
        found = np.sum([case.found for case in with_lesions], axis=(0, 2))
        dices = np.sum([case.dice for case in with_lesions], axis=0)
        return THRESHOLDS[max(range(allowed), key=lambda row: (found[row], dices[row]))]
    shares = np.array([case.healthy_share for case in cases])
    if not shares.any():
        return UNTESTED_THRESHOLD
    return THRESHOLDS[_allowed([case.false_on_healthy for case in cases], shares, false_positives) - 1]


def _allowed(false: Sequence[np.ndarray], scans: np.ndarray, false_positives: float) -> int:
    """How many thresholds pass before the first that fails. `scans` is how much of a scan each case counts as.

    The rate must pass with one standard error to spare, so that it usually holds for new patients too.
    """
    pieces, shares = np.moveaxis(np.array(false), 2, 0)
    rate = pieces.sum(axis=0) / scans.sum()
    error = np.linalg.norm(pieces - scans[:, None] * rate, axis=0) / scans.sum()
    passes = (rate + error <= false_positives) & (shares.sum(axis=0) / scans.sum() <= MOST_FALSE_SHARE)
    return int(np.cumprod(passes).sum())
