"""The FIRE protocol's figures, for the whole method and for each step of its geometry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import Row, normalised_value
from locum.errors import InputError
from locum.evidence.classification import safe_divide
from locum.evidence.estimates import Results
from locum.evidence.registration import MAX_LARGEST_ERROR, MAX_MEDIAN_ERROR, THRESHOLDS, outcome, successes
from locum.tasks.contract import Chart, Json, Scorer
from locum.tasks.match.pairs import Pair
from locum.tasks.match.registration import Registration
from locum.tasks.match.transform import Transform

MOST_CATEGORIES = 12
NO_CATEGORY = "pairs"
OUTCOMES = ("acceptable", "inaccurate", "failed")
EARLIER_STEPS = ("homography", "quadratic")


@dataclass(frozen=True)
class Output:
    registration: Registration
    errors: dict[str, np.ndarray]  # Of each control point, under the `result` and each of the earlier steps.

    @classmethod
    def of(cls, found: Registration, pair: Pair) -> "Output":
        def errors(transform: Transform | None) -> np.ndarray:
            mapped = transform.to_fixed(pair.moving_points) if transform else np.nan
            return pair.scale * np.linalg.norm(mapped - pair.fixed_points, axis=1)

        steps = {"result": found.transform, "homography": found.homography, "quadratic": found.quadratic}
        return cls(found, {name: errors(transform) for name, transform in steps.items()})


class MatchScorer(Scorer):
    metric_notes = (
        f"AUC is the share of pairs whose mean error is under t pixels, averaged over t = 1 to {THRESHOLDS[-1]}."
        " mAUC is its plain mean over the categories. A pair is inaccurate if its median error is over"
        f" {MAX_MEDIAN_ERROR} pixels or its largest over {MAX_LARGEST_ERROR}, and failed if it has under four matches or was"
        " refused. All arms share one geometry, so the rows show what the keypoints contribute. mAUC at the"
        " homography and at the quadratic, before any refinement or refusal, shows what the geometry does."
    )

    def __init__(self, categories: Sequence[str] = ()) -> None:
        self.strata = list(categories)

    def stratum(self, row: Row) -> int:
        """The number of the row's category, which is added if it is new."""
        name, known = row["category"] or NO_CATEGORY, [normalised_value(each) for each in self.strata]
        if normalised_value(name) in known:
            return known.index(normalised_value(name))
        if len(known) == MOST_CATEGORIES:
            raise InputError(f"{row.table} has over {MOST_CATEGORIES} values in column 'category'. Merge some.")
        self.strata = [*self.strata, name]
        return len(known)

    @property
    def metric_names(self) -> Mapping[str, str]:  # type: ignore[override]
        by_category = {f"auc_{normalised_value(name)}": f"AUC, {name}" for name in self._categories}
        by_step = {f"mauc_{step}": f"mAUC at the {step}" for step in EARLIER_STEPS}
        return {"mauc": "mAUC", **by_step, **{name: name.capitalize() for name in OUTCOMES}, **by_category}

    @property
    def _categories(self) -> Sequence[str]:
        return self.strata if len(self.strata) > 1 else []

    def fit(self, cases: Sequence[Case], outputs: Sequence[Output] | None) -> Json:
        return {}

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], decision: Json) -> Results:
        errors = [output.errors["result"] for output in outputs]
        return {
            "category": np.array([self.strata[case.stratum or 0] for case in cases]),
            "outcome": np.array([outcome(each) for each in errors]),
            "mean_error": np.array([each.mean() for each in errors]),
            "median_error": np.array([np.median(each) for each in errors]),
            "largest_error": np.array([each.max() for each in errors]),
            "inliers": np.array([output.registration.inliers for output in outputs]),
        } | {f"{step}_error": np.array([output.errors[step].mean() for output in outputs]) for step in EARLIER_STEPS}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        """A resample that lacks one of the cases' categories has no mAUC."""

        def auc(column: str, category: str) -> np.ndarray:
            inside = weights * (results["category"] == category)
            return safe_divide(inside @ successes(results[column]).mean(axis=1), inside.sum(axis=1))

        def mauc(column: str) -> np.ndarray:
            return np.mean([auc(column, category) for category in np.unique(results["category"])], axis=0)

        return {
            "mauc": mauc("mean_error"),
            **{f"mauc_{step}": mauc(f"{step}_error") for step in EARLIER_STEPS},
            **{name: safe_divide(weights @ (results["outcome"] == name), weights.sum(axis=1)) for name in OUTCOMES},
            **{f"auc_{normalised_value(name)}": auc("mean_error", name) for name in self._categories},
        }

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        curves = {}
        for name in dict.fromkeys(results["category"].tolist()):
            errors = results["mean_error"][results["category"] == name]
            title = f"Success, {name}" if self._categories else "Success"
            chart = Chart(title, "Threshold, pixels", "Share of pairs", "Pairs with a mean error under the threshold.")
            curves[chart] = np.r_[0, THRESHOLDS], np.r_[0, successes(errors).mean(axis=0)]
        return curves

    def errors(self, results: Results) -> np.ndarray:
        return np.nan_to_num(results["mean_error"], nan=np.inf)

    def caption(self, result: Mapping[str, Any]) -> str:
        if result["outcome"] == "failed":
            return "Refused, and shown as it was given."
        return f"Mean error {result['mean_error']:.1f} pixels, with {result['inliers']} inliers: {result['outcome']}."
