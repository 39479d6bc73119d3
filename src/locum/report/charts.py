"""The report's charts, as SVG. Each has its own legend, so that it can stand alone in a paper."""

import base64
import io
import re
import warnings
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
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "svg.hashsalt": "locum",
    "svg.fonttype": "none",  # Text stays text, which an editor can change and which needs no font for its script.
    "text.parse_math": False,  # A class may be named with dollar signs.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
LONGEST_TICK = 24  # Characters.


def arm_colours(arms: Sequence[str]) -> dict[str, str]:
    others = [arm for arm in arms if arm not in MAIN_ARM_COLOURS]
    return MAIN_ARM_COLOURS | dict(zip(others, cycle(OTHER_ARM_COLOURS)))


@rc_context(STYLE)
def line_chart(chart: Mapping[str, Any], colours: Mapping[str, str]) -> bytes:
    axes, lines = _axes(3.5, 3.2 + 0.18 * ((len(chart["lines"]) + 1) // 2)), []
    if chart["diagonal"]:
        axes.plot([0, 1], [0, 1], color=GUIDE_LINE_COLOUR, linewidth=1, linestyle=":")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for arm, (x, y) in chart["lines"].items():
        is_main = arm in MAIN_ARM_COLOURS
        style: dict[str, Any] = {"linewidth": 1.6 if is_main else 1, "zorder": 2 + is_main + (arm == "student")}
        marker = "o" if chart["markers"] or len(x) == 1 else ""
        lines += axes.plot(x, y, color=colours[arm], marker=marker, markersize=4, **style)
    axes.set(xlabel=chart["x"], ylabel=chart["y"])
    names = [_shortened(arm) for arm in chart["lines"]]
    axes.figure.legend(lines, names, loc="outside lower center", ncols=2, frameon=False, fontsize=8, handlelength=1.2)
    return _svg(axes)


@rc_context(STYLE)
def forest_plot(
    differences: Mapping[str, Mapping[str, Any]], metric: str, colours: Mapping[str, str], margin: float | None
) -> bytes:
    """Plot each difference between arms with its confidence interval. A filled marker means significant."""
    axes = _axes(8, 0.75 + 0.34 * len(differences))
    axes.axvline(0, color=GUIDE_LINE_COLOUR, linewidth=1)
    if margin:
        axes.axvline(-margin, color=OTHER_ARM_COLOURS[2], linewidth=1, linestyle="--")
    for row, (name, result) in enumerate(differences.items()):
        if result["value"] is not None:
            colour = colours[name.partition(" - ")[0]]
            axes.plot(np.array([result["low"], result["high"]], float), [row, row], color=colour, linewidth=2)
            axes.plot(result["value"], row, "o", color=colour, markerfacecolor=colour if direction(result) else "white")
    limit, label = max(0.02, *np.abs(axes.get_xlim())), f"Difference in {metric}"
    axes.set_yticks(range(len(differences)), [name.replace(" - ", " − ") for name in differences])
    axes.set(xlim=(-limit, limit), ylim=(len(differences) - 0.5, -0.5))
    axes.set_xlabel(f"{label} (dashed: the margin)" if margin else label)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return _svg(axes)


@rc_context(STYLE)
def confusion_plot(confusion: Mapping[str, Any]) -> bytes:
    """Plot the counts of a confusion matrix, shaded by their share of the true class."""
    counts, names = np.array(confusion["counts"]), [_shortened(name) for name in confusion["classes"]]
    side, places = max(3.5, 1.5 + 0.4 * len(names)), np.arange(len(names))
    axes, shares = _axes(side, side), counts / counts.sum(axis=1, keepdims=True).clip(1e-9)
    axes.pcolormesh(places, places, shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
    for row, column in np.argwhere((counts > 0) | (len(names) <= 10)):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, f"{round(counts[row, column], 1):g}", ha="center", va="center", color=colour)
    is_crowded = len(names) * max(map(len, names)) > 30
    axes.set_xticks(places, names, rotation=45 * is_crowded, ha="right" if is_crowded else "center")
    axes.set_yticks(places, names)
    axes.set(xlabel="Predicted", ylabel="Reference", ylim=(len(names) - 0.5, -0.5), aspect="equal")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return _svg(axes)


@rc_context(STYLE)
def bland_altman_plot(agreement: Mapping[str, Any], colour: str) -> bytes:
    """Plot the bias and the limits of agreement, over each group of patients' mean difference and its spread."""
    axes, groups = _axes(4.6, 3.3), agreement["groups"]
    volume, difference, sd = ([group[name] for group in groups] for name in ("volume", "difference", "sd"))
    axes.axhline(0, color=GUIDE_LINE_COLOUR, linewidth=1)
    axes.errorbar(volume, difference, sd, fmt="o", color=colour, markersize=4, elinewidth=1)
    for name, title, style in (("upper", "+1.96 SD", "--"), ("bias", "bias", "-"), ("lower", "−1.96 SD", "--")):
        value = agreement[name]["value"]
        axes.axhline(value, color="#5a6673", linewidth=1, linestyle=style)
        text = f"{title}\n{float(f'{value:.3g}'):+g}".replace("-", "−")
        axes.annotate(text, (1.02, value), xycoords=("axes fraction", "data"), va="center", fontsize=8)
    axes.margins(0.08)
    axes.set(xlabel="Mean of predicted and reference volume (ml)", ylabel="Predicted − reference (ml)")
    return _svg(axes)


def embedded_picture(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)).save(file, "png")
    return data_uri(file.getvalue(), "image/png")


def data_uri(content: bytes, media_type: str = "image/svg+xml") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").subplots()


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_TICK else f"{name[: LONGEST_TICK - 1]}…"


def _svg(axes: Axes) -> bytes:
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing|Matplotlib currently does not"
        )  # The viewer draws the text.
        axes.figure.savefig(file, format="svg", metadata={"Date": None})
    return NOT_IN_XML.sub(" ", file.getvalue()).encode()
