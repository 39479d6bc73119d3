"""False alarms, power and coverage of Locum's test and intervals, in seeded simulations. It prints Markdown tables."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import ndtr, ndtri, stdtr

from locum.evidence.classification import auc, weighted_mean
from locum.evidence.estimates import Outcomes, estimate, subtract
from locum.evidence.intervals import ALPHA, AMOUNT, COUNT, PROPORTION, SCORE, UNBOUNDED, MetricRange, auc_range

PATIENT_SD = 0.19  # Of a patient's difference between the arms.
RETRAINED_SHARE = 0.25  # The part of that variance that is drawn anew by every training.
TRAINING_SDS = (0, 0.03, 0.1)  # Of a pair of networks' difference, over all patients. Power is at the middle one.
AUC = auc_range(lambda results: results["truth"])


def mean(results, weights):
    return {"metric": weighted_mean(results["value"], weights * results["weight"])}


def area(results, weights):
    return {"metric": auc(results["truth"], results["value"], weights)}


@dataclass(frozen=True)
class Design:
    title: str
    sizes: tuple[int, ...]  # The patients in each fold.
    repeats: int = 1
    gain: float = 0.08
    fixed_folds: bool = False
    cases: int = 1  # The most that a patient has.
    kind: str = "mean"


EQUAL, SITES = (15,) * 5, (40, 20, 10, 4, 1)
DESIGNS = [
    Design("75 patients, 5 folds", EQUAL),
    Design("the same, 3 repeats", EQUAL, 3),
    Design("the same, 1 to 4 cases a patient", EQUAL, cases=4),
    Design("20 patients, 5 folds", (4,) * 5, gain=0.16),
    Design("sites of 40, 20, 10, 4 and 1", SITES, fixed_folds=True),
    Design("the same, 3 repeats", SITES, 3, fixed_folds=True),
    Design("sites of 60 and 15", (60, 15), fixed_folds=True),
    Design("the same, 5 repeats", (60, 15), 5, fixed_folds=True),
    Design("test set of 2, 3 repeats", (2,), 3, 0.3),
    Design("test set of 6", (6,), 1, 0.3),
    Design("test set of 6, 3 repeats", (6,), 3, 0.3),
    Design("test set of 20, 3 repeats", (20,), 3, 0.16),
    Design("AUC, 19 of 88 positive, 5 folds", (18, 18, 18, 17, 17), gain=0.1, kind="auc"),
    Design("sensitivity, 40 positives, 5 folds", (8,) * 5, gain=0.25, kind="proportion"),
]


def simulate(design, gain, training_sd, studies, random):
    """Yield each study's two arms. All studies' numbers are drawn at once, as studies × repeats × patients."""
    count, shape = sum(design.sizes), (studies, design.repeats, sum(design.sizes))
    folds = np.broadcast_to(np.repeat(np.arange(len(design.sizes)), design.sizes), shape)
    truth = np.zeros(count, bool)
    if design.kind == "auc":  # The folds are stratified.
        folds, truth = np.broadcast_to(np.arange(count) % len(design.sizes), shape), np.arange(count) < 19
    elif not design.fixed_folds:
        folds = random.permuted(folds, axis=2)

    def noise():
        lasting, anew = random.normal(size=(studies, 1, count)), random.normal(size=shape)
        return np.sqrt(1 - RETRAINED_SHARE) * lasting + np.sqrt(RETRAINED_SHARE) * anew

    def of_training(sd):
        return np.take_along_axis(random.normal(0, sd / np.sqrt(2), (*shape[:2], len(design.sizes))), folds, axis=2)

    ease = random.normal(size=(studies, 1, count))

    def arm(gain):
        if design.kind == "mean":
            return 0.5 + gain + 0.1 * ease + PATIENT_SD / np.sqrt(2) * noise() + of_training(training_sd)
        score = 0.8 * ease + 0.6 * noise()
        if design.kind == "proportion":
            return (ndtr(score) < 0.6 + gain + of_training(training_sd)).astype(float)
        # Each network also shifts all of its scores, which a pooled AUC feels.
        skill = np.sqrt(2) * ndtri(0.8 + gain) + 5 * of_training(training_sd)
        return score + truth * skill + 5 * of_training(training_sd)

    arms = arm(gain), arm(0)
    for study in range(studies):
        cases = random.integers(1, design.cases + 1, count)
        patients = np.repeat(np.arange(count), cases)
        known = {"truth": truth[patients], "weight": 1 / cases[patients]}
        own_folds = list(folds[study][:, patients])
        yield [
            Outcomes(patients, [known | {"value": values} for values in each[study][:, patients]], own_folds)
            for each in arms
        ]


def differences(design, gain, training_sd, studies, random):
    metrics, limits = {"mean": (mean, UNBOUNDED), "proportion": (mean, PROPORTION), "auc": (area, AUC)}[design.kind]
    for arms in simulate(design, gain, training_sd, studies, random):
        yield subtract(*arms, metrics, {"metric": limits})["metric"]


def rejections(samples, folds):
    """Say whether Locum's test rejects, and whether each of three simpler ones does."""
    test, by_fold = samples.test(), samples.by_fold
    pseudovalues = samples.value + (len(samples.members) - 1) * samples.influence.mean(axis=0)

    def t_test(values, inflation=0):
        error = values.std(ddof=1) * np.sqrt(1 / len(values) + inflation) if len(values) > 1 else np.inf
        return 2 * stdtr(len(values) - 1, -abs(values.mean()) / max(error, 1e-12)) < ALPHA

    corrected = t_test(by_fold, 1 / (folds - 1) if folds > 1 else 0)
    return abs(test.value) > test.half_width(), t_test(pseudovalues), t_test(by_fold), corrected


