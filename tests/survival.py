"""Tiny studies of every task, and a way to kill them. `python tests/survival.py` kills each one 20 times."""

import multiprocessing
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import locum
from locum.tasks import TASKS
from locum.tasks.anomaly import demo as knees
from locum.tasks.classify import demo as hearts
from locum.tasks.match import demo as eyes
from locum.tasks.segment import demo as heads

STUDIES = ("classify", "segment", "anomaly", "match")
LIFE = 0.05  # Seconds that a run lives on, at most, after the change in its folder that dooms it.


def tiny_study(task, folder):
    """Its settings. Anomaly's has a GAN, and segment's teacher labels cases."""
    folder.mkdir(parents=True, exist_ok=True)
    random, table = np.random.default_rng(0), folder / "cases.csv"
    shared = {"table": table, "weights": "none", "width": 4, "steps": 6, "folds": 2}
    if task == "classify":
        hearts.write_mri_cases(table, 8, random)
        return shared | {"inputs": "mri", "positive": "reduced", "arms": "baseline,pretrained"}
    if task == "segment":
        heads.write_cases(table, 8, random)
        return shared | {"inputs": "t1", "teacher_inputs": "t1,flair", "keep_masks": 0.7, "arms": "student"}
    if task == "anomaly":
        knees.write_cases(table, 4, 2, random)
        columns = {"inputs": "dess", "target": "tse", "healthy": "healthy", "mask": "mask"}
        return shared | columns | {"register": False, "arms": "with_adversary"}
    eyes.write_cases(table, 3, random)
    eyes.write_pairs(folder / "pairs.csv", 2, random)
    sizes = {"side": 192, "patch": 64, "width": 12, "teacher_width": 4}
    return shared | sizes | {"inputs": "image", "pairs": folder / "pairs.csv", "arms": "student"}


def results_of(run):
    return [path.read_bytes() for path in (run / "out_of_fold.csv", *sorted(run.glob("model/network-*")))]


def _train(task, settings):
    from locum.study import stages

    stages.CHECKPOINT_SECONDS = 0  # So that many kills fall inside a save.
    locum.train(task, **settings)


def start(task, settings):
    """Forked from a server that has imported the libraries, which saves seconds each time."""
    context = multiprocessing.get_context("forkserver")
    modules = ["locum.study.run", "locum.networks.swin", "torch._dynamo"]
    context.set_forkserver_preload(modules + [f"{TASKS[name]}.method" for name in STUDIES])
    process = context.Process(target=_train, args=(task, settings))
    process.start()
    return process


def killed_at_random(task, settings, kills, random, changes):
    """Each kill comes at once, or a moment, after up to so many `changes` to the folder. Counts those in a save."""
    out, in_saves = settings["out"], 0
    for number in range(kills):
        process, left, before = start(task, settings), random.integers(1, changes + 1), None
        while left >= 0 and process.is_alive():
            now = {path.name for path in out.glob("stages/*")}
            left, before = left - (now != before), now
            time.sleep(0.0005)
        time.sleep(random.uniform(0, LIFE) * (number % 2))
        process.kill()
        process.join()
        assert process.exitcode == -9, "the run ended before it was killed"
        in_saves += any(out.rglob(".partial-*"))
    process = start(task, settings)
    process.join()
    assert process.exitcode == 0
    return in_saves


def survives(task, folder, kills, steps, changes):
    settings = tiny_study(task, folder / "data") | {"steps": steps}
    start(task, settings | {"out": folder / "unbroken" / "run"}).join()
    in_saves = killed_at_random(task, settings | {"out": folder / "run"}, kills, np.random.default_rng(0), changes)
    assert results_of(folder / "run") == results_of(folder / "unbroken" / "run")
    assert not [*folder.rglob("*.checkpoint"), *folder.rglob(".partial-*")]
    return in_saves


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        with TemporaryDirectory() as temporary:
            count = survives(name, Path(temporary), kills=20, steps=30 if name == "match" else 20, changes=6)
        print(f"{name}: the same networks and predictions after 20 kills, {count} of them inside a save.", flush=True)
