"""Patch and window sizes for the U-Nets. The command-line options import this module, so it avoids NumPy."""

import math

SIDE_MULTIPLE = 16  # Every encoder downsamples a slice by this factor.


def round_up_side(side: float) -> int:
    """Round a side length up to the next that a U-Net accepts."""
    return SIDE_MULTIPLE * math.ceil(side / SIDE_MULTIPLE)
