"""The tasks. A new one is a module with a `TASK`, and a line here or among another package's entry points."""

from importlib import import_module
from importlib.metadata import entry_points

from locum.errors import InputError, suggestion
from locum.tasks.contract import Task

TASKS = {
    "classify": "locum.tasks.classify",
    "segment": "locum.tasks.segment",
    "anomaly": "locum.tasks.anomaly",
    "match": "locum.tasks.match",
    "pretrain": "locum.tasks.classify.pretraining",
}


def task_modules() -> dict[str, str]:
    return TASKS | {each.name: each.module for each in entry_points(group="locum.tasks") if each.name not in TASKS}


def add_task(name: str, module: str) -> None:
    """Makes the `TASK` of an importable module known by this name, until Python exits."""
    if TASKS.setdefault(name, module) != module:
        raise InputError(f"There is a task '{name}' already. Choose another name.")


def find_task(name: str) -> Task:
    known = TASKS if name in TASKS else task_modules()
    if name not in known:
        raise InputError(
            f"There is no task '{name}'. {suggestion(name, known)} If it is another package's, install that."
        )
    return import_module(known[name]).TASK
