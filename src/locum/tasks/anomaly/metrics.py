"""Scores lesion detection: sensitivity, false positives, Dice and the FROC curve."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from locum.cohort.patients import Case, patient_weights
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.detection import MIN_COVERAGE, MIN_PRECISION
from locum.evidence.estimates import Results
from locum.evidence.intervals import COUNT, PROPORTION, SCORE
from locum.tasks.anomaly.config import AnomalyConfig, OperatingPoint
from locum.tasks.anomaly.threshold_sweep import SIZE_EDGES, ThresholdSweep, choose_threshold
from locum.tasks.contract import Chart, Scorer

SIZES = ("small", "medium", "large")
FROC_REACH = 4  # A curve is drawn up to this many times the allowed false positives.
FROC = Chart(
    "FROC",
    "False positives per scan",
    "Lesion sensitivity",
    "The threshold falls along each curve, which ends where false positives grow too many or too large.",
)
FALSE_ALARMS = Chart("False positives", "Threshold", "False positives per scan", "On scans that are marked healthy.")


class AnomalyScorer(Scorer):
    output_type = ThresholdSweep

    def __init__(self, config: AnomalyConfig, cases: Sequence[Case]) -> None:
        self._plan, in_ml = config.thresholding, config.preprocessing.in_ml
        low, high = (f"{edge / 1000:g} ml" if in_ml else f"{edge:,} voxels" for edge in SIZE_EDGES)
        self.metric_names = {
            "lesion_sensitivity": "Lesion sensitivity",
            "false_positives": "False positives per scan",
            "dice": "Dice",
            "average_precision": "Voxel average precision",
            "sensitivity_small": f"Sensitivity under {low}",
            "sensitivity_medium": f"Sensitivity from {low} to {high}",
            "sensitivity_large": f"Sensitivity from {high}",
        }
        others = {"false_positives": COUNT, "dice": SCORE, "average_precision": SCORE}
        self.metric_ranges = dict.fromkeys(self.metric_names, PROPORTION) | others
        self.metric_notes = (
            f"Each arm's threshold was set for at most {self._plan.false_positives:g} false positives per scan. A"
            f" predicted component is true if at least {MIN_PRECISION:.0%} of it lies in lesions, and a lesion is found"
            f" if true components cover at least {MIN_COVERAGE:.0%} of it. Dice and average precision are means over"
            " the patients who have a lesion, on whole scans: a lesion outside the search region is missed."
        )

    def fit(self, cases: Sequence[Case], outputs: Sequence[ThresholdSweep] | None) -> OperatingPoint:
        return OperatingPoint(threshold=choose_threshold(outputs or [], self._plan))

    def results(self, cases: Sequence[Case], outputs: Sequence[ThresholdSweep], operating_point: Any) -> Results:
        at = self._index(operating_point)
        lesions, found = np.array([each.lesions for each in outputs]), np.array([each.found for each in outputs])
        false = np.array([each.false for each in outputs])
        columns = {
            "threshold": np.full(len(cases), self._plan.thresholds[at]),
            "lesions": lesions.sum(axis=1),
            "found": found[:, at].sum(axis=1),
            "false_positives": false[:, at, 0].astype(int),
            "dice": np.array([each.dice[at] for each in outputs]),
            "average_precision": np.array([each.average_precision for each in outputs]),
        }
        for number, size in enumerate(SIZES):
            columns |= {f"lesions_{size}": lesions[:, number], f"found_{size}": found[:, at, number]}
        return columns | {"weight": patient_weights(cases), "found_curve": found.sum(axis=2), "false_curve": false}

    def mask(self, output: ThresholdSweep, operating_point: OperatingPoint) -> np.ndarray:
        return output.mask(self._index(operating_point)).view(np.uint8)

    def _index(self, point: OperatingPoint) -> int:
        return int(np.abs(np.subtract(self._plan.thresholds, point.threshold)).argmin())

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        weights = weights * results["weight"]
        names = {"lesion_sensitivity": ""} | {f"sensitivity_{size}": f"_{size}" for size in SIZES}
        return {
            name: safe_divide(weights @ results[f"found{part}"], weights @ results[f"lesions{part}"])
            for name, part in names.items()
        } | {
            name: weighted_mean(np.nan_to_num(results[name]), weights * np.isfinite(results[name]))
            for name in ("false_positives", "dice", "average_precision")
        }

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        weight = results["weight"]
        rate, share = np.average(results["false_curve"], 0, weight).T
        passes = (rate <= FROC_REACH * self._plan.false_positives) & (share <= FROC_REACH * self._plan.max_false_share)
        shown = slice(np.cumprod(passes).sum())
        if not results["lesions"].any():
            return {FALSE_ALARMS: (np.array(self._plan.thresholds)[shown], rate[shown])}
        sensitivity = weight @ results["found_curve"] / (weight @ results["lesions"])
        return {FROC: (rate[shown], sensitivity[shown])}

    def errors(self, results: Results) -> np.ndarray:
        """Give 1 − Dice or, for a healthy scan, a figure that reaches a half at the allowed false positives."""
        false = results["false_positives"]
        return np.where(results["lesions"], 1 - results["dice"], false / (false + self._plan.false_positives))

    def caption(self, result: Mapping[str, Any]) -> str:
        found = f"{result['found']} of {result['lesions']} lesion(s) found, Dice {result['dice']:.2f}"
        return f"{found if result['lesions'] else 'Healthy'}, {result['false_positives']} false positive(s)"
