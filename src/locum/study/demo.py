"""A whole study on generated phantoms."""

import json
import os
from itertools import count
from pathlib import Path
from time import monotonic

from locum.cohort.output import create_folder, require_unused
from locum.files import write_bytes
from locum.progress import Progress
from locum.study.run import Run, run_study
from locum.tasks import find_task

SYNTHETIC = "The data are synthetic phantoms. These figures say nothing about real patients."


def run_demo(name: str, folder: Path | None, progress: Progress) -> tuple[Run, Path]:
    """Gives the run, and a table of new cases to predict. The study is read from a file that a user can imitate."""
    task = find_task(name)
    if folder is None:
        names = (Path(f"locum-demo-{number}".removesuffix("-1")) for number in count(1))
        folder = next(path for path in names if not path.exists())
    require_unused(folder)
    create_folder(folder / "data")
    progress.say(SYNTHETIC)
    settings, new_cases = task.write_demo(folder / "data")
    config = folder / "study.toml"
    lines = [
        f"{key} = {json.dumps(Path(os.path.relpath(value, folder)).as_posix() if isinstance(value, Path) else value)}\n"
        for key, value in settings.items()
    ]
    write_bytes(config, "".join(lines).encode())
    progress.say(f"Wrote the scans and their tables to {folder / 'data'}, and the settings to {config}.")
    gathered = task.settings.gather({"out": folder / "run"}, config)
    return run_study(name, gathered, progress, monotonic(), SYNTHETIC), new_cases
