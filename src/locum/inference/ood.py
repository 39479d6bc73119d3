"""Out-of-distribution checks: warns of a scan whose geometry or intensities are unlike the training scans'."""

import math
from collections.abc import Iterable

from locum.images.stats import ImageStats
from locum.preprocessing.plan import FixedShape, FixedSpacing, OodMargins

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
        found |= {"pixel": min(stats.spacing[1:]), "width": max(sides)}
        if stats.kind == "volume":
            found |= {"thickness": stats.spacing[0], "depth": depth}
    return found


def training_ranges(training: Iterable[ImageStats]) -> Ranges:
    """Give each measure's range over the training scans. It is rounded, so that a model holds no exact figure."""
    values: dict[str, list[float]] = {}
    for stats in training:
        for name, value in measures(stats).items():
            values.setdefault(name, []).append(float(f"{value:.2g}"))
    return {name: (min(each), max(each)) for name, each in values.items()}


def grid_pixel(grid: FixedShape | FixedSpacing | None, ranges: Ranges, *, has_roi: bool) -> float:
    """Give the smallest pixel in mm that the network is shown, or 0 if that is unknown."""
    if isinstance(grid, FixedShape):
        side = min(grid.box) if grid.box else 0 if has_roi else ranges.get("width", (0, 0))[0]
        return max(grid.min_pixel, side / max(grid.shape[1:]))
    return grid.spacing[1] if grid and grid.spacing else 0.0


def ood_warnings(stats: ImageStats, ranges: Ranges, margins: OodMargins, resampled_to: float = 0.0) -> list[str]:
    """Give a phrase for each way in which a scan lies outside the training ranges by more than the margin.

    Args:
        stats: The scan's statistics.
        ranges: Those of the training scans.
        margins: How far outside them a scan may lie.
        resampled_to: The network's pixel size in mm. It never sees finer detail, so it cannot miss any.
    """
    found, reasons = measures(stats), []

    def is_outside(name: str) -> bool:
        value, (low, high), margin = found[name], ranges[name], getattr(margins, name)
        if name == "pixel":
            if value < low and not ("width" in ranges and is_outside("width")):
                return False  # Small pixels are resampled. Only with an odd field of view do they hint at a bad header.
            high = max(high, resampled_to)
        numbers = value, low, high, margins.thinner if name == "thickness" and value < low else margin
        value, start, end, min_margin = map(math.log, numbers) if name in SIZES else numbers
        return max(start - value, value - end) > max(min_margin, margins.range_share * (end - start)) + 1e-6

    for name, (low, high) in ranges.items():
        if name not in found:
            reasons.append("it has no voxel size, and the training scans had")
            continue
        if not is_outside(name):
            continue
        phrase = (
            f"its {PHRASES[name].format(found[name])}, and training saw {low:g} to {high:g}" if name in PHRASES else ""
        )
        reasons.append(phrase or "it looks like another kind of image")
    return list(dict.fromkeys(reasons))
