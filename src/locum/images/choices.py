"""A file or folder may hold several scans. `path#key=value&key=value` chooses one; Locum never picks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from locum.errors import InputError

Choice = Mapping[str, str]
MOST_LISTED = 20


def split_choice(path: Path) -> tuple[Path, Choice]:
    """A name that exists as it stands is taken as it stands, '#' and all."""
    before, mark, after = str(path).rpartition("#")
    if not mark or path.exists() or not Path(before).exists():
        return path, {}
    pairs = [pair.replace("=", " ", 1).split(maxsplit=1) for pair in after.split("&")]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"'#{after}' is not a choice. Write it as #series=5, or #series=5&echo=2.")
    return Path(before), {key.lower(): value.strip() for key, value in pairs}


def choose(path: Path, options: Sequence[Choice], choice: Choice, notes: Sequence[str] = ()) -> int:
    """The number of the one option that fits."""
    fitting = [
        number
        for number, option in enumerate(options)
        if all(option.get(key, "").casefold() == value.casefold() for key, value in choice.items())
    ]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and len(options) == 1:
        raise InputError(f"{path} holds one scan, and it is not {format_choice(choice)}. Remove that from the path.")
    offered = fitting or range(len(options))
    shown = [
        format_choice(distinguishing_keys(options[at], options)) + (f" ({notes[at]})" if notes else "")
        for at in offered[:MOST_LISTED]
    ]
    found = f"holds {len(fitting)} scans" if fitting else f"has no {format_choice(choice)}"
    more = f"; and {len(offered) - MOST_LISTED} more" if len(offered) > MOST_LISTED else ""
    raise InputError(f"{path} {found}. Choose by ending the path with one of: {'; '.join(shown)}{more}.")


def distinguishing_keys(option: Choice, rivals: Sequence[Choice]) -> Choice:
    """The option's first keys that rule out all its rivals."""
    name = {}
    for key, value in option.items():
        alike = [rival for rival in rivals if rival.get(key, "").casefold() == value.casefold()]
        if len(alike) < len(rivals) and value:
            name[key], rivals = value, alike
    return name


def format_choice(choice: Choice) -> str:
    return "#" + "&".join(f"{key}={value}" for key, value in choice.items()) if choice else ""
