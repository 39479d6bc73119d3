"""Notices a scan that is unlike those a model was trained on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from locum.images.traits import Traits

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


def measures(traits: Traits) -> dict[str, float]:
    spread = max(traits.high - traits.low, 1e-12)
    found = {"range": spread, "floor": traits.low / spread, "colour": float(traits.in_colour)}
    found |= {"dark_share": traits.dark_share, "roughness": traits.roughness, "border": traits.border}
    if traits.spacing:
        depth, *sides = (count * step for count, step in zip(traits.shape, traits.spacing, strict=True))
        found |= {"pixel": min(traits.spacing[1:]), "thickness": traits.spacing[0], "width": max(sides), "depth": depth}
    return found


def ranges_of(training: Iterable[Traits]) -> Ranges:
    """Rounded, so that a model holds no scan's exact figures."""
    values: dict[str, list[float]] = {}
    for traits in training:
        for name, value in measures(traits).items():
            values.setdefault(name, []).append(float(f"{value:.2g}"))
    return {name: (min(each), max(each)) for name, each in values.items()}


def doubts(traits: Traits, ranges: Mapping[str, tuple[float, float]]) -> list[str]:
    found, reasons = measures(traits), []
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
