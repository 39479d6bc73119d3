"""Chooses and draws the figures of a report, and names their files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from locum.cohort.output import file_stem
from locum.report.charts import bland_altman_plot, confusion_plot, forest_plot, line_chart
from locum.tasks.contract import Json

MAX_STRUCTURES = 12  # With more, only the total volume is plotted. The table has them all.
AGREEMENT = (
    "Each point is the mean of five or more patients of like volume, and its bar their standard deviation, so that none"
    " shows a person."
)
CONFUSION = "Numbers of cases, shaded by their share of the row."


@dataclass(frozen=True)
class Drawn:
    section: str  # Where it goes in the report.
    name: str  # Of its file, without the ending.
    title: str
    caption: str
    svg: bytes


def draw_figures(findings: Json, colours: Mapping[str, str]) -> list[Drawn]:
    drawn: list[Drawn] = []

    def add(section: str, title: str, caption: str, svg: bytes) -> None:
        name = file_stem(re.sub(r"[ ,:]+", "-", title.lower()))
        name += f"-{len(drawn)}" if any(each.name == name for each in drawn) else ""
        drawn.append(Drawn(section, name, title, caption, svg))

    main = findings["main_metric"]
    if differences := {name: figures[main] for name, figures in findings["comparisons"].items()}:
        forest = forest_plot(differences, findings["metric_names"][main], colours, findings["margin"])
        add("differences", "Differences", "", forest)
    for chart in findings["charts"]:
        add("curves", chart["title"], chart["caption"], line_chart(chart, colours))
    # These figures show one arm each, so they are drawn for that of the saved model.
    arm = findings["model"]["arm"] if findings["model"] else next(iter(findings["arms"]), None)
    if confusion := findings["confusion"].get(arm):
        add("confusion", "Confusion matrix", f"The {arm} arm. {CONFUSION}", confusion_plot(confusion))
    agreements = [each for each in findings["agreement"] if each["arm"] == arm]
    for each in agreements:
        if not each["structure"] or len(agreements) <= MAX_STRUCTURES + 1:
            title = f"Volume agreement, {each['structure']}" if each["structure"] else "Volume agreement"
            add("agreement", title, f"The {arm} arm. {AGREEMENT}", bland_altman_plot(each, colours[each["arm"]]))
    return drawn
