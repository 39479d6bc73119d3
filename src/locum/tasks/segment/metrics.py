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
from locum.evidence.intervals import AMOUNT, CORRELATION, COUNT, PROPORTION, SCORE
from locum.evidence.segmentation import compare_regions
from locum.images.scan import Scan
from locum.inference.config import OperatingPoint
from locum.inference.postprocessing import (
    ProbabilityMap,
    Strength,
    best_operating_point,
    default_operating_point,
    with_detection,
)
from locum.preprocessing.labels import IGNORE
from locum.preprocessing.plan import FixedSpacing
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
    voxel_size: float
    healthy: Strength | None  # Of what was found in a healthy scan, or in the slabs of it that are far from any lesion.

    @classmethod
    def of(cls, found: ProbabilityMap, reference: np.ndarray, scan: Scan, config: SegmentConfig) -> "Output":
        packed = zlib.compress(np.stack([found.probability, found.classes, found.relative, reference]).tobytes(), 1)
        # Without whole healthy slices, as in a picture or a mask of a few slices, a band of rows serves.
        assert isinstance(config.preprocessing.grid, FixedSpacing)
        is_slices = io_orientation(scan.affine)[:, 0] == config.preprocessing.grid.plane
        in_plane = ~is_slices * np.array(scan.shape)
        axis = (is_slices if is_slices.any() and config.drawn_plane is None else in_plane).argmax()
        healthy = found.healthy_strength(reference, int(axis))
        sweep = found.threshold_sweep(reference, len(config.labels))
        return cls(packed, Grid.of(scan), scan.in_mm, sweep, found.voxel_size, healthy)


class SegmentScorer(Scorer):
    output_type = Output
    class_noun = "structure"
    metric_ranges = (
        dict.fromkeys(("dice", "sensitivity", "surface_dice"), SCORE)
        | dict.fromkeys(("relative_area_difference", "hd95"), AMOUNT)
        | {"false_positive_lesions": COUNT, "false_alarms": PROPORTION, "uncertainty_correlation": CORRELATION}
    )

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
            "false_alarms": "Healthy slabs with a finding",
            "uncertainty_correlation": "Uncertainty against Dice",
        } | {name: f"Dice of label {name.removeprefix('dice_')}" for name in self._by_class}
        where = "whole scans" if config.drawn_plane is None else "the drawn slices only, which hides errors elsewhere"
        self.metric_notes = (
            f"Figures are means over patients, on {where}. An empty mask has a Dice of 1 if nothing is found and 0"
            f" otherwise, and a miss or a false alarm has the scan's diagonal as its HD95. Surface Dice allows"
            f" {TOLERANCE} {unit}. A false-positive lesion is a component that touches no true one. A healthy slab is a"
            " scan with an empty mask, or the part of a scan that is far from any lesion. Uncertainty against"
            " Dice is a rank correlation: the nearer −1, the better."
        ) + (" Each case's figure is the mean over the labels that are in it, or were found." if self._by_class else "")

    def fit(self, cases: Sequence[Case], outputs: Sequence[Output] | None) -> OperatingPoint:
        sweeps, plan = [output.threshold_sweep for output in outputs or []], self._config.postprocessing
        if not outputs:
            return default_operating_point(plan, len(self._config.labels))
        healthy = [output.healthy for output in outputs if output.healthy]
        return with_detection(best_operating_point(sweeps, plan), healthy, plan)

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], operating_point: OperatingPoint) -> Results:
        rows = [self._measure(output, operating_point) for output in outputs]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return columns | {"weight": patient_weights(cases)}

    def _measure(self, output: Output, point: OperatingPoint) -> dict[str, float]:
        probability, classes, relative, reference = np.frombuffer(zlib.decompress(output.packed), np.uint8).reshape(
            4, *output.grid.shape
        )
        found = ProbabilityMap(probability, classes, relative, self._config.postprocessing, output.voxel_size)
        predicted = (mask := found.mask(point)) * (reference != IGNORE)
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
        least = point.threshold * (self._config.postprocessing.min_peak if point.relative else 1)
        alarm = float(point.detects(*output.healthy) and output.healthy[0] >= least) if output.healthy else np.nan
        return row | {"false_alarms": alarm, "uncertainty": found.uncertainty(mask)}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        weights = weights * results["weight"]
        means = {
            name: weighted_mean(np.nan_to_num(results[name]), weights * np.isfinite(results[name]))
            for name in (*MEANS, "false_alarms", *self._by_class)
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
