"""Trains the model that `locum register` uses: python scripts/train_retina.py DATA RUN

DATA holds the folders fundus and fire. Only the CC BY sets are trained on; FIRE gives the model card its figures.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import locum
from locum.cli.console import Lines
from locum.cohort.output import write_csv
from locum.cohort.table import read_table
from locum.errors import Problems

CC_BY = ("hrf_", "chase_")
STEPS = 3000
SHIPPED = Path(locum.__file__).parent / "model" / "retina"


def main(data: Path, out: Path) -> None:
    rows = [
        {"case": row.case, "patient": row.patient}
        | {column: row.path(column).absolute() for column in ("image", "vessels") if row[column]}
        for row in read_table(data / "fundus" / "cases.csv", Problems()).rows
        if row.case.startswith(CC_BY)
    ]
    with TemporaryDirectory() as folder:
        write_csv(table := Path(folder) / "cases.csv", rows, ["case", "patient", "image", "vessels"])
        settings = {"inputs": "image", "vessels": "vessels", "arms": "teacher", "steps": STEPS}
        run = locum.train("match", table, pairs=data / "fire" / "pairs.csv", out=out, progress=Lines(), **settings)
    shutil.copytree(run.model, SHIPPED, dirs_exist_ok=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
