"""Progress reporting for long-running work."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

SECONDS_BETWEEN_LINES = 15
Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Count the cores that this process may use. A cluster job may have far fewer than its node."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


class Progress:
    """The base class of progress reporters. It shows nothing."""

    def say(self, message: str) -> None:
        pass

    def begin(self, label: str, total: float) -> None:
        """End the current phase, and start one with `total` units of work."""

    def advance(self, amount: float = 1, label: str | None = None) -> None:
        pass

    def in_parallel(self, label: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `work` to every item, as one phase. Threads suffice, as decoding and resampling release the GIL."""
        self.begin(label, len(items))
        results = []
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            for result in pool.map(work, items):
                results.append(result)
                self.advance()
        return results


class Lines(Progress):
    """A reporter that prints a line when each phase begins, and the remaining time at intervals."""

    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def begin(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, total, 0.0
        self.start_time = self.last_shown = monotonic()
        self.announce()

    def advance(self, amount: float = 1, label: str | None = None) -> None:
        self.done += amount
        self.label = label or self.label
        self.show()

    def announce(self) -> None:
        self.say(f"{self.label}...")

    def show(self) -> None:
        if monotonic() - self.last_shown >= SECONDS_BETWEEN_LINES:
            self.last_shown = monotonic()
            self.say(f"{self.label}; {self.done / self.total:.0%} done, {self.time_left()}")

    def time_left(self) -> str:
        return f"about {duration((monotonic() - self.start_time) * max(self.total / self.done - 1, 0))} left"
