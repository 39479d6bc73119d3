"""Scores a saved model on an outside table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locum import __version__
from locum.cohort.output import create_folder, require_unused, write_csv, write_json
from locum.cohort.patients import Case, link_patients
from locum.cohort.table import LeftOut, Row, read_table, rows_with_cells
from locum.errors import InputError, Problems
from locum.evidence.estimates import Outcomes
from locum.model.manifest import Location
from locum.model.saved import Model, load_model
from locum.progress import Progress
from locum.report.pages import write_report
from locum.study.figures import INTERVALS, describe_cases, describe_scores, describe_subgroups, result_rows
from locum.tasks.contract import Json
from locum.tasks.settings import split_commas


def evaluate(
    model: Location,
    table: Location,
    out: Location,
    *,
    label: str | None = None,
    subgroups: Sequence[str] = (),
    allow_seen: bool = False,
    device: str = "auto",
    precision: str = "auto",
    progress: Progress | None = None,
) -> Json:
    """Writes metrics.json, report.html and results.csv to `out`, and gives the metrics.

    Nothing is fitted: the model keeps its own calibration and thresholds. Scans that it was trained on are refused
    unless `allow_seen` is set.
    """
    out, problems = Path(out), Problems()
    subgroups = split_commas(subgroups)
    require_unused(out)
    loaded = load_model(model, device, precision)
    predictor, scorer, arm = loaded.predictor, loaded.predictor.scorer, loaded.manifest.arm
    answers, read = label or predictor.answers, read_table(Path(table), problems)
    answered = {row for row in read.rows if predictor.has_answer(row, answers)}
    if missing := read.missing([*predictor.reads, *([answers] if label or not answered else []), *subgroups]):
        raise InputError(*problems.found, *missing)
    complete, left_out = rows_with_cells(read.rows, predictor.reads, "the cases")
    rows = [row for row in complete if row in answered]
    left_out += [LeftOut(row, "the cases", f"nothing in column '{answers}'") for row in complete if row not in answered]

    assessed = _assess(loaded, rows, answers, problems, progress or Progress())
    cases = list(assessed)
    seen = [case for case in cases if any(loaded.manifest.has_seen(each.digest) for each in case.signatures.values())]
    if seen and not allow_seen:
        problems.add(f"The model was trained on {len(seen)} of these cases. Remove them, or give --allow-seen.")
        problems.add(*(f"{case.row.place()}: a training scan." for case in seen))
    if not rows:
        problems.add(read.no_row_with([*predictor.reads, answers]))
    problems.raise_any()

    patients = link_patients(cases)
    results = scorer.results(cases, list(assessed.values()), predictor.decision)
    outcomes = {arm: Outcomes(np.array([patients.of[case] for case in cases]), [results], [np.zeros(len(cases))])}
    warnings = [
        " ".join(loaded.warnings({name: each.stats for name, each in case.signatures.items()})) for case in cases
    ]
    notes = [] if read.has("patient") else ["With no patient ids, each case counts as a patient of its own."]
    if warned := sum(map(bool, warnings)):
        notes.append(f"{warned} case(s) have a warning in results.csv, as for being unlike the training scans.")
    findings = describe_scores(loaded.manifest.task, predictor.title, scorer, outcomes)
    findings |= {
        "design": "external test",
        "notice": f"The model was trained on {len(seen)} of these cases, so the figures flatter it." if seen else "",
        "verdict": _verdict(findings, arm, len(cases)),
        "comparisons": {},
        "arm_details": {arm: {"description": "The saved model.", "cases": len(cases), "steps": []}},
        "subgroups": describe_subgroups(subgroups, cases, outcomes, scorer),
        **describe_cases({"tested": cases}, patients, left_out, scorer),
        "notes": notes,
        "methods": f"A model trained with Locum {loaded.manifest.locum} was applied unchanged by Locum {__version__},"
        f" with its own preprocessing, calibration and threshold. {INTERVALS}",
    }
    create_folder(out)
    listed = result_rows(cases, {**results, "warning": np.array(warnings)})
    write_csv(out / "results.csv", listed, list(listed[0]))
    write_json(out / "metrics.json", findings)
    write_report(out)
    return findings


def _assess(model: Model, rows: Sequence[Row], answers: str, problems: Problems, progress: Progress) -> dict[Case, Any]:
    assessed = {}
    progress.begin("Predicting", len(rows))
    for row in rows:
        with problems.collecting():
            case, output = model.predictor.assess(row, answers, model.networks)
            assessed[case] = output
        progress.advance()
    return assessed


def _verdict(findings: Json, arm: str, cases: int) -> Json:
    name, figure = findings["metric_names"][findings["main_metric"]], findings["arms"][arm][findings["main_metric"]]
    if figure["value"] is None:
        headline, explanation = f"No {name} for these {cases} cases", "It needs cases of every kind."
    else:
        headline = f"{name} {figure['value']:.3f} on {cases} cases"
        explanation = f"Its 95% interval is {figure['low']:.3f} to {figure['high']:.3f}. No teacher is tested here."
    return {"outcome": "not tested", "headline": headline, "explanation": explanation}
