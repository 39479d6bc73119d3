"""A segmenter's cold start, its export's speed, and what bf16 does to its figures.

    python benchmarks/predicting.py MODEL TABLE

TABLE has masks, and patients whom the model has not seen.
"""

import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import locum
from locum.cohort.table import read_table
from locum.errors import Problems

STARTS = 3


def seconds(*arguments: object) -> float:
    with TemporaryDirectory() as out:
        began = perf_counter()
        command = [sys.executable, "-m", "locum", "predict", *map(str, arguments), "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return perf_counter() - began


def main(model: Path, table: Path, folder: Path) -> None:
    rows, reads = read_table(table, Problems()).rows, locum.load_model(model).predictor.reads
    for name, each in {"PyTorch": model, "ONNX Runtime": locum.export(model, folder / "export")}.items():
        cold = median(
            seconds(each, *(f"--image={column}={row.path(column)}" for column in reads)) for row in rows[:STARTS]
        )
        print(
            f"{name}: {cold:.1f} s for one case; {seconds(each, table) / len(rows):.2f} s a case of {len(rows)}",
            flush=True,
        )
    for precision in ("fp32", "bf16"):
        [figures] = locum.evaluate(model, table, folder / precision, precision=precision)["arms"].values()
        print(precision, *(f"{name} {figures[name]['value']:.4f}" for name in ("dice", "sensitivity", "surface_dice")))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
