"""Locum trains a model that needs only the scans a clinic has, and tests whether its teacher helped."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from locum.errors import InputError, InputWarning
from locum.progress import Lines

if TYPE_CHECKING:
    from locum.images.masks.public import read_mask
    from locum.images.reading import read
    from locum.model.saved import load_model, register
    from locum.study.arm_models import export
    from locum.study.evaluation import evaluate
    from locum.study.external import compare
    from locum.study.run import train
    from locum.tasks import add_task
    from locum.tasks.match.transform import load_transform

# ONNX Runtime would report its use to its makers. It reads this as it loads, whichever library loads it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.2.0"
__all__ = ["InputError", "InputWarning", "Lines", "add_task", "compare", "evaluate", "export", "load_model"]
__all__ += ["load_transform", "read", "read_mask", "register", "train"]

# Imported on first use, so that `locum --help` does not wait for PyTorch.
_HOMES = {
    "add_task": "locum.tasks",
    "read": "locum.images.reading",
    "read_mask": "locum.images.masks.public",
    "load_model": "locum.model.saved",
    "export": "locum.study.arm_models",
    "register": "locum.model.saved",
    "load_transform": "locum.tasks.match.transform",
    "compare": "locum.study.external",
    "evaluate": "locum.study.evaluation",
    "train": "locum.study.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'locum' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
