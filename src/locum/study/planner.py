"""Fixes each stage's number of steps, from the settings, the data's size and a few timed steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from time import monotonic

import numpy as np
from torch import nn

from locum.errors import InputError
from locum.networks.arrays import as_function
from locum.progress import Progress
from locum.study.study import Study
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Tested

LEAST_STEPS = 20  # Fewer hardly move a network from where it began.
LONGEST_DEFAULT_SECONDS = 2 * 3600  # On a slow device, the default preset is shortened to this.
TIMING_SHARE = 0.025  # Of the budget. Short timings are noisy, and their error is the plan's.
TIMING_SECONDS = (0.5, 15.0)  # The least and the most for each kind of stage.
WARM_UP_STEPS = 2
STRETCHES = 7
REPORT_SECONDS = 3.0
TIMED_CASES = 8


@dataclass(frozen=True)
class Plan:
    steps: dict[Stage, int]
    step_seconds: dict[Stage, float]  # What a step counts for in the progress bar: 1 where nothing was timed.
    seconds: float | None  # The estimate for all that is still to do.


def make_plan(study: Study, started: float, progress: Progress) -> Plan:
    """`started` is when the command began, by the monotonic clock."""
    settings = study.settings
    if settings.steps:
        steps = {stage: settings.steps if stage.epochs else 0 for stage in study.stages}
        return Plan(steps, dict.fromkeys(study.stages, 1.0), None)

    usual = {stage: _usual_steps(study, stage) for stage in study.stages}
    step_seconds, fixed = _measure(study, progress)

    def seconds(steps: dict[Stage, int]) -> float:
        return fixed + sum(count * step_seconds[stage] * study.times_trained(stage) for stage, count in steps.items())

    def scaled(factor: float) -> dict[Stage, int]:
        return {stage: max(LEAST_STEPS, round(factor * count)) if count else 0 for stage, count in usual.items()}

    steps = scaled(1)
    if settings.minutes:
        spent, budget = monotonic() - started, 60 * settings.minutes
        if spent + seconds(scaled(0)) > budget:
            least = math.ceil(1.15 * (spent + seconds(scaled(0))) / 6) / 10  # With room for the next timing's noise.
            raise InputError(
                f"--minutes {settings.minutes:g} is too little to learn anything here. The least that would do is"
                f" --minutes {least:g}; or ask for fewer --folds or --arms."
            )
        steps = scaled(_largest(lambda factor: spent + seconds(scaled(factor)) <= budget))
    elif settings.preset == "default" and seconds(steps) > LONGEST_DEFAULT_SECONDS:
        steps = scaled(_largest(lambda factor: seconds(scaled(factor)) <= LONGEST_DEFAULT_SECONDS))
    return Plan(steps, step_seconds, seconds(steps))


def _usual_steps(study: Study, stage: Stage) -> float:
    cases = study.splits.training(stage, study.splits.all[0])[stage.cohorts[0]]
    return stage.epochs * math.ceil(len(cases) / stage.batch)


def _largest(fits: Callable[[float], bool]) -> float:
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _measure(study: Study, progress: Progress) -> tuple[dict[Stage, float], float]:
    """The seconds of each stage's step, and of everything that does not depend on the number of steps.

    The networks that are trained here are thrown away.
    """
    kinds: dict[str, Stage] = {}
    for stage in study.stages:
        kinds.setdefault(stage.kind, stage)
    share = TIMING_SHARE * 60 * (study.settings.minutes or 5) / len(kinds)
    allowed = min(max(share, TIMING_SECONDS[0]), TIMING_SECONDS[1])
    networks: dict[str, nn.Module] = {}
    per_step, to_begin = {}, {}
    progress.begin("Timing this machine", len(kinds))
    for kind, stage in kinds.items():
        began = monotonic()
        trained = {need: networks[need.kind] for need in stage.needs}
        networks[kind], steps = study.begin(stage, study.splits.all[0], 10**6, trained)
        to_begin[kind] = monotonic() - began
        per_step[kind] = _step_seconds(steps, allowed) if stage.epochs else 0.0
        progress.advance()
    fixed = sum(to_begin[stage.kind] * study.times_trained(stage) for stage in study.stages)
    return {stage: per_step[stage.kind] for stage in study.stages}, fixed + _scoring_seconds(study, networks)


def _step_seconds(steps: Iterator[float], allowed: float) -> float:
    """The median of a few stretches, so that a cold start or another program's burst of work does not set the plan."""
    list(islice(steps, WARM_UP_STEPS))
    times = [monotonic()]
    while times[-1] - times[0] <= allowed:
        next(steps)
        times.append(monotonic())
    stretches = np.array_split(np.diff(times), min(STRETCHES, len(times) - 1))
    return float(np.median([stretch.mean() for stretch in stretches]))


def _scoring_kind(arm: Arm) -> tuple[str, str]:
    """Arms that share this take the same time to score a case."""
    return arm.cohort, arm.stage.stream


def _scoring_seconds(study: Study, networks: dict[str, nn.Module]) -> float:
    if not study.splits.tests:
        return REPORT_SECONDS
    experiment, scorer = study.experiment, study.experiment.scorer
    per_case = {}
    for key, arm in {_scoring_kind(arm): arm for arm in study.arms}.items():
        cases, network = experiment.cohorts[arm.cohort], as_function(networks[arm.stage.kind])
        began = monotonic()
        experiment.outputs(arm, network, cases[:1])  # The first call also builds kernels.
        timed = cases[: TIMED_CASES if monotonic() - began < 1 else 1]
        began = monotonic()
        outputs = experiment.outputs(arm, network, timed)
        per_case[key] = (monotonic() - began) / len(timed)
    began = monotonic()
    experiment.illustrate(arm, Tested(cases[0], outputs[0], scorer.fit(cases, None), network))
    galleries = [experiment.gallery(len(cases), is_saved=number == 0) for number in range(len(study.arms))]
    pictures = sum(map(len, galleries)) * (monotonic() - began)
    scoring = sum(per_case[_scoring_kind(arm)] * len(experiment.cohorts[arm.cohort]) for arm in study.arms)
    return REPORT_SECONDS + pictures + scoring * study.settings.repeats
