"""Size limits that reject an implausible header before any memory is allocated."""

import math
from collections.abc import Sequence
from pathlib import Path

from locum.errors import InputError

MAX_VALUES = 2_000_000_000  # A whole-body CT of 512 × 512 × 2,000 has a quarter of this.
MAX_PIXELS = 150_000_000  # In one picture or frame.
MAX_COMPRESSION_RATIO = 1032  # The highest that gzip can reach.
MAX_UNPACKED_BYTES = 8_000_000_000


def require_plausible(path: Path, shape: Sequence[int], stored_bytes: float = 0) -> None:
    """Raise an error if `shape` exceeds the limits, or the file is smaller than the `stored_bytes` that it needs."""
    sides = sorted(map(int, shape))
    claimed = " × ".join(str(int(side)) for side in shape)
    if sides[0] < 1 or math.prod(sides) > MAX_VALUES or math.prod(sides[-2:]) > MAX_PIXELS:
        raise InputError(
            f"{path} claims a size of {claimed}, and the limits are {MAX_VALUES:,} values and {MAX_PIXELS:,} to a"
            " picture. Its header is probably damaged: export it again."
        )
    if stored_bytes > path.stat().st_size:
        raise InputError(f"{path} is truncated: it is too short for the {claimed} that it claims. Export it again.")
