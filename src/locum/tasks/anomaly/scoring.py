"""From trials to results, metrics and the FROC curve."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from locum.cohort.patients import Case, patient_weights
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.detection import MIN_COVERAGE, MIN_PRECISION
from locum.evidence.estimates import Results
from locum.tasks.anomaly.trials import MOST_FALSE_SHARE, SIZE_EDGES, THRESHOLDS, Trials, choose_threshold
from locum.tasks.contract import Chart, Json, Scorer

SIZES = ("small", "medium", "large")
FROC_REACH = 4  # Times the allowed false positives.
FROC = Chart(
    "FROC",
    "False positives a scan",
    "Lesion sensitivity",
    "As the threshold falls. A curve ends where false findings grow too many or too large.",
)
FALSE_ALARMS = Chart("False positives", "Threshold", "False positives a scan", "On scans that are marked healthy.")


class AnomalyScorer(Scorer):
    strata = ("with a lesion", "healthy")

    def __init__(self, false_positives: float, *, in_mm: bool) -> None:
        self._false_positives = false_positives
        low, high = (f"{edge / 1000:g} ml" if in_mm else f"{edge:,} voxels" for edge in SIZE_EDGES)
        self.metric_names = {
            "lesion_sensitivity": "Lesion sensitivity",
            "false_positives": "False positives a scan",
            "dice": "Dice",
            "average_precision": "Voxel average precision",
            "sensitivity_small": f"Sensitivity under {low}",
            "sensitivity_medium": f"Sensitivity from {low} to {high}",
            "sensitivity_large": f"Sensitivity from {high}",
        }
        self.metric_notes = (
            f"Each arm's threshold was set for at most {false_positives:g} false positives a scan. A predicted piece is"
            f" true if at least {MIN_PRECISION:.0%} of it lies in lesions, and otherwise a false positive. A lesion"
            f" is found if true pieces cover at least {MIN_COVERAGE:.0%} of it. Dice and average precision are means"
            " over the patients who have a lesion, on whole scans: a lesion outside the searched region is missed."
        )

    def fit(self, cases: Sequence[Case], outputs: Sequence[Trials] | None) -> Json:
        return {"threshold": choose_threshold(outputs or [], self._false_positives)}

    def results(self, cases: Sequence[Case], outputs: Sequence[Trials], decision: Json) -> Results:
        at = int(np.abs(np.subtract(THRESHOLDS, decision["threshold"])).argmin())
        lesions, found = np.array([each.lesions for each in outputs]), np.array([each.found for each in outputs])
        false = np.array([each.false for each in outputs])
        columns = {
            "threshold": np.full(len(cases), THRESHOLDS[at]),
            "lesions": lesions.sum(axis=1),
            "found": found[:, at].sum(axis=1),
            "false_positives": false[:, at, 0].astype(int),
            "dice": np.array([each.dice[at] for each in outputs]),
            "average_precision": np.array([each.average_precision for each in outputs]),
        }
        for number, size in enumerate(SIZES):
            columns |= {f"lesions_{size}": lesions[:, number], f"found_{size}": found[:, at, number]}
        return columns | {"weight": patient_weights(cases), "found_curve": found.sum(axis=2), "false_curve": false}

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
        passes = (rate <= FROC_REACH * self._false_positives) & (share <= FROC_REACH * MOST_FALSE_SHARE)
        shown = slice(np.cumprod(passes).sum())
        if not results["lesions"].any():
            return {FALSE_ALARMS: (np.array(THRESHOLDS)[shown], rate[shown])}
        sensitivity = weight @ results["found_curve"] / (weight @ results["lesions"])
        return {FROC: (rate[shown], sensitivity[shown])}

    def errors(self, results: Results) -> np.ndarray:
        """A healthy scan's error rises with its false positives, and is a half at the allowed number."""
        false = results["false_positives"]
        return np.where(results["lesions"], 1 - results["dice"], false / (false + self._false_positives))

    def caption(self, result: Mapping[str, Any]) -> str:
        found = f"{result['found']} of {result['lesions']} lesion(s) found, Dice {result['dice']:.2f}"
        return f"{found if result['lesions'] else 'Healthy'}, {result['false_positives']} false positive(s)"
