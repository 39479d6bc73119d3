"""The time and peak memory of `locum check`, on a table and on one ten times its size. Needs Linux."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from locum.tasks.classify.demo import write_mri_cases

SIZES = (500, 5000)


def main() -> None:
    measured = []
    for size in SIZES:
        with TemporaryDirectory() as folder:
            write_mri_cases(table := Path(folder) / "cases.csv", size, np.random.default_rng(0))
            began = perf_counter()
            command = [sys.executable, "-m", "locum", "check", str(table), "--label", "label"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            measured.append((perf_counter() - began, usage.ru_maxrss / 1024))
        print(f"{size} cases: {measured[-1][0]:.1f} s, {measured[-1][1]:.0f} MB")
    time, memory = np.divide(measured[1], measured[0])
    print(f"{SIZES[1] // SIZES[0]} times the cases: {time:.1f} times the time, {memory:.1f} times the memory")


if __name__ == "__main__":
    main()
