"""Locum beside nnU-Net and a MONAI pipeline: Dice for the training time, and the time of a whole prediction command.

    python -m venv nnunet && nnunet/bin/pip install nnunetv2
    python benchmarks/segmenting.py lgg_mri/cases.csv t1c --nnunet nnunet/bin/python --out FOLDER

Each trains one network, with no teacher, on the same two thirds of the cases. Finished trials in FOLDER are kept.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import nibabel
import numpy as np

from locum.cohort.output import write_csv
from locum.cohort.table import read_table
from locum.errors import Problems

DATASET, PEERS = "Dataset001_Cases", Path(__file__).with_name("peers")
Command = list[object]


@dataclass(frozen=True)
class Contestant:
    minutes: float
    train: Callable[[Path, float, int], Command]  # Of its folder, the minutes and the seed.
    predictions: Callable[[Path], dict[str, Command]]  # Of its folder. Each writes into the folder of its name.


def contestants(data: Path, nnunet: str, minutes: float) -> dict[str, Contestant]:
    def peer(python: str, script: str, minutes: float) -> Contestant:
        start = [python, PEERS / script]
        return Contestant(
            minutes,
            lambda folder, minutes, seed: [*start, "train", data / DATASET, folder, minutes, seed],
            lambda folder: {
                how: [*start, "predict", folder, data / "images", folder / how, how] for how in ("mirror", "plain")
            },
        )

    def ours(minutes: float, *options: str) -> Contestant:
        start = [sys.executable, "-m", "locum"]
        study = [*start, "train", "segment", data / DATASET, "--inputs", "scan", "--folds", 1, *options]
        return Contestant(
            minutes,
            lambda folder, minutes, seed: [*study, "--minutes", minutes, "--seed", seed, "--out", folder / "run"],
            lambda folder: {
                "mirror": [*start, "predict", folder / "run/model", data / "test.csv", "--out", folder / "mirror"]
            },
        )

    return {
        "nnunet": peer(nnunet, "nnunet.py", minutes),
        "monai": peer(sys.executable, "monai_unet.py", minutes / 10),
        "locum": ours(minutes / 10),
        "locum-random": ours(minutes / 10, "--weights", "none"),
    }


def write_data(table: Path, column: str, data: Path) -> None:
    rows = [row for row in read_table(table, Problems()).rows if row[column] and row["mask"]]
    order = np.random.default_rng(0).permutation(len(rows))
    tested = order[: len(rows) // 3]
    for number, row in enumerate(rows):
        images, masks = ("images", "masks") if number in tested else (f"{DATASET}/imagesTr", f"{DATASET}/labelsTr")
        for source, copy in ((column, f"{images}/c{number}_0000.nii.gz"), ("mask", f"{masks}/c{number}.nii.gz")):
            (data / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(row.path(source), data / copy)
    described = {"channel_names": {"0": "scan"}, "labels": {"background": 0, "lesion": 1}, "file_ending": ".nii.gz"}
    (data / DATASET / "dataset.json").write_text(json.dumps(described | {"numTraining": len(rows) - len(tested)}))
    cases = [{"case": f"c{number}", "scan": f"images/c{number}_0000.nii.gz"} for number in tested]
    write_csv(data / "test.csv", cases, ["case", "scan"])


def timed(command: Command, log: Path) -> float:
    began, threads = perf_counter(), {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    with log.open("a") as file:
        subprocess.run(list(map(str, command)), stdout=file, stderr=file, env=os.environ | threads, check=True)
    return perf_counter() - began


def mean_dice(predicted: Path, references: Path) -> float:
    scores = []
    for path in references.iterdir():
        truth, found = (np.asarray(nibabel.load(each).dataobj) > 0 for each in (path, predicted / path.name))
        scores.append(2 * (truth & found).sum() / (truth.sum() + found.sum()))
    return float(np.mean(scores))


def trial(contestant: Contestant, seed: int, folder: Path, data: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    result = {"training": timed(contestant.train(folder, contestant.minutes, seed), folder / "log.txt")}
    for how, command in contestant.predictions(folder).items():
        result[f"{how} seconds"] = timed(command, folder / "log.txt") / len(list((data / "masks").iterdir()))
        result[f"{how} dice"] = mean_dice(folder / how, data / "masks")
    (folder / "result.json").write_text(json.dumps(result))


def report(out: Path, names: list[str]) -> None:
    print(f"Short CPU runs on {len(os.sched_getaffinity(0))} core(s). Times are of whole commands.")
    means = {}
    for name in names:
        if results := [json.loads(path.read_text()) for path in sorted(out.glob(f"{name}.*/result.json"))]:
            means[name] = mean = {key: np.mean([each[key] for each in results]) for key in results[0]}
            for how in (key.removesuffix(" dice") for key in mean if key.endswith(" dice")):
                seeds = ", ".join(f"{each[f'{how} dice']:.3f}" for each in results)
                print(
                    f"{name}, {how}: trained {mean['training'] / 60:.1f} min; Dice {mean[f'{how} dice']:.3f} ({seeds});"
                    f" {mean[f'{how} seconds']:.2f} s a case"
                )
    for name in (name for name in ("nnunet", "monai") if name in means and "locum" in means):
        ours, theirs = means["locum"], means[name]
        print(
            f"Against {name}: {ours['mirror dice'] - theirs['mirror dice']:+.3f} Dice in"
            f" {ours['training'] / theirs['training']:.2f} of the time. Locum predicts"
            f" {theirs['mirror seconds'] / ours['mirror seconds']:.1f} times as fast, or"
            f" {theirs['plain seconds'] / ours['mirror seconds']:.1f} times with {name}'s mirroring off."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("column")
    parser.add_argument("--nnunet", required=True, help="the Python of an environment with nnunetv2")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="nnU-Net's budget; the others get a tenth")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="train only these")
    given = parser.parse_args()
    data = given.out.absolute() / "data"
    if not (data / "test.csv").exists():
        write_data(given.table, given.column, data)
    field = contestants(data, given.nnunet, given.minutes)
    for seed in range(given.seeds):
        for name in field if given.only is None else given.only:
            if not ((folder := data.with_name(f"{name}.{seed}")) / "result.json").exists():
                trial(field[name], seed, folder, data)
    report(given.out, list(field))


if __name__ == "__main__":
    main()
