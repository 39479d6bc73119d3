"""Writes docs/reference.md from the settings classes and the public functions."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pydantic.fields import FieldInfo

import locum
from locum.model.saved import Model
from locum.tasks import TASKS, find_task
from locum.tasks.match.transform import Transform
from locum.tasks.settings import StudySettings, flag

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """# Settings and Python API

`scripts/write_reference.py` writes this page from the code. In a TOML file and in `locum.train`, a setting has its
option's name with underscores. One with no default follows the preset or the data.
[The plan](plan.md) has every other choice."""


def options(title: str, fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| option | default | meaning |", "| --- | --- | --- |")
    for name, field in ((name, field) for name, field in fields.items() if field.description):
        default = ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
        shown = "required" if field.is_required() else "" if default is None or default is False else default
        usage = flag(name) if name == "table" else f"{flag(field.alias or name)} {field.title}".strip()
        yield f"| `{usage.replace('|', chr(92) + '|')}` | {shown} | {field.description} |"


def function(name: str, value: Callable[..., object]) -> Iterator[str]:
    signature = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    yield from ("", f"### `{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}`")
    yield from ("", inspect.getdoc(value) or "")


def lines() -> Iterator[str]:
    shared = StudySettings.model_fields
    yield OPENING
    yield from options("Every `locum train`", shared)
    for task in TASKS:
        fields = find_task(task).settings.model_fields
        own = {
            name: each
            for name, each in fields.items()
            if name not in shared or each.description != shared[name].description
        }
        yield from options(f"`locum train {task}`", own)
    yield from ("", "## Python")
    for name in locum.__all__:
        if inspect.isfunction(value := getattr(locum, name)):
            yield from function(f"locum.{name}", value)
        else:
            yield from ("", f"### `locum.{name}`", "", inspect.getdoc(value) or "")
    for method in (Model.predict, Transform.to_fixed, Transform.to_moving):
        yield from function(method.__qualname__, method)


if __name__ == "__main__":
    PAGE.write_text("\n".join(lines()) + "\n", encoding="utf-8")
