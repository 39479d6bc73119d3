"""The tasks. A new one is a package with a `TASK`, and a line here."""

from importlib import import_module

from locum.errors import InputError, suggestion
from locum.tasks.contract import Task

TASKS = {
    "classify": "locum.tasks.classify",
    "segment": "locum.tasks.segment",
    "anomaly": "locum.tasks.anomaly",
    "match": "locum.tasks.match",
    "pretrain": "locum.tasks.classify.pretraining",
}


def find_task(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task '{name}'. {suggestion(name, TASKS)}")
    return import_module(TASKS[name]).TASK
