"""The registry of tasks. A task is a module with a `TASK`, named here or in another package's entry points."""

from importlib import import_module
from importlib.metadata import entry_points

from locum.errors import InputError, suggestion
from locum.tasks.contract import Task

TASKS = {name: f"locum.tasks.{name}" for name in ("classify", "segment", "anomaly", "match")}
TASKS["pretrain"] = "locum.tasks.classify.pretrain"


def task_modules() -> dict[str, str]:
    return TASKS | {each.name: each.module for each in entry_points(group="locum.tasks") if each.name not in TASKS}


def add_task(name: str, module: str) -> None:
    """Register the `TASK` of the importable `module` under `name`, until Python exits. See `locum.extend`."""
    if TASKS.setdefault(name, module) != module:
        raise InputError(f"There is a task '{name}' already. Choose another name.")


def find_task(name: str) -> Task:
    known = TASKS if name in TASKS else task_modules()
    if name not in known:
        raise InputError(f"There is no task '{name}'. {suggestion(name, known)} If a package has it, install that.")
    return import_module(known[name]).TASK
