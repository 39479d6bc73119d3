"""The sections of a plan that say how a segmentation network's output becomes a mask."""

from collections.abc import Collection
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from locum.preprocessing.plan import Section, choice

Rule = Literal["all", "large", "largest", "confident"]  # Which connected components of a structure are kept.
Sigmas = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]


class SlidingWindow(Section):
    """How a network is run over a scan that is larger than its patch."""

    window_patches: PositiveInt = choice(3, "side of a 2D window in patches", "A CNN can take more than it trained on.")
    stride: float = choice(0.5, "stride as a share of the window", "nnU-Net's windows overlap as much.", gt=0, le=1)
    flip_tta: bool | tuple[bool, ...] = choice(..., "averaged with the flipped scan")  # For all networks, or for each.


class Postprocessing(Section):
    """The thresholds and rules that validation chooses from, in order of preference. Probabilities are in percent."""

    thresholds: tuple[PositiveInt, ...] = choice((50, 35, 65, 20, 80, 10, 5, 2), "thresholds tried", min_length=1)
    relative_thresholds: tuple[PositiveInt, ...] = choice(
        (), "thresholds tried, relative to the peak", "They would find a lesion in every scan."
    )
    rules: tuple[Rule, ...] = choice(("all", "large", "largest"), "component rules tried", min_length=1)
    confident_share: float | None = choice(
        0.8, "share of the top probability that always keeps a component", "A new patient may have several.", ge=0, le=1
    )
    max_false_alarms: float | None = choice(
        0.1, "share of healthy slabs that may get a finding", "A model must be able to find nothing.", ge=0, le=1
    )
    healthy_margin: float = choice(0.1, "gap between a lesion and a healthy slab, as a share of the scan", ge=0, le=1)
    min_healthy_share: float = choice(0.2, "smallest healthy slab, as a share of the scan", gt=0, le=1)
    min_gain: float = choice(0.002, "Dice that a later candidate must gain", "Smaller gains are noise.", ge=0)
    large_share: float = choice(0.25, "size of a large component, relative to the largest", ge=0, le=1)
    confident: PositiveInt = choice(95, "probability that a confident component reaches")
    negligible: PositiveInt = choice(10, "probability below which a voxel is negligible")
    uncertainty_threshold: PositiveInt | None = choice(
        None, "own threshold for uncertainty", "It rates the mask itself."
    )
    smoothing: Sigmas = choice((0.7, 1.0, 1.0), "smoothing before a relative threshold")
    peak_smoothing: Sigmas = choice((1.0, 3.0, 3.0), "smoothing before the peak is measured")
    min_peak: PositiveFloat = choice(0.25, "lowest peak", "Otherwise every scan would have a finding.")

    def unused(self) -> Collection[str]:
        unused = ["smoothing", "peak_smoothing", "min_peak"] * (not self.relative_thresholds)
        return unused + ["confident"] * ("confident" not in self.rules)

    @property
    def candidates(self) -> list[tuple[int, bool]]:
        """List each threshold, with whether it is relative to the scan's peak."""
        return [*((each, False) for each in self.thresholds), *((each, True) for each in self.relative_thresholds)]


class OperatingPoint(Section):
    """The thresholds, and each structure's rule for its components, that validation chose."""

    threshold: int = choice(..., "threshold in percent")
    relative: bool = choice(False, "relative to the scan's peak")
    rules: tuple[Rule, ...] = choice(..., "components kept of each structure")
    # A scan that meets neither of these has an empty mask.
    detection_peak: int = choice(0, "top probability that makes a finding")
    detection_size: float = choice(0.0, "size in voxels above which a fainter one counts")

    def detects(self, peak: float, size: float) -> bool:
        return peak >= self.detection_peak or size > self.detection_size
