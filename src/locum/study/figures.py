"""Builds the parts of metrics.json that a study and an external evaluation share. None holds an id or a path."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from locum import __version__
from locum.cohort.patients import Case, Patients
from locum.cohort.table import LeftOut
from locum.evidence.agreement import agreement_by_size, bland_altman, confusion_matrix, predictive_values
from locum.evidence.estimates import Outcomes, Results, estimate
from locum.report.pages import RUN_FORMAT
from locum.study.subgroups import MIN_SUBGROUP
from locum.tasks.contract import Chart, Cohorts, Json, Scorer

INTERVALS = (
    "Each arm's 95% intervals come from a jackknife over patients, and allow at each end for one more extreme patient;"
    " for a proportion of independent cases they are Clopper-Pearson intervals."
)


def describe_scores(task: str, title: str, scorer: Scorer, outcomes: Mapping[str, Outcomes]) -> Json:
    series: dict[Chart, Json] = defaultdict(dict)
    for arm, scored in outcomes.items():
        for chart, points in scorer.curves(scored.pooled()).items():
            series[chart][arm] = points
    return {
        "format": RUN_FORMAT,
        "locum": __version__,
        "task": task,
        "title": title,
        "main_metric": scorer.main_metric,
        "metric_names": dict(scorer.metric_names),
        "metric_notes": scorer.metric_notes,
        "arms": {arm: estimate(scored, scorer.metrics, scorer.ranges()) for arm, scored in outcomes.items()},
        "by_class": {name: dict(keys) for name, keys in scorer.by_class.items()},
        "class_noun": scorer.class_noun,
        "confusion": describe_confusion(scorer, outcomes),
        "agreement": describe_agreement(outcomes),
        "charts": [describe_chart(chart, lines) for chart, lines in series.items()],
    }


def describe_chart(chart: Chart, lines: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Json:
    return asdict(chart) | {"lines": {arm: np.round(points, 4).tolist() for arm, points in lines.items()}}


def describe_confusion(scorer: Scorer, outcomes: Mapping[str, Outcomes]) -> Json:
    """Give each arm's confusion matrix, and the predictive values of the positive class or of each class."""
    described = {}
    for arm, scored in outcomes.items():
        if repeats := [each for results in scored.repeats if (each := scorer.predicted_classes(results))]:
            classes = list(repeats[0][0])
            numbered = replace(scored, repeats=[{"truth": each[1], "predicted": each[2]} for each in repeats])
            positives = classes[1:] if len(classes) == 2 else classes
            described[arm] = {
                "classes": classes,
                "counts": confusion_matrix(numbered, len(classes)).round(2).tolist(),
                "predictive_values": {name: predictive_values(numbered, classes.index(name)) for name in positives},
            }
    return described


def describe_agreement(outcomes: Mapping[str, Outcomes]) -> list[Json]:
    """Compare the volumes of each arm's results `predicted_ml` and `reference_ml`, and of any `predicted_ml_NAME`."""
    described = []
    for arm, scored in outcomes.items():
        for key in scored.repeats[0]:
            named = re.fullmatch(r"predicted_ml(_(.+))?", key, re.DOTALL)
            if not named or (reference := f"reference_ml{named[1] or ''}") not in scored.repeats[0]:
                continue
            repeats: list[Results] = [{"predicted": each[key], "reference": each[reference]} for each in scored.repeats]
            volumes = np.array([list(each.values()) for each in repeats])
            # A structure that is in neither mask would only crowd the origin, and narrow the limits.
            is_used = np.isfinite(volumes).all(axis=(0, 1)) & volumes.any(axis=(0, 1))
            known = replace(scored, repeats=repeats).take(np.flatnonzero(is_used))
            if len(set(known.patients)) >= MIN_SUBGROUP:
                about = {"arm": arm, "structure": named[2], "cases": len(known.patients)}
                described.append(about | bland_altman(known) | {"groups": agreement_by_size(known, MIN_SUBGROUP)})
    return described


def describe_cases(cohorts: Cohorts, patients: Patients, left_out: Sequence[LeftOut]) -> Json:
    reasons = Counter((each.table, each.reason) for each in left_out)

    def counts(cases: Sequence[Case]) -> Json:
        strata = Counter(name for _, name in sorted(case.stratum for case in cases if case.has_reference))
        return {"cases": len(cases), "patients": len({patients.of[case] for case in cases}), "strata": dict(strata)}

    return {
        "cohorts": {name: counts(cases) for name, cases in cohorts.items()},
        "left_out": [{"table": table, "reason": reason, "cases": count} for (table, reason), count in reasons.items()],
    }


def result_rows(cases: Sequence[Case], results: Mapping[str, np.ndarray]) -> list[Json]:
    columns = {name: values.tolist() for name, values in results.items() if values.ndim == 1}
    return [
        {"case": case.row.case, "patient": case.patient} | {name: values[index] for name, values in columns.items()}
        for index, case in enumerate(cases)
    ]
