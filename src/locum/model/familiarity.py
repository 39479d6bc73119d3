"""Notices a scan that is unlike those a model was trained on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from locum.images.stats import ImageStats

Ranges = dict[str, tuple[float, float]]  # The least and the most of each measure in training.
SPARE = 0.25  # Of a range, allowed beyond it on either side.
ANOTHER_KIND = "it looks like another kind of image"


@dataclass(frozen=True)
class Measure:
    name: str
    least_margin: float  # However alike the training scans were. A factor, if the measure is a size.
    is_size: bool = False
    unit: str = ""


MEASURES = {
    "pixel": Measure("pixel size", 1.5, True, " mm"),
    "thickness": Measure("slice spacing", 1.75, True, " mm"),
    "width": Measure("field of view", 1.4, True, " mm"),
    "depth": Measure("coverage across slices", 1.75, True, " mm"),
    "range": Measure("range of intensities", 3, True),
    "floor": Measure("darkest value, as a share of its range,", 0.25),
    "colour": Measure(ANOTHER_KIND, 0.5),
    "dark_share": Measure(ANOTHER_KIND, 0.15),
    "roughness": Measure(ANOTHER_KIND, 0.12),
    "border": Measure(ANOTHER_KIND, 0.12),
}


def measures(stats: ImageStats) -> dict[str, float]:
    spread = max(stats.high - stats.low, 1e-12)
    found = {"range": spread, "floor": stats.low / spread, "colour": float(stats.in_colour)}
    found |= {"dark_share": stats.dark_share, "roughness": stats.roughness, "border": stats.border}
    if stats.spacing:
        depth, *sides = (count * step for count, step in zip(stats.shape, stats.spacing, strict=True))
        found |= {"pixel": min(stats.spacing[1:]), "thickness": stats.spacing[0], "width": max(sides), "depth": depth}
    return found


def ranges_of(training: Iterable[ImageStats]) -> Ranges:
    """Rounded, so that a model holds no scan's exact figures."""
    values: dict[str, list[float]] = {}
    for stats in training:
        for name, value in measures(stats).items():
            values.setdefault(name, []).append(float(f"{value:.2g}"))
    return {name: (min(each), max(each)) for name, each in values.items()}


def doubts(stats: ImageStats, ranges: Mapping[str, tuple[float, float]]) -> list[str]:
    found, reasons = measures(stats), []
    for name, (low, high) in ranges.items():
        measure = MEASURES[name]
        if name not in found:
            reasons.append("it has no voxel size, and the training scans had")
        elif _is_outside(found[name], low, high, measure):
            figures = f"its {measure.name} is {found[name]:.3g}{measure.unit}, and training saw {low:g} to {high:g}"
            reasons.append(ANOTHER_KIND if measure.name == ANOTHER_KIND else figures)
    return list(dict.fromkeys(reasons))


def _is_outside(value: float, low: float, high: float, measure: Measure) -> bool:
    value, low, high, least = (
        math.log(each) if measure.is_size else each for each in (value, low, high, measure.least_margin)
    )
    margin = max(least, SPARE * (high - low))
    return not low - margin <= value <= high + margin
