"""Scores a saved model on an external table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from locum import __version__
from locum.cohort.output import create_folder, require_unused, write_csv, write_json
from locum.cohort.patients import Case, describe_ids, dicom_id_problems, link_patients
from locum.cohort.table import LeftOut, Row, read_table, rows_with_cells
from locum.errors import InputError, Problems
from locum.evidence.estimates import Outcomes
from locum.evidence.verdict import figure_verdict
from locum.images.signature import signatures, stats_and_digests
from locum.model.manifest import Location
from locum.model.saved import Model, load_model
from locum.progress import Progress
from locum.report.pages import write_report
from locum.study.figures import INTERVALS, describe_cases, describe_scores, result_rows
from locum.study.subgroups import describe_characteristics, describe_subgroups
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
    labels: str | Mapping[int, str] | None = None,
    structures: str | Mapping[str, Sequence[str]] | None = None,
    missing_structures: str | None = None,
    ignore_label: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    progress: Progress | None = None,
) -> Json:
    """Score a saved model, unchanged, on an external table. Write metrics.json, report.html and results.csv.

    Args:
        model: A model folder, or an export.
        table: The cases, with their labels or masks.
        out: A new folder for the results.
        label: The column of labels or masks, if it is not named as in training.
        subgroups: The columns by which the results are broken down.
        allow_seen: Whether to score scans that the model was trained on, which are otherwise refused.
        labels: The names of the masks' values, if they are not as in training.
        structures: Further spellings of a segmenter's structures.
        missing_structures: Whether a structure that a mask lacks is `absent` or `undrawn`.
        ignore_label: The value of voxels that nobody labelled.

    Returns:
        The content of metrics.json.
    """
    out, problems = Path(out), Problems()
    subgroups = split_commas(subgroups)
    require_unused(out)
    options = {"labels": labels, "structures": structures, "missing_structures": missing_structures}
    loaded = _for_table(load_model(model, device, precision), Path(table), options | {"ignore_label": ignore_label})
    predictor, arm = loaded.predictor, loaded.manifest.arm
    reference, read = label or predictor.reference_column, read_table(Path(table), problems)
    scorable = {row for row in read.rows if predictor.has_reference(row, reference)}
    if missing := read.missing([*predictor.reads, *([reference] if label or not scorable else []), *subgroups]):
        raise InputError(*problems.found, *missing)
    complete, left_out = rows_with_cells(read.rows, predictor.reads, "the cases")
    rows = [row for row in complete if row in scorable]
    reason = f"nothing in column '{reference}'"
    left_out += [LeftOut(row, "the cases", reason) for row in complete if row not in scorable]

    assessed = _assess(loaded, rows, reference, problems, progress or Progress())
    cases = list(assessed)
    seen = [case for case in cases if any(loaded.manifest.has_seen(each.digest) for each in case.signatures.values())]
    if seen and not allow_seen:
        problems.add(f"The model was trained on {len(seen)} of these cases. Remove them, or give --allow-seen.")
        problems.add(*(f"{case.row.place()}: a training scan." for case in seen))
    problems.add(*dicom_id_problems(cases))
    if not rows:
        problems.add(read.no_row_with([*predictor.reads, reference]))
    problems.raise_any()

    patients, scorer = link_patients(cases), loaded.folder.task.scorer(loaded.folder.config, cases)
    results = scorer.results(cases, list(assessed.values()), loaded.folder.config.operating_point)
    outcomes = {arm: Outcomes(np.array([patients.of[case] for case in cases]), [results], [np.zeros(len(cases))])}
    warnings = [" ".join(loaded.warnings(*stats_and_digests(case.signatures))) for case in cases]
    notes = [describe_ids(cases)]
    if warned := sum(map(bool, warnings)):
        notes.append(f"{warned} case(s) have a warning in results.csv, as for swapped or unfamiliar scans.")
    findings = describe_scores(loaded.manifest.task, predictor.title, scorer, outcomes)
    findings["main_metric"] = next(iter(scorer.metric_names))  # No arms are compared, so the final result leads.
    findings |= {
        "design": "external test",
        "notice": f"The model was trained on {len(seen)} of these cases, so the figures flatter it." if seen else "",
        "verdict": _verdict(findings, arm, len(cases)),
        "comparisons": {},
        **dict.fromkeys(["model", "plan", "lead_recovered", "shortcuts", "spread_over"]),
        "arm_details": {arm: {"description": "The saved model.", "cases": len(cases), "steps": []}},
        "subgroups": describe_subgroups(subgroups, cases, outcomes, scorer),
        "characteristics": describe_characteristics(subgroups, cases, outcomes[arm].patients),
        **describe_cases({"tested": cases}, patients, left_out),
        "notes": notes,
        "methods": f"A model trained with Locum {loaded.manifest.locum} was applied unchanged by Locum {__version__},"
        f" with its own preprocessing, calibration and threshold. {INTERVALS}",
    }
    create_folder(out)
    listed = result_rows(cases, {**results, "warning": np.array(warnings)})
    write_csv(out / "results.csv", listed, list(listed[0]))
    write_json(out / "metrics.json", findings, public=True)
    write_report(out)
    return findings


def _for_table(model: Model, table: Path, options: Mapping[str, Any]) -> Model:
    config = model.folder.config.for_table(table, {name: value for name, value in options.items() if value})
    return replace(model, folder=replace(model.folder, config=config), predictor=model.folder.task.predictor(config))


def _assess(
    model: Model, rows: Sequence[Row], reference: str, problems: Problems, progress: Progress
) -> dict[Case, Any]:
    assessed = {}
    progress.begin("Predicting", len(rows))
    for row in rows:
        with problems.collecting():
            inference = model.infer(row, reference)
            case = model.predictor.to_case(inference, Case(row, signatures(inference.scans)))
            assessed[case] = model.predictor.assess(inference)
        progress.advance()
    return assessed


def _verdict(findings: Json, arm: str, cases: int) -> Json:
    name, figure = findings["metric_names"][findings["main_metric"]], findings["arms"][arm][findings["main_metric"]]
    return asdict(figure_verdict(name, "", figure, cases, "No teacher is tested here."))
