"""From guesses and reference masks to results, metrics and curves."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation

from locum.cohort.patients import Case, patient_weights
from locum.cohort.preparation import Grid
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.estimates import Results
from locum.evidence.segmentation import compare_regions
from locum.tasks.contract import Chart, Json, Scorer
from locum.tasks.segment.description import Decision
from locum.tasks.segment.labels import UNKNOWN, Labels
from locum.tasks.segment.postprocessing import Guess, best_decision, plain_decision

TOLERANCE = 2  # Of surface Dice, in mm or voxels.
MEANS = ("dice", "sensitivity", "relative_area_difference", "hd95", "surface_dice", "false_positive_lesions")
SPREAD = Chart("Dice of each case", "Share of cases, worst first", "Dice", "A mean hides the failures on the left.")
REVIEW = Chart(
    "What review buys",
    "Share sent for review, most uncertain first",
    "Mean Dice of the rest",
    "The curve rises if the uncertainty picks out the poor masks.",
)


@dataclass(frozen=True, eq=False)
class Output:
    """A guess and its reference on the scan's own grid. They are nearly all zeros, so a cohort's fit in memory."""

    packed: bytes
    grid: Grid
    in_mm: bool
    trials: np.ndarray

    @classmethod
    def of(cls, guess: Guess, reference: np.ndarray, grid: Grid, classes: int, *, in_mm: bool) -> "Output":
        packed = zlib.compress(np.stack([guess.chance, guess.classes, guess.relative, reference]).tobytes(), 1)
        return cls(packed, grid, in_mm, guess.trials(reference, classes))

    def unpack(self) -> tuple[Guess, np.ndarray]:
        *guess, reference = np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(4, *self.grid.shape)
        return Guess(*guess), reference


class SegmentScorer(Scorer):
    strata = ("with a lesion", "empty mask")

    def __init__(self, labels: Labels, *, in_mm: bool) -> None:
        self._labels, self._in_mm = labels, in_mm
        unit = "mm" if in_mm else "voxels"
        self._by_class = [f"dice_{value}" for value in labels.values] if len(labels.values) > 1 else []
        self.metric_names = {
            "dice": "Dice",
            "sensitivity": "Sensitivity",
            "relative_area_difference": "Relative area difference",
            "hd95": f"HD95 ({unit})",
            "surface_dice": "Surface Dice",
            "false_positive_lesions": "False-positive lesions",
            "uncertainty_correlation": "Uncertainty against Dice",
        } | {name: f"Dice of label {name.removeprefix('dice_')}" for name in self._by_class}
        where = "whole scans" if labels.drawn_plane is None else "the drawn slices only, which hides errors elsewhere"
        self.metric_notes = (
            f"Figures are means over patients, on {where}. An empty mask has a Dice of 1 if nothing is found and 0"
            f" otherwise, and a miss or a false alarm has the scan's diagonal as its HD95. Surface Dice allows"
            f" {TOLERANCE} {unit}. A false-positive lesion is a piece that touches no true one. Uncertainty against"
            " Dice is a rank correlation: the nearer −1, the better."
        ) + (" Each case's figure is the mean over the labels that are in it, or were found." if self._by_class else "")

    def fit(self, cases: Sequence[Case], outputs: Sequence[Output] | None) -> Json:
        trials = [output.trials for output in outputs or []]
        return (best_decision(trials) if trials else plain_decision(len(self._labels.values))).model_dump()

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], decision: Json) -> Results:
        rows = [self._measure(output, Decision(**decision)) for output in outputs]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return columns | {"weight": patient_weights(cases)}

    def _measure(self, output: Output, decision: Decision) -> dict[str, float]:
        guess, reference = output.unpack()
        predicted = guess.mask(decision) * (reference != UNKNOWN)
        spacing = voxel_sizes(output.grid.affine).tolist() if self._in_mm else [1.0] * 3
        nearest = io_orientation(output.grid.affine)[:, 0]
        flat = [axis for axis in range(3) if reference.shape[axis] == 1 or nearest[axis] == self._labels.drawn_plane]
        numbers = range(1, len(self._labels.values) + 1)
        by_class = {
            number: compare_regions(predicted == number, reference == number, spacing, TOLERANCE, flat)
            for number in numbers
            if (predicted == number).any() or (reference == number).any()
        }
        measured = list(by_class.values()) or [compare_regions(predicted > 0, predicted > 0, spacing, TOLERANCE)]
        row = {name: _mean([each[name] for each in measured]) for name in MEANS}
        row["false_positive_lesions"] *= len(measured)
        if self._in_mm and not output.in_mm:
            row |= {"hd95": np.nan, "surface_dice": np.nan}
        row |= {name: by_class[at]["dice"] if at in by_class else np.nan for at, name in enumerate(self._by_class, 1)}
        return row | {"uncertainty": guess.uncertainty()}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        weights = weights * results["weight"]
        means = {
            name: weighted_mean(np.nan_to_num(results[name]), weights * np.isfinite(results[name]))
            for name in (*MEANS, *self._by_class)
        }
        doubt, dice = (scipy.stats.rankdata(results[name]) for name in ("uncertainty", "dice"))

        def covariance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return weighted_mean(one * other, weights) - weighted_mean(one, weights) * weighted_mean(other, weights)

        spread = np.sqrt((covariance(doubt, doubt) * covariance(dice, dice)).round(6).clip(0))
        return means | {"uncertainty_correlation": safe_divide(covariance(doubt, dice), spread)}

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        shares, dice = np.linspace(0, 1, 51), results["dice"]
        by_doubt = dice[np.argsort(-results["uncertainty"], kind="stable")]
        rest = np.array([by_doubt[int(share * len(dice)) :].mean() for share in shares[:41]])
        return {SPREAD: (shares, np.quantile(dice, shares)), REVIEW: (shares[:41], rest)}

    def errors(self, results: Results) -> np.ndarray:
        return 1 - results["dice"]

    def caption(self, result: Mapping[str, Any]) -> str:
        false = result["false_positive_lesions"]
        return f"Dice {result['dice']:.2f}, uncertainty {result['uncertainty']:.2f}, {false:.0f} false lesion(s)"


def _mean(values: Sequence[float]) -> float:
    known = [value for value in values if np.isfinite(value)]
    return sum(known) / len(known) if known else np.nan
