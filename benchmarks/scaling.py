"""Peak memory and preparation time as a cohort grows tenfold, and the memory of one large prediction. Needs Linux."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from scipy import ndimage

from locum.cohort.output import write_csv
from locum.images.writing import write_volume

COHORTS = (900, 9000)
SMALL, LARGE, CLASSES = (32, 32, 32), (512, 512, 300), 10


def run(*arguments: object) -> tuple[float, dict[str, float]]:
    """The peak memory in MB, and the second at which the command first began a line with each word."""
    began, said = perf_counter(), {}
    command = [sys.executable, "-m", "locum", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        lines = []
        for line in process.stderr:
            lines.append(line)
            said.setdefault(line.partition(" ")[0], perf_counter() - began)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, "".join(lines)
    return usage.ru_maxrss / 1024, said | {"end": perf_counter() - began}


def pretraining(folder: Path) -> None:
    random, rows, measured = np.random.default_rng(0), [], []
    for number in range(COHORTS[-1]):
        volume = ndimage.gaussian_filter(random.standard_normal(SMALL, np.float32), 1.5)
        write_volume(folder / f"{number}.nii", (1000 * volume).astype(np.int16), np.diag([2.0, 2, 2, 1]))
        rows.append({"case": number, "mri": f"{number}.nii"})
    for size in COHORTS:
        write_csv(table := folder / f"{size}.csv", rows[:size], ["case", "mri"])
        options = "--inputs mri --network vit --width 192 --depth 4 --size 32,32,32 --steps 100"
        memory, said = run("train", "pretrain", table, *options.split(), "--out", folder / str(size) / "run")
        measured.append((memory, said["Training"] - said["Reading"]))
        print(f"{size} volumes: {memory:.0f} MB, and {measured[-1][1]:.1f} s to read and prepare", flush=True)
    memory, time = np.divide(measured[1], measured[0])
    print(f"Ten times the volumes: {memory:.2f} times the memory, {time:.1f} times the time", flush=True)


def organs(shape: tuple[int, int, int], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Bands of ten brightnesses in air."""
    bands = (np.arange(shape[0]) * (CLASSES + 2) // shape[0] % (CLASSES + 1)).astype(np.uint8)
    mask = np.broadcast_to(bands[:, None, None], shape)
    return 100 * mask.astype(np.int16) + random.integers(30, size=shape, dtype=np.int16), np.array(mask)


def large_volume(folder: Path) -> None:
    random, affine = np.random.default_rng(0), np.diag([0.8, 0.8, 1, 1])
    for number in range(2):
        for name, array in zip(("scan", "mask"), organs((512, 512, 4), random), strict=True):
            write_volume(folder / f"{name}{number}.nii", array, affine)
    rows = [{"case": each, "scan": f"scan{each}.nii", "mask": f"mask{each}.nii"} for each in range(2)]
    write_csv(folder / "cases.csv", rows, list(rows[0]))
    options = "--inputs scan --weights none --width 4 --steps 40 --folds 1 --patch 160,160 --learning-rate 0.02"
    run("train", "segment", folder / "cases.csv", *options.split(), "--out", folder / "run")
    write_volume(folder / "large.nii", organs(LARGE, random)[0], affine)
    memory, said = run("predict", folder / "run/model", "--image", f"scan={folder}/large.nii", "--out", folder / "out")
    print(f"{' × '.join(map(str, LARGE))} voxels with {CLASSES} classes: {memory:.0f} MB, {said['end']:.0f} s")


if __name__ == "__main__":
    for benchmark in (pretraining, large_volume):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as temporary:
                benchmark(Path(temporary))
