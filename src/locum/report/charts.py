"""The report's charts, drawn as data URIs to embed in HTML."""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from locum.evidence.verdict import direction

# Okabe and Ito's colours, which colour-blind readers can tell apart.
MAIN_ARM_COLOURS = {"student": "#0072b2", "baseline": "#222222", "control": "#e69f00", "teacher": "#009e73"}
OTHER_ARM_COLOURS = ("#cc79a7", "#56b4e9", "#d55e00", "#999999", "#7b5ea7")
GUIDE_LINE_COLOUR = "#b8c0c8"
STYLE: dict[Any, Any] = {"font.size": 9, "svg.hashsalt": "locum", "axes.spines.top": False, "axes.spines.right": False}


def arm_colours(arms: Sequence[str]) -> dict[str, str]:
    others = [arm for arm in arms if arm not in MAIN_ARM_COLOURS]
    return MAIN_ARM_COLOURS | dict(zip(others, cycle(OTHER_ARM_COLOURS)))


@rc_context(STYLE)
def line_chart(chart: Mapping[str, Any], colours: Mapping[str, str]) -> str:
    axes = _axes(3.5, 3.3)
    if chart["diagonal"]:
        axes.plot([0, 1], [0, 1], color=GUIDE_LINE_COLOUR, linewidth=1, linestyle=":")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for arm, (x, y) in chart["lines"].items():
        is_main = arm in MAIN_ARM_COLOURS
        style: dict[str, Any] = {"linewidth": 1.6 if is_main else 1, "zorder": 2 + is_main + (arm == "student")}
        marker = "o" if chart["markers"] or len(x) == 1 else ""
        axes.plot(x, y, color=colours[arm], marker=marker, markersize=4, **style)
    axes.set(xlabel=chart["x"], ylabel=chart["y"])
    return _svg_data_uri(axes)


@rc_context(STYLE)
def forest_plot(differences: Mapping[str, Mapping[str, Any]], metric: str, colours: Mapping[str, str]) -> str:
    """Plot each difference between arms with its confidence interval. A filled marker means significant."""
    axes = _axes(8, 0.75 + 0.34 * len(differences))
    axes.axvline(0, color=GUIDE_LINE_COLOUR, linewidth=1)
    for row, (name, result) in enumerate(differences.items()):
        if result["value"] is not None:
            colour = colours[name.partition(" - ")[0]]
            axes.plot([result["low"], result["high"]], [row, row], color=colour, linewidth=2)
            axes.plot(result["value"], row, "o", color=colour, markerfacecolor=colour if direction(result) else "white")
    limit = max(0.02, *np.abs(axes.get_xlim()))
    axes.set_yticks(range(len(differences)), [name.replace(" - ", " − ") for name in differences])
    axes.set(xlim=(-limit, limit), ylim=(len(differences) - 0.5, -0.5), xlabel=f"Difference in {metric}")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return _svg_data_uri(axes)


def embedded_picture(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)).save(file, "png")
    return _data_uri("image/png", file)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def _svg_data_uri(axes: Axes) -> str:
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", file)


def _data_uri(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
