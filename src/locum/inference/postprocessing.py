"""Turns probabilities into a mask: a threshold, and a rule for which connected components to keep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.evidence.segmentation import connected_components, dice
from locum.images.geometry import regrid
from locum.inference.config import OperatingPoint, Postprocessing, Rule
from locum.inference.sliding_window import CERTAIN
from locum.preprocessing.labels import IGNORE
from locum.preprocessing.resampling import Grid


@dataclass(frozen=True, eq=False)
class ProbabilityMap:
    """A segmentation before its threshold. Each array is slices × rows × columns, in bytes."""

    probability: np.ndarray  # Of any foreground, in percent.
    classes: np.ndarray  # The likeliest foreground class, or 0 where no threshold could pass.
    relative: np.ndarray  # The smoothed probability, in percent of its peak. A faint lesion lowers the whole map.
    plan: Postprocessing

    @classmethod
    def of(
        cls, probabilities: np.ndarray, plan: Postprocessing, grid: Grid | None = None, target: Grid | None = None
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
        ndimage.gaussian_filter(total, plan.smoothing, output=total)
        peak = max(float(ndimage.gaussian_filter(total, plan.peak_smoothing).max()), plan.min_peak * CERTAIN)
        relative = in_percent(resampled(total), peak)
        del total

        classes = (np.maximum(percent, relative) >= min(plan.candidates)[0]).view(np.uint8)
        if len(probabilities) > 1:
            best = resampled(probabilities[0])
        for number, own in enumerate(probabilities[1:], 2):
            probability = resampled(own)
            classes[(probability > best) & (classes > 0)] = number
            best = np.maximum(best, probability, out=probability)
        return cls(percent, classes, relative, plan)

    def mask(self, point: OperatingPoint) -> np.ndarray:
        """Give the class of each voxel, with 0 for background."""
        mask = np.zeros_like(self.classes)
        for number, rule in enumerate(point.rules, 1):
            components = _Components(self, number, point.threshold, point.relative)
            mask[components.inside] = number * components.kept(rule)
        return mask

    def uncertainty(self) -> float:
        """Give one minus the Dice that the network would expect of itself, if its probabilities were right."""
        likely = self.probability[self.probability >= self.plan.negligible]
        chosen = likely[likely >= 50]
        return 1 - dice(float(chosen.sum() / 100), len(chosen), float(likely.sum() / 100))

    def threshold_sweep(self, reference: np.ndarray, classes: int) -> np.ndarray:
        """Give the Dice under every candidate, as thresholds × rules × classes."""
        scores = np.empty((len(self.plan.candidates), len(self.plan.rules), classes))
        for number in range(1, classes + 1):
            size = int(np.count_nonzero(reference == number))
            for row, candidate in enumerate(self.plan.candidates):
                components = _Components(self, number, *candidate)
                truth = reference[components.inside]
                for column, rule in enumerate(self.plan.rules):
                    predicted = truth[components.kept(rule) & (truth != IGNORE)]
                    scores[row, column, number - 1] = dice(int((predicted == number).sum()), len(predicted), size)
        return scores


class _Components:
    """The connected components of one class above a threshold."""

    def __init__(self, found: ProbabilityMap, number: int, threshold: int, relative: bool) -> None:
        self.inside = (found.classes == number) & ((found.relative if relative else found.probability) >= threshold)
        [box] = ndimage.find_objects(self.inside.view(np.uint8)) or [(slice(1),) * 3]
        self._component = connected_components(self.inside[box])[0][self.inside[box]]
        self._probability, self._plan = found.probability[self.inside], found.plan

    def kept(self, rule: Rule) -> np.ndarray:
        """Say which voxels of `inside` the rule keeps. A component's size is the sum of its probabilities."""
        if rule == "confident":
            return np.isin(self._component, self._component[self._probability >= self._plan.confident])
        size = np.bincount(self._component, self._probability, minlength=1)
        return (size >= {"all": 0, "large": self._plan.large_share, "largest": 1}[rule] * size.max())[self._component]


def default_operating_point(plan: Postprocessing, classes: int) -> OperatingPoint:
    """Give the first threshold and the first rule, for a model that was validated on no case."""
    return OperatingPoint(threshold=plan.thresholds[0], rules=(plan.rules[0],) * classes)


def best_operating_point(sweeps: Sequence[np.ndarray], plan: Postprocessing) -> OperatingPoint:
    """Choose the earliest threshold and rules that come within the plan's `min_gain` of the best mean Dice."""
    mean = np.mean(sweeps, axis=0)

    def first_good(scores: np.ndarray) -> int:
        return int(np.argmax(scores >= scores.max() - plan.min_gain))

    row = first_good(mean.max(axis=1).mean(axis=1))
    threshold, relative = plan.candidates[row]
    rules = tuple(plan.rules[first_good(scores)] for scores in mean[row].T)
    return OperatingPoint(threshold=threshold, relative=relative, rules=rules)


def strictest_safe_rules(
    masks: Iterable[np.ndarray], classes: int, plan: Postprocessing, min_kept: float
) -> tuple[Rule, ...]:
    """Choose, for each class, the strictest rule that would keep the share `min_kept` of these reference masks."""
    shares: list[list[list[float]]] = [[] for _ in range(classes)]
    for mask in masks:
        for number in set(np.unique(mask).tolist()) - {0, IGNORE}:
            certain = np.full_like(mask, 100)
            components = _Components(ProbabilityMap(certain, mask, certain, plan), number, 100, False)
            shares[number - 1].append([components.kept("largest").mean(), components.kept("large").mean()])
    safe = (np.mean(kept, axis=0) >= min_kept if kept else (False, False) for kept in shares)
    return tuple("largest" if largest else "large" if large else "all" for largest, large in safe)
