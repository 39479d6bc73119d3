"""Errors and warnings about problems that the user can fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """The user's files or settings have one or more problems. Each message says where it is and how to fix it."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class StorageError(InputError):
    """Reading or writing the disk failed. This affects every case, so there is no use in going on to the next."""


class InputWarning(UserWarning):
    """A file was read, but only by making an assumption or a correction."""


class Problems:
    """A collection of error messages, so that the user sees all of them at once."""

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
    """Prefix `place` to the message of every `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise type(error)(*(f"{place}: {problem}" for problem in error.problems)) from error


def quoted_list(names: Iterable[str], limit: int = 20) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or lists the known names if none is close."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from {quoted_list(choices, 50)}."
