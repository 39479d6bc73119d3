"""How long work tells its caller where it is."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """A cluster's job may have far fewer than its node."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


class Progress:
    """Shows nothing. The command line overrides it."""

    def say(self, message: str) -> None:
        pass

    def begin(self, label: str, total: float) -> None:
        """Starts a phase of `total` units of work, and ends the one before."""

    def advance(self, amount: float = 1, label: str | None = None) -> None:
        pass

    def in_parallel(self, label: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Does `work` on every item, as one phase. Threads suffice: decoding and resampling release the GIL."""
        self.begin(label, len(items))
        results = []
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            for result in pool.map(work, items):
                results.append(result)
                self.advance()
        return results
