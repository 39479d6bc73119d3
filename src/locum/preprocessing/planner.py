"""Builds a plan's sections from derived values, options and TOML overrides, and records the reason for each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import isclass
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from locum.cohort.table import normalised_name
from locum.errors import InputError, suggestion
from locum.preprocessing.plan import Path, Section

AnySection = TypeVar("AnySection", bound=Section)
NONE = "none"  # TOML has no null.


@dataclass(frozen=True)
class Choice:
    """A value for a field of the plan, and the reason for it."""

    value: Any
    reason: str
    is_fixed: bool = False  # An option wins over the TOML file.


Choices = Mapping[str, Choice]


def because(reason: str, **values: Any) -> dict[str, Choice]:
    """Give several fields the same reason."""
    return {name: Choice(value, reason) for name, value in values.items()}


def flattened(tables: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """List the values in nested TOML tables by their paths. Letter case does not count, and a hyphen is a `_`."""
    for name, value in tables.items():
        inner = _key((*path, str(name)))
        yield from flattened(value, inner) if isinstance(value, Mapping) else [(inner, value)]


def _key(path: Path) -> Path:
    return tuple(normalised_name(name).replace("-", "_") for name in path)


@dataclass(frozen=True)
class Planner:
    """Settles each field: an option wins over the TOML file, and that over the data and the preset.

    `planner["network"].build(Network, width=planner.option("width"))` builds the section `[plan.network]`.
    """

    is_paper: bool
    options: Mapping[str, Any]  # The settings that the user gave.
    overrides: Mapping[Path, Any]
    path: Path = ()
    reasons: dict[Path, str] = field(default_factory=dict)
    shorthands: set[str] = field(default_factory=set)  # The options that only set fields of the plan.

    def __getitem__(self, section: str) -> "Planner":
        return replace(self, path=(*self.path, section))

    def option(self, name: str, convert: Callable[[Any], Any] = lambda value: value) -> Choice | None:
        """Give the option's value as a choice, or None if the user left the option out."""
        self.shorthands.add(name)
        value = self.options.get(name)
        return None if value is None else Choice(convert(value), f"Set by --{name.replace('_', '-')}.", is_fixed=True)

    def resolve(self, section: type[Section], name: str, derived: Choice | None = None) -> Choice:
        """Settle one field, so that others can be derived from it. Without `derived`, it follows the preset."""
        declared, path = section.model_fields[name], (*self.path, name)
        if derived is None and self.is_paper and isinstance(extra := declared.json_schema_extra, dict):
            derived = Choice(extra["paper"], "The paper preset.")
        derived = derived or Choice(declared.default, declared.description or section.why)
        given = derived.value if derived.is_fixed else self.overrides.get(_key(path), derived.value)
        if type(None) in get_args(declared.annotation) and str(given).lower() == NONE:
            given = None
        try:
            value = TypeAdapter[Any](declared.rebuild_annotation()).validate_python(given)
        except ValidationError as error:
            fault = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"plan.{'.'.join(path)} {given!r}: {fault}.") from None
        is_kept = given is derived.value or value == derived.value
        return replace(derived, value=value) if is_kept else Choice(value, "Set in the TOML file.")

    def following(self, section: type[Section], before: Choices, now: Choices) -> dict[str, Choice]:
        """Give `now`, which was derived from a corrected choice, and let it win where the TOML file has `before`.

        A dry run's file spells out every field, so a correction must not be undone by the lines derived without it.
        """
        plain, choices = replace(self, overrides={}), dict(now)
        for name in before.keys() | now.keys():
            old, new = (plain.resolve(section, name, each.get(name)) for each in (before, now))
            if self.resolve(section, name, old).value == old.value != new.value:
                choices[name] = replace(new, is_fixed=True)
        return choices

    def build(self, section: type[AnySection], **derived: Any) -> AnySection:
        """Build a section. Give a `Choice` for each derived field, and any inner sections that were built already."""
        values = {}
        for name, declared in section.model_fields.items():
            if declared.title:
                chosen = self.resolve(section, name, derived.get(name))
                values[name], self.reasons[*self.path, name] = chosen.value, chosen.reason
            elif name in derived:
                values[name] = derived[name]
            elif isclass(inner := declared.annotation) and issubclass(inner, Section):
                values[name] = self[name].build(inner)
        try:
            return section(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, ("plan", *self.path, *fault["loc"])))
            raise InputError(f"{place}: {fault['msg'].removeprefix('Value error, ')}.") from None

    def require_known_overrides(self, plan: Section) -> None:
        """Refuse a key of the TOML file that is no field of the plan, since it would silently do nothing."""
        known = [".".join(_key(entry.path)) for entry in plan.entries()]
        if unknown := [name for name in map(".".join, self.overrides) if name not in known]:
            raise InputError(*(f"This study's plan has no '{name}'. {suggestion(name, known)}" for name in unknown))
