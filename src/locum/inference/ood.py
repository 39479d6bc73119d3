"""Out-of-distribution checks: warns of a scan whose geometry or intensities are unlike the training scans'."""

import math
from collections.abc import Iterable, Mapping

from locum.images.stats import ImageStats
from locum.preprocessing.plan import OodMargins

Ranges = dict[str, tuple[float, float]]  # The lowest and the highest value of each measure in training.
SIZES = {  # These are compared on a logarithmic scale.
    "pixel": "pixel size is {:.3g} mm",
    "thickness": "slice spacing is {:.3g} mm",
    "width": "field of view is {:.3g} mm",
    "depth": "coverage across slices is {:.3g} mm",
    "range": "range of intensities is {:.3g}",
}
PHRASES = SIZES | {"floor": "darkest value, as a share of its range, is {:.3g}"}


def measures(stats: ImageStats) -> dict[str, float]:
    """Give the numbers by which a scan is compared with the training scans."""
    spread = max(stats.high - stats.low, 1e-12)
    found = {"range": spread, "floor": stats.low / spread, "colour": float(stats.in_colour)}
    found |= {"dark_share": stats.dark_share, "roughness": stats.roughness, "border": stats.border}
    if stats.spacing:
        depth, *sides = (count * step for count, step in zip(stats.shape, stats.spacing, strict=True))
        found |= {"pixel": min(stats.spacing[1:]), "thickness": stats.spacing[0], "width": max(sides), "depth": depth}
    return found


def training_ranges(training: Iterable[ImageStats]) -> Ranges:
    """Give each measure's range over the training scans. It is rounded, so that a model holds no exact figure."""
    values: dict[str, list[float]] = {}
    for stats in training:
        for name, value in measures(stats).items():
            values.setdefault(name, []).append(float(f"{value:.2g}"))
    return {name: (min(each), max(each)) for name, each in values.items()}


def ood_warnings(stats: ImageStats, ranges: Mapping[str, tuple[float, float]], margins: OodMargins) -> list[str]:
    """Give a phrase for each way in which a scan lies outside the training ranges by more than the margin."""
    found, reasons = measures(stats), []
    for name, (low, high) in ranges.items():
        if name not in found:
            reasons.append("it has no voxel size, and the training scans had")
            continue
        numbers = (found[name], low, high, getattr(margins, name))
        value, start, end, min_margin = map(math.log, numbers) if name in SIZES else numbers
        if max(start - value, value - end) <= max(min_margin, margins.range_share * (end - start)):
            continue
        phrase = (
            f"its {PHRASES[name].format(found[name])}, and training saw {low:g} to {high:g}" if name in PHRASES else ""
        )
        reasons.append(phrase or "it looks like another kind of image")
    return list(dict.fromkeys(reasons))
