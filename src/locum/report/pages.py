"""Fills in report.html, cases.html and the model card."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from locum.cohort.output import create_folder, read_versioned, write_csv
from locum.cohort.table import LeftOut, Row
from locum.evidence.intervals import ALPHA
from locum.evidence.verdict import finding
from locum.files import handle_write_errors, write_bytes
from locum.report.charts import arm_colours, data_uri, embedded_picture
from locum.report.figures import draw_figures
from locum.report.tables import class_metrics, make_tables, overall_metrics
from locum.tasks.contract import Gallery, Json, Predictor

RUN_FORMAT = 2
FIGURES, TABLES = "figures", "tables"
ADDED_SINCE_FORMAT_1: Json = {
    **dict.fromkeys(["plan", "model", "lead_recovered", "shortcuts", "question", "margin", "characteristics"]),
    "spread_over": "folds",
    "by_class": {},
    "confusion": {},
    "agreement": [],
}


@dataclass(frozen=True)
class Pictured:
    """One picture of cases.html."""

    row: Row
    heading: str
    caption: str
    pixels: np.ndarray


def write_report(folder: Path) -> Path:
    """Write report.html, with its figures and tables as files, from metrics.json alone. All may leave the hospital."""
    stored = read_versioned(folder / "metrics.json", RUN_FORMAT, "Name the folder of a finished run or evaluation.")
    findings = ADDED_SINCE_FORMAT_1 | stored
    colours = arm_colours(list(findings["arm_details"]))
    figures = draw_figures(findings, colours)
    for figure in figures:
        create_folder(folder / FIGURES)
        write_bytes(folder / FIGURES / f"{figure.name}.svg", figure.svg, public=True)
    for name, rows in make_tables(findings).items():
        path = folder / TABLES / f"{name}.csv"
        if rows:
            create_folder(folder / TABLES)
            write_csv(path, rows, list(rows[0]), public=True)
        else:  # An earlier report of this run may have had subgroups.
            with handle_write_errors(path):
                path.unlink(missing_ok=True)
    _render(folder / "report.html", "report.html", findings, colours=colours, figures=figures)
    return folder / "report.html"


def write_cases(
    path: Path,
    *,
    title: str,
    gallery: Gallery,
    galleries: Mapping[str, Sequence[Pictured]],
    left_out: Sequence[LeftOut],
    copies: Sequence[tuple[Row, Row]],
    notices: Sequence[tuple[Row, str, str]],
) -> None:
    lists = {"left_out": left_out, "copies": copies, "notices": notices}
    _render(path, "cases.html", lists, title=title, gallery=gallery, galleries=galleries)


def write_model_card(path: Path, findings: Json, predictor: Predictor) -> None:
    _render(path, "model_card.md", findings, predictor=predictor)


def _render(path: Path, template: str, findings: Mapping[str, Any], **more: Any) -> None:
    environment = Environment(
        loader=PackageLoader("locum.report"),
        autoescape=select_autoescape(["html"]),
        finalize=_markdown_text if template.endswith(".md") else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "percent": lambda value: format(value, "z.0%").replace("-", "−"),
        "p_value": _p_value,
        "embedded": embedded_picture,
        "finding": finding,
        "data_uri": data_uri,
    }
    if "metric_names" in findings:
        more |= {"overall_metrics": overall_metrics(findings), "class_metrics": class_metrics(findings)}
    page = environment.get_template(template).render(findings, **more)
    write_bytes(path, page.encode(), b"\n", public=template != "cases.html")


def _markdown_text(value: Any) -> str:
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))


def _number(value: float | None, signed: bool = False) -> str:
    return "–" if value is None else format(value, "+z.3f" if signed else "z.3f").replace("-", "−")


def _p_value(value: float | None) -> str:
    return (
        "–" if value is None else "< 0.001" if value < 0.001 else f"{value:.{4 if abs(value - ALPHA) < 0.0005 else 3}f}"
    )
