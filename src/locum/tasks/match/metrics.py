"""Scores registrations by the FIRE protocol, for the final transform and for each earlier step of the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import normalised_value
from locum.evidence.classification import safe_divide
from locum.evidence.estimates import Results
from locum.evidence.intervals import PROPORTION, SCORE, smallest_group
from locum.evidence.registration import MAX_LARGEST_ERROR, MAX_MEDIAN_ERROR, THRESHOLDS, outcome, successes
from locum.tasks.contract import Chart, Scorer
from locum.tasks.match.config import MatchConfig
from locum.tasks.match.pairs import Pair, categories
from locum.tasks.match.registration import Registration
from locum.tasks.match.transform import Transform

OUTCOMES = ("acceptable", "inaccurate", "failed")
EARLIER_STEPS = ("homography", "quadratic")


def _effective_patients(results: Results, patients: np.ndarray) -> int:
    """Count the patients that a mean over the categories rests on. One of the smallest category weighs most."""
    categories = results["category"]
    return min(len(set(categories)) * smallest_group(categories, patients), len(set(patients)))


MEAN_OF_CATEGORIES = replace(SCORE, count=_effective_patients)


@dataclass(frozen=True)
class Output:
    errors: dict[str, np.ndarray]  # Of each control point, under the `result` and each earlier step. NaN with no fit.
    inliers: int
    refused: bool

    @classmethod
    def of(cls, found: Registration, pair: Pair) -> "Output":
        def errors(transform: Transform | None) -> np.ndarray:
            assert pair.moving_points is not None and pair.fixed_points is not None
            mapped = transform.to_fixed(pair.moving_points) if transform else np.nan
            return pair.scale * np.linalg.norm(mapped - pair.fixed_points, axis=1)

        steps = {"result": found.last_fit, "homography": found.homography, "quadratic": found.quadratic}
        return cls({name: errors(transform) for name, transform in steps.items()}, found.inliers, bool(found.refusal))


class MatchScorer(Scorer):
    output_type = Output
    main_metric = "mauc_homography"  # Refinement by correlation ends at the same fit from almost any keypoints.
    metric_notes = (
        f"AUC is the share of pairs whose mean error is under t pixels, averaged over t = 1 to {THRESHOLDS[-1]}."
        " mAUC is its plain mean over the categories. A pair is inaccurate if its median error is over"
        f" {MAX_MEDIAN_ERROR} pixels or its largest over {MAX_LARGEST_ERROR}, and failed if too few matches are left"
        " for a homography. A pair that Locum would refuse is scored by its last fit, and also counts as refused. Arms"
        " are compared by mAUC at the homography, which is where the paper stops and which the keypoints alone decide."
        " The quadratic and the refinement then make up for most differences between keypoints."
    )

    def __init__(self, config: MatchConfig, cases: Sequence[Case]) -> None:
        self._spellings = categories(cases)
        self._by_category = {f"auc_{key}": name for key, name in self._spellings.items() if len(self._spellings) > 1}
        self.metric_names = {
            "mauc": "mAUC",
            **{f"mauc_{step}": f"mAUC at the {step}" for step in EARLIER_STEPS},
            **{name: name.capitalize() for name in OUTCOMES},
            "refused": "Refused",
            **{metric: f"AUC, {name}" for metric, name in self._by_category.items()},
        }
        self.metric_ranges = {
            name: SCORE if name in self._by_category else MEAN_OF_CATEGORIES for name in self.metric_names
        } | dict.fromkeys((*OUTCOMES, "refused"), PROPORTION)

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], operating_point: None) -> Results:
        errors = [output.errors["result"] for output in outputs]
        return {
            "category": np.array([self._spellings[normalised_value(case.stratum.name)] for case in cases]),
            "outcome": np.array([outcome(each) for each in errors]),
            "mean_error": np.array([each.mean() for each in errors]),
            "median_error": np.array([np.median(each) for each in errors]),
            "largest_error": np.array([each.max() for each in errors]),
            "inliers": np.array([output.inliers for output in outputs]),
            "refused": np.array([output.refused for output in outputs]),
        } | {f"{step}_error": np.array([output.errors[step].mean() for output in outputs]) for step in EARLIER_STEPS}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        """Compute each metric for each resample. One that lacks any of the cases' categories has no mAUC."""

        def auc(column: str, category: str) -> np.ndarray:
            inside = weights * (results["category"] == category)
            return safe_divide(inside @ successes(results[column]).mean(axis=1), inside.sum(axis=1))

        def mauc(column: str) -> np.ndarray:
            return np.mean([auc(column, category) for category in np.unique(results["category"])], axis=0)

        return {
            "mauc": mauc("mean_error"),
            **{f"mauc_{step}": mauc(f"{step}_error") for step in EARLIER_STEPS},
            **{name: safe_divide(weights @ (results["outcome"] == name), weights.sum(axis=1)) for name in OUTCOMES},
            "refused": safe_divide(weights @ results["refused"], weights.sum(axis=1)),
            **{metric: auc("mean_error", name) for metric, name in self._by_category.items()},
        }

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        curves = {}
        for name in dict.fromkeys(results["category"].tolist()):
            errors = results["mean_error"][results["category"] == name]
            title = f"Success, {name}" if self._by_category else "Success"
            chart = Chart(title, "Threshold, pixels", "Share of pairs", "Pairs with a mean error under the threshold.")
            curves[chart] = np.r_[0, THRESHOLDS], np.r_[0, successes(errors).mean(axis=0)]
        return curves

    def errors(self, results: Results) -> np.ndarray:
        return np.nan_to_num(results["mean_error"], nan=np.inf)

    def caption(self, result: Mapping[str, Any]) -> str:
        if result["refused"]:
            return "Refused, and shown as it was given."
        return f"Mean error {result['mean_error']:.1f} pixels, with {result['inliers']} inliers: {result['outcome']}."
