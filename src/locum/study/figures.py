"""Builds the parts of metrics.json that a study and an external evaluation share. None holds an id or a path."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from locum import __version__
from locum.cohort.patients import Case, Patients
from locum.cohort.table import LeftOut, normalised_value
from locum.evidence.estimates import RESAMPLES, Outcomes, estimate
from locum.report.pages import RUN_FORMAT
from locum.tasks.contract import Chart, Cohorts, Json, Scorer

MIN_SUBGROUP = 5  # Patients. A smaller group shows nothing, and its name could point to a person.
INTERVALS = f"Intervals are 95% percentile intervals from {RESAMPLES:,} bootstrap resamples of patients."


def describe_scores(task: str, title: str, scorer: Scorer, outcomes: Mapping[str, Outcomes]) -> Json:
    series: dict[Chart, Json] = defaultdict(dict)
    for arm, scored in outcomes.items():
        pooled = {name: np.concatenate([each[name] for each in scored.repeats]) for name in scored.repeats[0]}
        for chart, points in scorer.curves(pooled).items():
            series[chart][arm] = points
    return {
        "format": RUN_FORMAT,
        "locum": __version__,
        "task": task,
        "title": title,
        "main_metric": scorer.main_metric,
        "metric_names": dict(scorer.metric_names),
        "metric_notes": scorer.metric_notes,
        "arms": {arm: estimate(scored, scorer.metrics) for arm, scored in outcomes.items()},
        "charts": [describe_chart(chart, lines) for chart, lines in series.items()],
    }


def describe_chart(chart: Chart, lines: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Json:
    return asdict(chart) | {"lines": {arm: np.round(points, 4).tolist() for arm, points in lines.items()}}


def describe_subgroups(
    columns: Sequence[str], cases: Sequence[Case], outcomes: Mapping[str, Outcomes], scorer: Scorer
) -> Json:
    """Estimate the metrics for each value of each column. `outcomes` are those of the arms tested on `cases`."""
    if not outcomes:
        return {}
    patients = next(iter(outcomes.values())).patients
    described: Json = {}
    for column in columns:
        by_value = defaultdict(list)
        for index, case in enumerate(cases):
            by_value[normalised_value(case.row[column])].append(index)
        groups: dict[str, list[int]] = defaultdict(list)
        for _, members in sorted(by_value.items()):
            name = cases[members[0]].row[column] or "(empty)"
            groups[name if len(set(patients[members])) >= MIN_SUBGROUP else "(smaller groups)"] += members
        described[column] = {
            name: {
                "cases": len(members),
                "patients": len(set(patients[members])),
                "arms": {arm: estimate(each.take(np.array(members)), scorer.metrics) for arm, each in outcomes.items()},
            }
            for name, members in sorted(groups.items(), key=lambda group: group[0].startswith("("))
        }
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
