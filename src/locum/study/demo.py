"""Runs a whole study on generated phantoms."""

import os
from itertools import count
from pathlib import Path
from time import monotonic

import tomlkit

from locum.cohort.output import create_folder, require_unused
from locum.errors import InputError
from locum.files import write_bytes
from locum.progress import Progress
from locum.study.run import Run, run_study
from locum.tasks import find_task

SYNTHETIC = "The data are synthetic phantoms. These figures say nothing about real patients."
WITHHELD = (
    "The demo is built so that a teacher can help: it trains with the masks of only {:.0%} of the patients, whose"
    " lesions all look alike, and withholds the rest (--keep-masks)."
)


def run_demo(name: str, folder: Path | None, progress: Progress) -> tuple[Run, Path]:
    """Give the demo's run, and a table of new cases. The settings go through a file that a user can imitate."""
    task = find_task(name)
    if not task.write_demo:
        raise InputError("This task has no demo. Choose segment, classify, anomaly or match.")
    if folder is None:
        names = (Path(f"locum-demo-{number}".removesuffix("-1")) for number in count(1))
        folder = next(path for path in names if not path.exists())
    require_unused(folder)
    create_folder(folder / "data")
    settings, new_cases = task.write_demo(folder / "data")
    notice = f"{SYNTHETIC} {WITHHELD.format(settings['keep_masks'])}" if "keep_masks" in settings else SYNTHETIC
    progress.say(notice)
    config = folder / "study.toml"
    paths = {
        key: Path(os.path.relpath(each, folder)).as_posix() for key, each in settings.items() if isinstance(each, Path)
    }
    write_bytes(config, tomlkit.dumps(settings | paths).encode())
    progress.say(f"Wrote the scans and their tables to {folder / 'data'}, and the settings to {config}.")
    gathered = task.settings.gather({"out": folder / "run"}, config)
    return run_study(name, gathered, progress, monotonic(), notice), new_cases
