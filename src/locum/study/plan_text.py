"""Writes a plan for people to read: with its reasons, as study.toml, and as the report's table."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import tomlkit

from locum.preprocessing.plan import Entry, Section
from locum.preprocessing.planner import NONE
from locum.study.study import Study
from locum.tasks.stages import Stage
from locum.training.weights import describe_source, is_local

NOT_REPEATED = {"out", "dry_run", "fold", "plan"}
TOML_HEADER = """\
# Run this study with: locum train {task} --config THIS_FILE --out RUN
# Edit any value. A field of the plan that you delete is derived again from the data, the preset and the other fields.
# An option on the command line wins over this file.
"""


def sections(plan: Section) -> Iterator[tuple[tuple[str, ...], list[Entry]]]:
    """Group a plan's choices by the section that holds them."""
    entries = list(plan.entries())
    order = sorted(dict.fromkeys(entry.path[:-1] for entry in entries), key=lambda path: path == ("ood_warnings",))
    entries.sort(key=lambda entry: order.index(entry.path[:-1]))
    return ((path, list(group)) for path, group in groupby(entries, lambda entry: entry.path[:-1]))


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(shown, value)) or NONE
    if isinstance(value, bool):
        return "yes" if value else "no"
    return NONE if value is None else f"{float(f'{value:.4g}'):g}" if isinstance(value, float) else str(value)


def plan_table(plan: Section | None) -> dict[str, dict[str, str]]:
    """Give each section's choices by their titles, for the report and the model card. It names no path."""
    return {
        " / ".join(path).replace("_", " ") or "general": {
            entry.title: describe_source(entry.value) if entry.path[-1] == "weights" else shown(entry.value)
            for entry in entries
            if entry.is_used
        }
        for path, entries in (sections(plan) if plan else ())
    }


def explain_plan(study: Study, steps: Mapping[Stage, int]) -> str:
    """List every choice that is in use with its reason, and then the stages with their steps."""
    lines = []
    for path, entries in sections(study.plan):
        lines += ["", f"[{'.'.join(('plan', *path))}]"]
        for entry in (entry for entry in entries if entry.is_used):
            stated = f"{entry.title}: {shown(entry.value)}"
            lines.append(f"  {stated:<56}  {study.planner.reasons[entry.path]}")
    scaled = " --minutes scales these steps once the machine has been timed." if study.settings.minutes else ""
    lines += ["", f"Arms: {', '.join(arm.name for arm in study.arms)}.{scaled}"]
    return "\n".join([*lines[1:], *(f"  {stage.label}: {count:,} steps" for stage, count in steps.items())])


def study_toml(study: Study) -> str:
    """Write the settings and the whole plan. An option that only sets a field of the plan is written as that field."""
    omitted = NOT_REPEATED | study.planner.shorthands | ({"folds"} if study.settings.has_own_folds else set())
    settings = study.settings.model_dump(by_alias=True, exclude_none=True)
    text = TOML_HEADER.format(task=study.task_name)
    text += tomlkit.dumps({name: _toml_value(name, value) for name, value in settings.items() if name not in omitted})
    for path, entries in sections(study.plan):
        text += f"\n[{tomlkit.key(['plan', *path]).as_string()}]\n"
        for entry in entries:
            reason = study.planner.reasons[entry.path] if entry.is_used else "The choices above leave this unused."
            value = tomlkit.item(_toml_value(entry.path[-1], entry.value)).as_string()
            text += f"{entry.path[-1]} = {value}  # {' '.join(f'{entry.title}: {reason}'.split())}\n"
    return text


def _toml_value(name: str, value: Any) -> Any:
    if isinstance(value, Path) or (name.endswith("weights") and is_local(value)):
        return Path(value).absolute().as_posix()
    return NONE if value is None else value
