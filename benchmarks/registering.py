"""The shipped model beside RootSIFT under the same geometry, and its refusals: python benchmarks/registering.py PAIRS

PAIRS is a table of pairs whose column `patient` names the eye. Times are from decoded pixels to a transform.
"""

import sys
from itertools import permutations
from pathlib import Path
from time import perf_counter

import numpy as np

import locum
from locum.cohort.patients import Case
from locum.cohort.table import Row, read_table
from locum.errors import Problems
from locum.model.manifest import SHIPPED_RETINA
from locum.tasks.contract import Network
from locum.tasks.match.description import Description
from locum.tasks.match.features import finder
from locum.tasks.match.pairs import PHOTOGRAPHS, read_pair
from locum.tasks.match.predictor import register_photographs
from locum.tasks.match.presets import ROOTSIFT_RATIO
from locum.tasks.match.scoring import MatchScorer, Output
from locum.tasks.match.synthetic import worsened

GRADES = (1, 2, 3)
STRANGERS = 200  # Pairs of different eyes.


def score(rows: list[Row], network: Network, described: Description, grade: int = 0) -> float:
    scorer, outputs, seconds, random = MatchScorer(), [], 0.0, np.random.default_rng(0)
    for row in rows:
        pair = read_pair(row)
        fixed, moving = (pair.scans[name].array for name in PHOTOGRAPHS)
        moving = worsened(moving, grade, random) if grade else moving
        began = perf_counter()
        found = register_photographs(fixed, moving, finder(network, described), described, retries=not grade)
        seconds += perf_counter() - began
        outputs.append(Output.of(found, pair))
    results = scorer.results([Case(row, {}, scorer.stratum(row)) for row in rows], outputs, {})
    metrics = scorer.metrics(results, np.ones((1, len(rows))))
    figures = ", ".join(f"{name} {each[0]:.3f}" for name, each in metrics.items())
    print(f"{described.architecture.network}: {seconds / len(rows):.3f} s a pair; {figures}", flush=True)
    return seconds


def refuse(rows: list[Row], network: Network, described: Description) -> None:
    eyes = {row.path(column): row.patient for row in rows for column in PHOTOGRAPHS}
    strangers = [pair for pair in permutations(eyes, 2) if eyes[pair[0]] != eyes[pair[1]]]
    drawn = np.sort(np.random.default_rng(0).permutation(len(strangers))[:STRANGERS])
    photographs = ([locum.read(path).array for path in strangers[number][::-1]] for number in drawn)
    find = finder(network, described)
    refused = sum(bool(register_photographs(*pair, find, described, retries=True).refusal) for pair in photographs)
    print(f"Refused {refused} of {len(drawn)} pairs of different eyes.")


def main(table: Path) -> None:
    rows, model = read_table(table, Problems()).rows, locum.load_model(SHIPPED_RETINA)
    ours = Description.model_validate(model.manifest.description)
    theirs = ours.model_copy(deep=True)
    theirs.architecture.network, theirs.method.ratio = "rootsift", ROOTSIFT_RATIO
    learned, classic = (score(rows, model.networks[0], described) for described in (ours, theirs))
    print(f"The shipped model takes {learned / classic:.2f} of RootSIFT's time.")
    one_an_eye = list({row.patient: row for row in reversed(rows)}.values())
    for grade in GRADES:
        print(f"One pair of each of {len(one_an_eye)} eyes, with made-up disease of grade {grade} in the moving one:")
        for described in (ours, theirs):
            score(one_an_eye, model.networks[0], described, grade)
    refuse(rows, model.networks[0], ours)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
