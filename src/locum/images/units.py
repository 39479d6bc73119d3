"""Units of length, and the affine of a picture's pixels."""

from collections.abc import Sequence

import numpy as np

MM_PER_UNIT = {
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1.0),
    # ImageJ writes the micro sign as an escape. Case folding turns the sign itself into the Greek letter.
    **dict.fromkeys(["um", "\u03bcm", "\\u00b5m", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}
# Outside these, a ratio is the rounding of a square pixel's sides, or a placeholder.
MIN_ASPECT_RATIO, MAX_ASPECT_RATIO = 1.01, 20


def mm_per_unit(unit: str) -> float | None:
    """Give a unit's length in mm, or None if it is not a known unit of length, such as "pixel"."""
    return MM_PER_UNIT.get(unit.strip(" .\0").casefold().removesuffix("s"))


def picture_affine(spacing: Sequence[float], *, in_mm: bool) -> np.ndarray:
    """Give the affine of a picture or clip from its spacing between rows and between columns.

    A spacing that is not in mm is only an aspect ratio, so the shorter side of a pixel becomes 1.
    """
    if not all(0 < side < np.inf for side in spacing):
        return np.eye(4)
    if not in_mm and not MIN_ASPECT_RATIO < max(spacing) / min(spacing) <= MAX_ASPECT_RATIO:
        return np.eye(4)
    return np.diag([1.0, *np.divide(spacing, 1 if in_mm else min(spacing)), 1.0])
