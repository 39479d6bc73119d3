"""False alarms on real trainings: tiny classifiers of phantoms whose arms differ only in their seed.

Each cohort is trained with several seeds, on the same folds, and every pair of seeds is compared as if one were the
student. Pairs that share a seed or a cohort are not independent, so the standard error is taken over cohorts.
"""

import argparse
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from locum.evidence.estimates import compare
from locum.evidence.intervals import ALPHA
from locum.progress import Progress
from locum.study.budget import make_budget
from locum.study.crossvalidation import collect, cross_fit, train_arms
from locum.study.run import open_study, prepare_study
from locum.tasks.classify.config import ClassifySettings
from locum.tasks.classify.demo import write_mri_cases

TINY = {"inputs": "mri", "positive": "reduced", "weights": "none", "width": 4}


def train_seeds(folder, cohort, given):
    """Give a cohort's scorer, and the out-of-fold outcomes of each seed."""
    write_mri_cases(folder / "cases.csv", given.patients, np.random.default_rng(cohort))
    settings = TINY | {"table": folder / "cases.csv", "out": folder / "run", "seed": cohort}
    settings |= {"steps": given.steps, "folds": given.folds, "repeats": given.repeats}
    study = open_study("classify", ClassifySettings.gather(settings), Progress())
    prepare_study(study, 0, Progress())
    outcomes = []
    for seed in range(cohort * given.seeds, (cohort + 1) * given.seeds):
        # The study keeps its folds, so the seed now reaches only the training.
        again = replace(study, settings=study.settings.model_copy(update={"seed": seed, "out": folder / str(seed)}))
        again.work.mkdir(parents=True)
        train_arms(again, make_budget(again, 0, Progress()), Progress())
        outcomes.append(cross_fit(again, study.arms[0], collect(again)[0]))
    return study.scorer(), outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"cohorts": 10, "seeds": 8, "patients": 60, "folds": 5, "repeats": 1, "steps": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    given, rates = parser.parse_args(), []
    for cohort in range(given.cohorts):
        with TemporaryDirectory() as folder:
            scorer, outcomes = train_seeds(Path(folder), cohort, given)
        pairs = [compare(*pair, scorer.metrics, scorer.ranges()) for pair in combinations(outcomes, 2)]
        rates.append([np.mean([pair[name]["p"] < ALPHA for pair in pairs]) for name in scorer.metric_names])
        spread = np.sqrt(np.mean([pair["auc"]["value"] ** 2 for pair in pairs]))
        print(f"Cohort {cohort}: AUCs differ by {spread:.3f} (RMS), with {rates[-1][0]:.1%} false alarms.", flush=True)
    print(f"\n| metric | false alarms in {len(rates) * len(pairs)} pairs | standard error |\n| --- | --- | --- |")
    for name, own in zip(scorer.metric_names.values(), np.transpose(rates), strict=True):
        error = f"{own.std(ddof=1) / np.sqrt(len(own)):.1%}" if len(own) > 1 else ""
        print(f"| {name} | {own.mean():.1%} | {error} |")


if __name__ == "__main__":
    main()
