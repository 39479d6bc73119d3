"""Scores predicted masks against their references: Dice, surface distances and false positives."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation

from locum.cohort.patients import Case, patient_weights
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.estimates import Results
from locum.evidence.segmentation import compare_regions
from locum.images.scan import Scan
from locum.inference.config import OperatingPoint
from locum.inference.postprocessing import ProbabilityMap, best_operating_point, default_operating_point
from locum.preprocessing.labels import IGNORE
from locum.preprocessing.resampling import Grid
from locum.tasks.contract import Chart, Scorer
from locum.tasks.segment.config import SegmentConfig

TOLERANCE = 2  # Of surface Dice, in mm or voxels.
MEANS = ("dice", "sensitivity", "relative_area_difference", "hd95", "surface_dice", "false_positive_lesions")
SPREAD = Chart("Dice of each case", "Share of cases, worst first", "Dice", "A mean hides the failures on the left.")
REVIEW = Chart(
    "Dice after manual review",
    "Share sent for review, most uncertain first",
    "Mean Dice of the rest",
    "The curve rises if the uncertainty picks out the poor masks.",
)


@dataclass(frozen=True, eq=False)
class Output:
    """A probability map and its reference on the scan's own grid, compressed so that a cohort's fit in memory."""

    packed: bytes
    grid: Grid
    in_mm: bool
    threshold_sweep: np.ndarray

    @classmethod
    def of(cls, found: ProbabilityMap, reference: np.ndarray, scan: Scan, classes: int) -> "Output":
        packed = zlib.compress(np.stack([found.probability, found.classes, found.relative, reference]).tobytes(), 1)
        return cls(packed, Grid.of(scan), scan.in_mm, found.threshold_sweep(reference, classes))


class SegmentScorer(Scorer):
    output_type = Output

    def __init__(self, config: SegmentConfig, cases: Sequence[Case]) -> None:
        self._config, self._in_mm = config, config.preprocessing.in_mm
        unit = "mm" if self._in_mm else "voxels"
        self._by_class = [f"dice_{value}" for value in config.labels] if len(config.labels) > 1 else []
        self.metric_names = {
            "dice": "Dice",
            "sensitivity": "Sensitivity",
            "relative_area_difference": "Relative area difference",
            "hd95": f"HD95 ({unit})",
            "surface_dice": "Surface Dice",
            "false_positive_lesions": "False-positive lesions",
            "uncertainty_correlation": "Uncertainty against Dice",
        } | {name: f"Dice of label {name.removeprefix('dice_')}" for name in self._by_class}
        where = "whole scans" if config.drawn_plane is None else "the drawn slices only, which hides errors elsewhere"
        self.metric_notes = (
            f"Figures are means over patients, on {where}. An empty mask has a Dice of 1 if nothing is found and 0"
            f" otherwise, and a miss or a false alarm has the scan's diagonal as its HD95. Surface Dice allows"
            f" {TOLERANCE} {unit}. A false-positive lesion is a component that touches no true one. Uncertainty against"
            " Dice is a rank correlation: the nearer −1, the better."
        ) + (" Each case's figure is the mean over the labels that are in it, or were found." if self._by_class else "")

    def fit(self, cases: Sequence[Case], outputs: Sequence[Output] | None) -> OperatingPoint:
        sweeps, plan = [output.threshold_sweep for output in outputs or []], self._config.postprocessing
        return best_operating_point(sweeps, plan) if sweeps else default_operating_point(plan, len(self._config.labels))

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], operating_point: OperatingPoint) -> Results:
        rows = [self._measure(output, operating_point) for output in outputs]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return columns | {"weight": patient_weights(cases)}

    def _measure(self, output: Output, point: OperatingPoint) -> dict[str, float]:
        probability, classes, relative, reference = np.frombuffer(zlib.decompress(output.packed), np.uint8).reshape(
            4, *output.grid.shape
        )
        found = ProbabilityMap(probability, classes, relative, self._config.postprocessing)
        predicted = found.mask(point) * (reference != IGNORE)
        spacing = voxel_sizes(output.grid.affine).tolist() if self._in_mm else [1.0] * 3
        nearest = io_orientation(output.grid.affine)[:, 0]
        flat = [axis for axis in range(3) if reference.shape[axis] == 1 or nearest[axis] == self._config.drawn_plane]
        numbers = range(1, len(self._config.labels) + 1)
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
        return row | {"uncertainty": found.uncertainty()}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        weights = weights * results["weight"]
        means = {
            name: weighted_mean(np.nan_to_num(results[name]), weights * np.isfinite(results[name]))
            for name in (*MEANS, *self._by_class)
        }
        uncertainty, dice = (scipy.stats.rankdata(results[name]) for name in ("uncertainty", "dice"))

        def covariance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return weighted_mean(one * other, weights) - weighted_mean(one, weights) * weighted_mean(other, weights)

        spread = np.sqrt((covariance(uncertainty, uncertainty) * covariance(dice, dice)).round(6).clip(0))
        return means | {"uncertainty_correlation": safe_divide(covariance(uncertainty, dice), spread)}

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        shares, dice = np.linspace(0, 1, 51), results["dice"]
        by_uncertainty = dice[np.argsort(-results["uncertainty"], kind="stable")]
        rest = np.array([by_uncertainty[int(share * len(dice)) :].mean() for share in shares[:41]])
        return {SPREAD: (shares, np.quantile(dice, shares)), REVIEW: (shares[:41], rest)}

    def errors(self, results: Results) -> np.ndarray:
        return 1 - results["dice"]

    def caption(self, result: Mapping[str, Any]) -> str:
        false = result["false_positive_lesions"]
        return f"Dice {result['dice']:.2f}, uncertainty {result['uncertainty']:.2f}, {false:.0f} false lesion(s)"


def _mean(values: Sequence[float]) -> float:
    known = [value for value in values if np.isfinite(value)]
    return sum(known) / len(known) if known else np.nan
