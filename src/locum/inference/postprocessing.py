"""Turns probabilities into a mask: a threshold, and a rule for which connected components to keep."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.segmentation import connected_components, dice
from locum.images.geometry import regrid
from locum.inference.config import OperatingPoint, Postprocessing, Rule
from locum.inference.sliding_window import CERTAIN
from locum.preprocessing.labels import IGNORE, in_structure
from locum.preprocessing.resampling import Grid

Strength = tuple[float, float]  # The top probability in percent, and the size of the largest component.


@dataclass(frozen=True, eq=False)
class ProbabilityMap:
    """A segmentation before its threshold. Each array is slices × rows × columns, in bytes."""

    probability: np.ndarray  # Of any foreground, in percent.
    classes: np.ndarray  # The likeliest foreground class, or 0 where no threshold could pass.
    relative: np.ndarray  # The smoothed probability, in percent of its peak. A faint lesion lowers the whole map.
    plan: Postprocessing
    members: np.ndarray  # Classes × structures, as in `Labels`.
    voxel_size: float = 1.0  # In voxels of the networks' grid.

    @classmethod
    def of(
        cls,
        probabilities: np.ndarray,
        plan: Postprocessing,
        members: np.ndarray,
        grid: Grid | None = None,
        target: Grid | None = None,
    ) -> "ProbabilityMap":
        """Resample the result of `sliding_window` from its grid to the target, one class at a time to save memory."""

        def resampled(values: np.ndarray) -> np.ndarray:
            values = values.astype(np.float32, copy=False)
            return regrid(values, grid.affine, target.affine, target.shape) if grid and target else values

        def in_percent(values: np.ndarray, full_scale: float) -> np.ndarray:
            values *= 100 / full_scale
            return np.rint(values, out=values).clip(0, 100, out=values).astype(np.uint8)

        total = probabilities.sum(axis=0, dtype=np.float32)
        percent = in_percent(resampled(total.copy()), CERTAIN)
        relative, scores = percent, _class_scores(probabilities, members[1:])
        if plan.relative_thresholds:
            ndimage.gaussian_filter(total, plan.smoothing, output=total)
            peak = max(float(ndimage.gaussian_filter(total, plan.peak_smoothing).max()), plan.min_peak * CERTAIN)
            relative = in_percent(resampled(total), peak)
        del total

        classes = (np.maximum(percent, relative) >= min(plan.candidates)[0]).view(np.uint8)
        if len(probabilities) > 1:
            best = resampled(next(scores))
            for number, score in enumerate(map(resampled, scores), 2):
                classes[(score > best) & (classes > 0)] = number
                best = np.maximum(best, score, out=score)
        voxel_size = abs(np.linalg.det(target.affine) / np.linalg.det(grid.affine)) if grid and target else 1
        return cls(percent, classes, relative, plan, members, float(voxel_size))

    def mask(self, point: OperatingPoint) -> np.ndarray:
        """Give the class of each voxel, with 0 for background."""
        if self.probability.max() < point.detection_peak and not point.detects(*self._strength(self.probability)):
            return np.zeros_like(self.classes)
        mask = self.classes * ((self.relative if point.relative else self.probability) >= point.threshold)
        for structure, rule in enumerate(point.rules):
            if rule != "all":
                components = _Components(self, structure, point.threshold, point.relative)
                own, remaining = mask[components.inside], _without(self.members, structure)
                mask[components.inside] = np.where(components.kept(rule), own, remaining[own])
        return mask

    def uncertainty(self, mask: np.ndarray) -> float:
        """Give one minus the Dice that the mask would have if the probabilities were right, or their peak if empty."""
        if (own := self.plan.uncertainty_threshold) and self.probability.max() >= own:
            mask = self.probability >= own
        if not len(chosen := self.probability[mask > 0]):
            return float(self.probability.max() / 100)
        likely = self.probability[(self.probability >= self.plan.negligible) | (mask > 0)]
        return 1 - dice(float(chosen.sum() / 100), len(chosen), float(likely.sum() / 100))

    def healthy_strength(self, reference: np.ndarray, axis: int) -> Strength | None:
        """Measure what was found in the slices along `axis` that are far from any lesion, if enough of them are."""
        across = tuple(each for each in range(3) if each != axis)
        has_lesion = ((reference > 0) & (reference != IGNORE)).any(across, keepdims=True)
        margin = math.ceil(self.plan.healthy_margin * has_lesion.size)
        is_far = ~ndimage.maximum_filter1d(has_lesion, 2 * margin + 1, axis)
        if is_far.mean() < self.plan.min_healthy_share:
            return None
        return self._strength(self.probability * (is_far & (reference != IGNORE)))

    def _strength(self, probability: np.ndarray) -> Strength:
        inside = probability >= self.plan.negligible
        sizes = np.bincount(_component_numbers(inside), probability[inside] / 100, minlength=1)
        return float(probability.max()), float(sizes.max() * self.voxel_size)

    def threshold_sweep(self, reference: np.ndarray, members: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Give the Dice under every candidate, as thresholds × rules × structures. It is NaN for an undrawn one."""
        scores = np.full((len(self.plan.candidates), len(self.plan.rules), len(drawn)), np.nan)
        for structure in np.flatnonzero(drawn).tolist():
            size = int(np.count_nonzero(in_structure(reference, own := members[:, structure])))
            for row, candidate in enumerate(self.plan.candidates):
                components = _Components(self, structure, *candidate)
                truth = reference[components.inside]
                for column, rule in enumerate(self.plan.rules):
                    predicted = truth[components.kept(rule) & (truth != IGNORE)]
                    scores[row, column, structure] = dice(int(in_structure(predicted, own).sum()), len(predicted), size)
        return scores


