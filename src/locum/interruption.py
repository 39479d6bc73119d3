"""Ctrl-C and SIGTERM end a command at once, or wait for a moment at which its work can be saved."""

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
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()  # No other thread gets any.
    before = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextmanager
def stop_on_signal() -> Iterator[None]:
    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled_by(stop):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Gives the signals that have come, for the caller to act on. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _handled_by(note):
        yield received
    if received:
        raise Stopped(received[0])
