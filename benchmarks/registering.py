"""The shipped model beside RootSIFT under the same geometry, and its refusals: python benchmarks/registering.py PAIRS

PAIRS is a table of pairs whose column `patient` names the eye. Times are from decoded pixels to a transform.
"""

import sys
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from time import perf_counter

import numpy as np

import locum
from locum.cohort.patients import Case
from locum.cohort.table import Row, read_table
from locum.errors import Problems
from locum.inference.sliding_window import Network
from locum.model.manifest import SHIPPED_RETINA
from locum.tasks.match.config import MatchConfig, RootSift
from locum.tasks.match.metrics import MatchScorer, Output
from locum.tasks.match.pairs import PHOTOGRAPHS, category_of, degrade, read_pair
from locum.tasks.match.registration import Registration, register
from locum.tasks.match.retina import Retina

GRADES = (1, 2, 3)
STRANGERS = 200  # Pairs of different eyes.


def register_pixels(
    pair: Sequence[np.ndarray], networks: Sequence[Network], config: MatchConfig, *, retry: bool
) -> Registration:
    fixed, moving = (Retina.of(pixels, config.preprocessing) for pixels in pair)
    return register(fixed, moving, networks, config, retry=retry)


def score(rows: list[Row], networks: Sequence[Network], config: MatchConfig, grade: int = 0) -> float:
    cases = [Case(row, {}, category_of(row)) for row in rows]
    scorer, outputs, seconds, random = MatchScorer(config, cases), [], 0.0, np.random.default_rng(0)
    for row in rows:
        pair = read_pair(row)
        fixed, moving = (pair.scans[name].array for name in PHOTOGRAPHS)
        moving = degrade(moving, grade, random) if grade else moving
        began = perf_counter()
        found = register_pixels((fixed, moving), networks, config, retry=not grade)
        seconds += perf_counter() - began
        outputs.append(Output.of(found, pair))
    results = scorer.results(cases, outputs, None)
    metrics = scorer.metrics(results, np.ones((1, len(rows))))
    figures = ", ".join(f"{name} {each[0]:.3f}" for name, each in metrics.items())
    print(f"{'CNN' if config.network else 'RootSIFT'}: {seconds / len(rows):.3f} s a pair; {figures}", flush=True)
    return seconds


def refuse(rows: list[Row], networks: Sequence[Network], config: MatchConfig) -> None:
    eyes = {row.path(column): row.patient for row in rows for column in PHOTOGRAPHS}
    strangers = [pair for pair in permutations(eyes, 2) if eyes[pair[0]] != eyes[pair[1]]]
    drawn = np.sort(np.random.default_rng(0).permutation(len(strangers))[:STRANGERS])
    photographs = ([locum.read(path).array for path in strangers[number][::-1]] for number in drawn)
    refused = sum(bool(register_pixels(pair, networks, config, retry=True).refusal) for pair in photographs)
    print(f"Refused {refused} of {len(drawn)} pairs of different eyes.")


def main(table: Path) -> None:
    rows, model = read_table(table, Problems()).rows, locum.load_model(SHIPPED_RETINA)
    ours = model.folder.config
    no_retries = ours.refusal.replace(retry_scales=(), retry_rotations=())
    theirs = ours.replace(network=None, detection=RootSift(), refusal=no_retries)
    learned, classic = (score(rows, model.networks, config) for config in (ours, theirs))
    print(f"The shipped model takes {learned / classic:.2f} of RootSIFT's time.")
    one_an_eye = list({row.patient: row for row in reversed(rows)}.values())
    for grade in GRADES:
        print(f"One pair of each of {len(one_an_eye)} eyes, with synthetic disease of grade {grade} in the moving one:")
        for config in (ours, theirs):
            score(one_an_eye, model.networks, config, grade)
    refuse(rows, model.networks, ours)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