def print_tests(studies, random):
    sds = ", ".join(map(str, TRAINING_SDS))
    print(f"| study | false alarms at a training SD of {sds} | gain | power | coverage ", end="")
    print("| t over patients | t over folds | corrected t |\n" + "| --- " * 8 + "|")
    for design in DESIGNS:
        folds = len(design.sizes)
        alarms = 100 * np.array(
            [
                np.mean([rejections(each, folds) for each in differences(design, 0, sd, studies, random)], axis=0)
                for sd in TRAINING_SDS
            ]
        )
        gains = list(differences(design, design.gain, TRAINING_SDS[1], studies // 2, random))
        power = 100 * np.mean([np.multiply(rejections(each, folds), each.value > 0) for each in gains], axis=0)
        truth = np.mean([each.value for each in gains])
        covered = 100 * np.mean([low <= truth <= high for low, high in (each.test().interval() for each in gains)])
        own = ", ".join(f"{each:.1f}" for each in alarms[:, 0])
        rivals = [f"{alarms[:, at].max():.1f} / {power[at]:.0f}" for at in (1, 2, 3)]
        rivals[1:] = rivals[1:] if folds * design.repeats > 1 else ["", ""]
        print(f"| {design.title} | {own} | {design.gain} | {power[0]:.0f} | {covered:.1f} | {' | '.join(rivals)} |")


def print_advice(studies, random):
    """Follow the advice on --repeats: test the first repeat, and then as many as it asks for."""
    design = Design("", EQUAL, 20)
    for gain in (design.gain, 0):
        first, advised, settled = 0, 0, 0
        for arms in simulate(design, gain, TRAINING_SDS[1], studies, random):

            def test(repeats, arms=arms):
                cut = (Outcomes(arm.patients, arm.repeats[:repeats], arm.folds[:repeats]) for arm in arms)
                return subtract(*cut, mean, {"metric": UNBOUNDED})["metric"].test()

            one = test(1)
            first += abs(one.value) > one.half_width()
            if repeats := one.repeats_needed():
                advised, more = advised + 1, test(repeats)
                settled += abs(more.value) > more.half_width()
        print(
            f"Gain {gain}: shown at once in {first / studies:.1%}. Repeats were advised in {advised / studies:.1%}, and"
            f" settled {settled / max(advised, 1):.0%} of those. Shown in the end: {(first + settled) / studies:.1%}."
        )


@dataclass(frozen=True)
class Population:
    title: str
    limits: MetricRange
    truth: float
    draw: Callable  # From a generator and the shape studies × patients, to values of that shape, or with cases last.


def binormal(area, hidden=0.0):
    """Draw normal scores, of which a share of the positives' are no different from the negatives'."""

    def draw(random, shape):
        shows = positives(shape[1]) & (random.random(shape) >= hidden)
        return random.normal(size=shape) + np.sqrt(2) * ndtri(area) * shows

    return draw


def positives(count):
    return np.arange(count) < count // 4.6  # That is 19 of 88.


def clustered(random, shape):
    return random.random((*shape, 4)) < random.beta(1.8, 0.2, (*shape, 1))


POPULATIONS = [
    Population("proportion of 0.95", PROPORTION, 0.95, lambda random, shape: random.random(shape) < 0.95),
    Population("proportion of 0.7", PROPORTION, 0.7, lambda random, shape: random.random(shape) < 0.7),
    Population("proportion of 0.9, 4 similar cases a patient", PROPORTION, 0.9, clustered),
    Population("AUC of 0.8", AUC, 0.8, binormal(0.8)),
    Population("AUC of 0.97", AUC, 0.97, binormal(0.97)),
    Population("AUC of 0.99, but 0.5 for 10% of positives", AUC, 0.941, binormal(0.99, 0.1)),
    Population("Dice, beta(5, 2)", SCORE, 5 / 7, lambda random, shape: random.beta(5, 2, shape)),
    Population(
        "Dice of 0.9, but 0 in 5%",
        SCORE,
        0.855,
        lambda random, shape: random.beta(45, 5, shape) * (random.random(shape) > 0.05),
    ),
    Population("distance, log-normal(0, 1)", AMOUNT, np.exp(0.5), lambda random, shape: random.lognormal(size=shape)),
    Population("false positives, Poisson(0.2)", COUNT, 0.2, lambda random, shape: random.poisson(0.2, shape)),
    Population("normal mean", UNBOUNDED, 0, lambda random, shape: random.normal(size=shape)),
]
COHORTS = (10, 19, 88)


def print_coverage(studies, random):
    print("| metric | " + " | ".join(f"{count} patients" for count in COHORTS) + " |\n" + "| --- " * 4 + "|")
    for population in POPULATIONS:
        cells, metrics = [], area if population.limits is AUC else mean
        for count in COHORTS:
            drawn = population.draw(random, (studies, count)).reshape(studies, -1).astype(float)
            patients = np.repeat(np.arange(count), drawn.shape[1] // count)
            known = {"truth": positives(count)[patients], "weight": np.ones(len(patients))}
            outcomes = (Outcomes(patients, [known | {"value": values}], [0 * patients]) for values in drawn)
            figures = [estimate(each, metrics, {"metric": population.limits})["metric"] for each in outcomes]
            value, low, high = np.array([[each[key] for key in ("value", "low", "high")] for each in figures]).T
            covered = np.mean((low <= population.truth) & (population.truth <= high))
            ideal = 2 * stats.norm.isf(ALPHA / 2) * value.std()
            cells.append(f"{100 * covered:.1f} ({np.mean(high - low) / ideal:.1f} ×)")
        print(f"| {population.title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=3000, help="simulated studies for each figure")
    parts = {"tests": print_tests, "advice": print_advice, "coverage": print_coverage}
    parser.add_argument("--only", choices=parts)
    given = parser.parse_args()
    for name, part in parts.items():
        if given.only in (None, name):
            part(given.studies, np.random.default_rng(0))
            print(flush=True)


if __name__ == "__main__":
    main()
