"""Sizes of the patches and windows that the U-Nets take. It imports no NumPy, since the options need it too."""

import math

SIDE_MULTIPLE = 16  # Every encoder shrinks a slice by this much.
MARGIN = 1.25  # Patches are cut larger, so that turning and zooming find something at their corners.


def round_up_side(side: float) -> int:
    """The least side from this one up that a U-Net can take."""
    return SIDE_MULTIPLE * math.ceil(side / SIDE_MULTIPLE)


def with_margin(side: int) -> int:
    return 2 * round(side * MARGIN / 2)
