"""Handling of Ctrl-C and SIGTERM: stop at once, or defer the stop until the work can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_status = 128 + number


@contextmanager
def _signal_handler(handler: Callable[[int], None]) -> Iterator[None]:
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()  # Only it receives signals.
    previous = {number: signal.signal(number, lambda number, frame: handler(number)) for number in handled}
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original or signal.SIG_DFL)


@contextmanager
def stop_on_signal() -> Iterator[None]:
    def stop(number: int) -> None:
        raise Stopped(number)

    with _signal_handler(stop):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Delay signals until the block ends, and yield the list of those received. A second Ctrl-C stops at once."""
    received: list[int] = []

    def record(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _signal_handler(record):
        yield received
    if received:
        raise Stopped(received[0])
