"""Builds `locum train TASK` for each task, with an option for each of its settings."""

import shlex
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from time import monotonic
from typing import Any

import typer
from pydantic.fields import FieldInfo

from locum.cli.console import print_run, show_progress
from locum.tasks import find_task, task_modules
from locum.tasks.settings import flag


def add_commands(group: typer.Typer, asked: str) -> None:
    """Add the command of the task that was `asked` for, or of every task if that is none of them."""
    tasks = task_modules()
    for task in [asked] if asked in tasks else tasks:
        group.command(task, help=find_task(task).summary)(_command(task))


def _command(task: str) -> Callable[..., None]:
    settings_class = find_task(task).settings

    def command(config: Path | None, **given: Any) -> None:
        started = monotonic()
        settings = settings_class.gather(given, config)
        with show_progress() as progress:
            from locum.study.run import run_study

            run = run_study(task, settings, progress, started)
        if settings.dry_run:
            again = ["locum", "train", task, "--config", str(run.folder / "study.toml"), "--out", str(run.folder)]
            print(f"{run.plan}\n\nPlan: {run.folder / 'study.toml'}\nNext: {shlex.join(again)}")
        elif run.metrics and task == "pretrain":
            print(f"Report: {run.report}\nNext:   give a study --init {shlex.quote(str(run.model))}")
        elif run.metrics:
            print_run(run, Path("new-cases.csv"), Path("predictions"))

    config = typer.Option(None, metavar="FILE", help="A TOML file of settings and a plan.", rich_help_panel="Study")
    options = {field.alias or name: field for name, field in settings_class.model_fields.items() if field.description}
    parameters = [_parameter(name, field) for name, field in options.items()]
    parameters.append(Parameter("config", Parameter.KEYWORD_ONLY, default=config, annotation=Path | None))
    command.__dict__["__signature__"] = Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parameter(name: str, field: FieldInfo) -> Parameter:
    """Declare an option that arrives as text or None, so that the settings class checks it as it checks a file's."""
    is_switch = field.annotation in (bool, bool | None)
    if name == "table":
        declared = typer.Argument(None, metavar="TABLE", help=field.description, show_default=False)
    else:
        assert isinstance(field.json_schema_extra, dict)
        default = " Required." if field.is_required() else f" Default: {field.default}." if field.default else ""
        declared = typer.Option(
            None,
            f"{flag(name)}/{flag(f'no_{name}')}" if field.annotation == bool | None else flag(name),
            metavar=field.title,
            help=f"{field.description}{default}",
            show_default=False,
            rich_help_panel=str(field.json_schema_extra["group"]),
        )
    kind = bool if is_switch else Path if name == "table" else str
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind | None)
