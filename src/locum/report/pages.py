"""Fills in report.html, cases.html and the model card."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from locum.cohort.output import read_versioned
from locum.cohort.table import LeftOut, Row
from locum.evidence.verdict import direction
from locum.files import write_bytes
from locum.report.charts import arm_colours, embedded_picture, forest_plot, line_chart
from locum.tasks.contract import Gallery, Json, Predictor

RUN_FORMAT = 2
ADDED_SINCE_FORMAT_1 = {"plan": None, "model": None, "lead_recovered": None, "shortcuts": None, "spread_over": "folds"}


@dataclass(frozen=True)
class Pictured:
    """One picture of cases.html."""

    row: Row
    heading: str
    caption: str
    pixels: np.ndarray


def write_report(folder: Path) -> Path:
    """Write report.html from metrics.json alone, which holds nothing that may not leave the hospital."""
    findings = read_versioned(folder / "metrics.json", RUN_FORMAT, "Name the folder of a finished run or evaluation.")
    main = findings["main_metric"]
    colours = arm_colours(list(findings["arm_details"]))
    differences = {name: figures[main] for name, figures in findings["comparisons"].items()}
    _render(
        folder / "report.html",
        "report.html",
        ADDED_SINCE_FORMAT_1 | findings,
        colours=colours,
        differences=differences,
        forest=forest_plot(differences, findings["metric_names"][main], colours) if differences else None,
        drawn=[(chart, line_chart(chart, colours)) for chart in findings["charts"]],
    )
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
        "direction": direction,
    }
    page = environment.get_template(template).render(findings, **more)
    write_bytes(path, page.encode(), b"\n", public=template != "cases.html")


def _markdown_text(value: Any) -> str:
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))


def _number(value: float | None, signed: bool = False) -> str:
    return "–" if value is None else format(value, "+z.3f" if signed else "z.3f").replace("-", "−")


def _p_value(value: float | None) -> str:
    return "–" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"
