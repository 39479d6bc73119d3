"""Faults that the user can mend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """One or more problems with the user's files or settings, each with its place and remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class StorageError(InputError):
    """A fault of the disk and not of one case, so there is no use in going on to the next."""


class InputWarning(UserWarning):
    """A file was read, but something about it had to be decided."""


class Problems:
    """Gathers problems, so that the user sees all of them at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, *problems: str) -> None:
        self.found.extend(problems)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except InputError as error:
            self.add(*error.problems)

    def raise_any(self) -> None:
        if self.found:
            raise InputError(*dict.fromkeys(self.found))


@contextmanager
def error_location(place: str) -> Iterator[None]:
    """Puts `place` before each problem raised inside."""
    try:
        yield
    except InputError as error:
        raise type(error)(*(f"{place}: {problem}" for problem in error.problems)) from error


def quoted_list(names: Iterable[str], most: int = 20) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name or, with none near, all of them."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from {quoted_list(choices, 50)}."
