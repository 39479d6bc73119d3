"""From probabilities to a mask: a threshold, and a rule for which pieces to keep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from scipy import ndimage

from locum.cohort.preparation import Grid
from locum.evidence.segmentation import connected_components, dice
from locum.images.geometry import regrid
from locum.tasks.segment.description import Decision, Rule
from locum.tasks.segment.labels import UNKNOWN
from locum.tasks.segment.windows import CERTAIN

# In percent, and whether of the scan's own peak. Here and in RULES, earlier ones are preferred.
CUTS = (*((cut, False) for cut in (50, 35, 65, 20, 80, 10, 5, 2)), *((cut, True) for cut in (55, 40, 25, 15)))
LOWEST_CUT = 2
SMOOTHING, PEAK_SMOOTHING = (0.7, 1, 1), (1, 3, 3)  # Slices and pixels.
LEAST_PEAK = 0.25  # Else a relative cut would find something in every scan.
RULES: tuple[Rule, ...] = get_args(Rule)
CONFIDENT = 95  # What a piece must reach somewhere, in percent.
NEGLIGIBLE = 10  # In percent. Below this, a wide background would outweigh the lesion.
LARGE = 0.25  # Of the largest piece.
LEAST_GAIN = 0.002  # In Dice, for any but the plainest choice.
HARMLESS = 0.97  # The share of true masks' voxels that a rule must keep, to be used on a teacher's labels.


@dataclass(frozen=True, eq=False)
class Guess:
    """At each voxel, the percent chance of any foreground, and the likeliest foreground class."""

    chance: np.ndarray
    classes: np.ndarray
    relative: np.ndarray  # The smoothed chance, in percent of its peak. A faint lesion lowers all of a scan's chances.

    @classmethod
    def of(cls, probabilities: np.ndarray, grid: Grid | None = None, onto: Grid | None = None) -> "Guess":
        """Moves what `windows.probabilities` gave from its `grid` `onto` another, a class at a time to spare memory."""

        def moved(values: np.ndarray) -> np.ndarray:
            values = values.astype(np.float32, copy=False)
            return regrid(values, grid.affine, onto.affine, onto.shape) if grid and onto else values

        def in_percent(values: np.ndarray, whole: float) -> np.ndarray:
            values *= 100 / whole
            return np.rint(values, out=values).clip(0, 100, out=values).astype(np.uint8)

        total = probabilities.sum(axis=0, dtype=np.float32)
        percent = in_percent(moved(total.copy()), CERTAIN)
        ndimage.gaussian_filter(total, SMOOTHING, output=total)
        peak = max(float(ndimage.gaussian_filter(total, PEAK_SMOOTHING).max()), LEAST_PEAK * CERTAIN)
        relative = in_percent(moved(total), peak)
        del total

        classes = (np.maximum(percent, relative) >= LOWEST_CUT).view(np.uint8)
        if len(probabilities) > 1:
            best = moved(probabilities[0])
        for number, parts in enumerate(probabilities[1:], 2):
            chance = moved(parts)
            classes[(chance > best) & (classes > 0)] = number
            best = np.maximum(best, chance, out=chance)
        return cls(percent, classes, relative)

    def mask(self, decision: Decision) -> np.ndarray:
        mask = np.zeros_like(self.classes)
        for number, rule in enumerate(decision.rules, 1):
            pieces = _Pieces(self, number, decision.threshold, decision.relative)
            mask[pieces.inside] = number * pieces.kept(rule)
        return mask

    def uncertainty(self) -> float:
        """One minus the Dice that the network itself expects, were its probabilities right."""
        likely = self.chance[self.chance >= NEGLIGIBLE]
        chosen = likely[likely >= 50]
        return 1 - dice(float(chosen.sum() / 100), len(chosen), float(likely.sum() / 100))

    def trials(self, reference: np.ndarray, classes: int) -> np.ndarray:
        """Dice under every choice, as cuts × rules × classes."""
        scores = np.empty((len(CUTS), len(RULES), classes))
        for number in range(1, classes + 1):
            size = int(np.count_nonzero(reference == number))
            for row, cut in enumerate(CUTS):
                pieces = _Pieces(self, number, *cut)
                truth = reference[pieces.inside]
                for column, rule in enumerate(RULES):
                    called = truth[pieces.kept(rule) & (truth != UNKNOWN)]
                    scores[row, column, number - 1] = dice(int((called == number).sum()), len(called), size)
        return scores


class _Pieces:
    """The connected pieces of one class."""

    def __init__(self, guess: Guess, number: int, threshold: int, relative: bool) -> None:
        self.inside = (guess.classes == number) & ((guess.relative if relative else guess.chance) >= threshold)
        [box] = ndimage.find_objects(self.inside.view(np.uint8)) or [(slice(1),) * 3]
        self._piece = connected_components(self.inside[box])[0][self.inside[box]]
        self._chance = guess.chance[self.inside]

    def kept(self, rule: Rule) -> np.ndarray:
        """Whether each voxel inside is kept. A piece's size is the sum of its probabilities."""
        if rule == "confident":
            return np.isin(self._piece, self._piece[self._chance >= CONFIDENT])
        size = np.bincount(self._piece, self._chance, minlength=1)
        return (size >= {"all": 0, "large": LARGE, "largest": 1}[rule] * size.max())[self._piece]


def plain_decision(classes: int) -> Decision:
    return Decision(threshold=CUTS[0][0], rules=[RULES[0]] * classes)


def best_decision(trials: Sequence[np.ndarray]) -> Decision:
    """The plainest threshold and rules that come within `LEAST_GAIN` of the best mean Dice."""
    mean = np.mean(trials, axis=0)

    def first_good(scores: np.ndarray) -> int:
        return int(np.argmax(scores >= scores.max() - LEAST_GAIN))

    row = first_good(mean.max(axis=1).mean(axis=1))
    rules = [RULES[first_good(scores)] for scores in mean[row].T]
    return Decision(threshold=CUTS[row][0], relative=CUTS[row][1], rules=rules)


def harmless_decision(masks: Iterable[np.ndarray], classes: int) -> Decision:
    """For each class, the strictest rule that would leave true masks nearly whole. It needs no held-out case."""
    shares: list[list[list[float]]] = [[] for _ in range(classes)]
    for mask in masks:
        for number in set(np.unique(mask).tolist()) - {0, UNKNOWN}:
            certain = np.full_like(mask, 100)
            pieces = _Pieces(Guess(certain, mask, certain), number, *CUTS[0])
            shares[number - 1].append([pieces.kept("largest").mean(), pieces.kept("large").mean()])
    rules = []
    for kept in shares:
        largest, large = np.mean(kept, axis=0) >= HARMLESS if kept else (False, False)
        rules.append("largest" if largest else "large" if large else "all")
    return Decision(threshold=CUTS[0][0], rules=rules)
