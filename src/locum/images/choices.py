"""Selection of one scan from a file or folder with several, by `path#key=value&key=value`. Locum never guesses."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from locum.errors import InputError

Choice = Mapping[str, str]
MAX_LISTED = 20


def split_choice(path: Path) -> tuple[Path, Choice]:
    """Split `path#key=value` into the path and the selection. A path that exists with its '#' is not split."""
    base, separator, selector = str(path).rpartition("#")
    if not separator or path.exists() or not Path(base).exists():
        return path, {}
    pairs = [pair.replace("=", " ", 1).split(maxsplit=1) for pair in selector.split("&")]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"'#{selector}' is not a choice. Write it as #series=5, or #series=5&echo=2.")
    return Path(base), {key.lower(): value.strip() for key, value in pairs}


def matching_options(options: Sequence[Choice], choice: Choice) -> list[int]:
    return [
        index
        for index, option in enumerate(options)
        if all(option.get(key, "").casefold() == value.casefold() for key, value in choice.items())
    ]


def choose(path: Path, options: Sequence[Choice], choice: Choice, notes: Sequence[str] = ()) -> int:
    """Return the index of the only option that matches `choice`, or raise an error that lists the options."""
    matching = matching_options(options, choice)
    if len(matching) == 1:
        return matching[0]
    if not matching and len(options) == 1:
        raise InputError(f"{path} holds one scan, and it is not {format_choice(choice)}. Remove that from the path.")
    offered = matching or range(len(options))
    shown = [
        format_choice(distinguishing_keys(options[at], options)) + (f" ({notes[at]})" if notes else "")
        for at in offered[:MAX_LISTED]
    ]
    found = f"holds {len(matching)} scans" if matching else f"has no {format_choice(choice)}"
    more = f"; and {len(offered) - MAX_LISTED} more" if len(offered) > MAX_LISTED else ""
    raise InputError(f"{path} {found}. Choose by ending the path with one of: {'; '.join(shown)}{more}.")


def distinguishing_keys(option: Choice, candidates: Sequence[Choice]) -> Choice:
    """Return the first keys of `option`, with their values, that tell it apart from the other candidates."""
    selected = {}
    for key, value in option.items():
        matching = [other for other in candidates if other.get(key, "").casefold() == value.casefold()]
        if len(matching) < len(candidates) and value:
            selected[key], candidates = value, matching
    return selected


def format_choice(choice: Choice) -> str:
    return "#" + "&".join(f"{key}={value}" for key, value in choice.items()) if choice else ""