def _class_scores(probabilities: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a score for each class. The highest is that of the class which is expected to get most structures right.

    Without overlaps, this is the class's probability. With them, a structure is kept where it is more likely than not.
    """
    if members.sum(axis=1).max() == 1:
        yield from probabilities
        return
    half = probabilities.sum(axis=0, dtype=np.int16) // 2
    margins = [sum((probabilities[at] for at in np.flatnonzero(column)), -half) for column in members.T]
    for within in members:
        yield sum((margins[at] for at in np.flatnonzero(within)), np.zeros_like(half))


def _without(members: np.ndarray, structure: int) -> np.ndarray:
    """Give the class that each class becomes when a structure is taken out: the largest that fits in what is left."""
    left = members & (np.arange(members.shape[1]) != structure)
    fits = ~(members[None] & ~left[:, None]).any(axis=2)
    return (fits * members.sum(axis=1)).argmax(axis=1).astype(np.uint8)


def _component_numbers(inside: np.ndarray) -> np.ndarray:
    """Give the connected component of each true voxel. Only their bounding box is labelled, which is far quicker."""
    [box] = ndimage.find_objects(inside.view(np.uint8)) or [(slice(1),) * 3]
    return connected_components(inside[box])[0][inside[box]]


class _Components:
    """The connected components of one structure above a threshold."""

    def __init__(self, found: ProbabilityMap, structure: int, threshold: int, relative: bool) -> None:
        is_above = (found.relative if relative else found.probability) >= threshold
        self.inside = in_structure(found.classes, found.members[:, structure]) & is_above
        self._component = _component_numbers(self.inside)
        self._probability, self._plan = found.probability[self.inside], found.plan

    def kept(self, rule: Rule) -> np.ndarray:
        """Say which voxels of `inside` the rule keeps. A component's size is the sum of its probabilities."""
        plan, size = self._plan, np.bincount(self._component, self._probability, minlength=1)
        if rule == "confident":
            kept = np.isin(np.arange(len(size)), self._component[self._probability >= plan.confident])
        else:
            kept = size >= {"all": 0, "large": plan.large_share, "largest": 1}[rule] * size.max()
        if plan.confident_share is not None:
            kept[self._component[self._probability >= plan.confident_share * self._probability.max(initial=0)]] = True
        return kept[self._component]


def default_operating_point(plan: Postprocessing, structures: int) -> OperatingPoint:
    """Give the first threshold and the first rule, for a model that was validated on no case."""
    return OperatingPoint(threshold=plan.thresholds[0], rules=(plan.rules[0],) * structures)


def with_detection(point: OperatingPoint, healthy: Sequence[Strength], plan: Postprocessing) -> OperatingPoint:
    """Add the peak and the size that only the allowed share of healthy slabs reach. Each may let half of it through.

    The peak keeps a small, clear lesion. The size keeps a large, faint one, or one that an ensemble disagrees on.
    """
    if plan.max_false_alarms is None or not healthy:
        return point
    rank = max(1, int(plan.max_false_alarms / 2 * (len(healthy) + 1)))  # As in conformal prediction.
    peak, size = np.sort(healthy, axis=0)[-rank]
    return point.replace(detection_peak=min(int(peak) + 1, 100), detection_size=float(size))


def best_operating_point(sweeps: Sequence[np.ndarray], plan: Postprocessing) -> OperatingPoint:
    """Choose the earliest threshold and rules that come within the plan's `min_gain` of the best mean Dice."""
    mean = np.nansum(sweeps, axis=0) / np.isfinite(sweeps).sum(axis=0).clip(1)

    def first_good(scores: np.ndarray) -> int:
        return int(np.argmax(scores >= scores.max() - plan.min_gain))

    row = first_good(mean.max(axis=1).mean(axis=1))
    threshold, relative = plan.candidates[row]
    rules = tuple(plan.rules[first_good(scores)] for scores in mean[row].T)
    return OperatingPoint(threshold=threshold, relative=relative, rules=rules)


def strictest_safe_rules(
    masks: Iterable[np.ndarray], members: np.ndarray, plan: Postprocessing, min_kept: float
) -> tuple[Rule, ...]:
    """Choose, for each structure, the strictest rule that would keep the share `min_kept` of these reference masks."""
    shares: list[list[list[float]]] = [[] for _ in members.T]
    plan = plan.replace(confident_share=None)  # Every component of a reference is certain.
    for mask in masks:
        certain = np.full_like(mask, 100)
        for structure, kept in enumerate(shares):
            components = _Components(ProbabilityMap(certain, mask, certain, plan, members), structure, 100, False)
            if components.inside.any():
                kept.append([components.kept("largest").mean(), components.kept("large").mean()])
    safe = (np.mean(kept, axis=0) >= min_kept if kept else (False, False) for kept in shares)
    return tuple("largest" if largest else "large" if large else "all" for largest, large in safe)
