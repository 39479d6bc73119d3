"""Refuses a header's absurd size before any memory is taken for it."""

import math
from collections.abc import Sequence
from pathlib import Path

from locum.errors import InputError

MOST_VALUES = 2_000_000_000  # A whole-body CT of 512 × 512 × 2,000 has a quarter of this.
MOST_PIXELS = 150_000_000  # In one picture or frame.
MOST_DEFLATION = 1032  # What gzip can reach.


def require_plausible(path: Path, shape: Sequence[int], stored_bytes: float = 0) -> None:
    """`stored_bytes` is the least that a file of this shape could take."""
    sides = sorted(map(int, shape))
    claimed = " × ".join(str(int(side)) for side in shape)
    if sides[0] < 1 or math.prod(sides) > MOST_VALUES or math.prod(sides[-2:]) > MOST_PIXELS:
        raise InputError(
            f"{path} claims a size of {claimed}, and the limits are {MOST_VALUES:,} values and {MOST_PIXELS:,} to a"
            " picture. Its header is probably damaged: export it again."
        )
    if stored_bytes > path.stat().st_size:
        raise InputError(f"{path} is truncated: it is too short for the {claimed} that it claims. Export it again.")
