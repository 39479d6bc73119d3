"""Fixes each stage's number of steps, from the settings, the data's size and a few timed steps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
from locum.training.processes import make_fabric

LEAST_STEPS = 20  # Fewer hardly move a network from where it began.
LONGEST_DEFAULT_SECONDS = 2 * 3600  # On a slow device, the default preset is shortened to this.
TIMING_SHARE = 0.025  # Of the budget. Short timings are noisy, and their error is the plan's.
TIMING_SECONDS = (0.5, 15.0)  # The least and the most for each kind of stage.
WARM_UP_STEPS = 2
STRETCHES = 7
REPORT_SECONDS = 3.0
TIMED_CASES = 8


@dataclass(frozen=True)
class Scale:
    """What timing decided. Arms that are added later get their steps from it too."""

    factor: float  # Of each stage's usual steps.
    step_seconds: dict[str, float]  # By kind of stage.
    fixed_seconds: float


@dataclass(frozen=True)
class Plan:
    scale: Scale
    steps: dict[Stage, int]
    step_seconds: dict[Stage, float]  # What a step counts for in the progress bar: 1 where nothing was timed.
    seconds: float | None  # The estimate for all of this job.


def scaled_plan(study: Study, scale: Scale) -> Plan:
    steps = _steps(study, {stage: _usual_steps(study, stage) for stage in study.stages}, scale.factor)
    if not all(stage.kind in scale.step_seconds for stage in steps):
        return Plan(scale, steps, dict.fromkeys(steps, 1.0), None)
    return Plan(scale, steps, {stage: scale.step_seconds[stage.kind] for stage in steps}, _seconds(study, steps, scale))


def make_plan(study: Study, started: float, progress: Progress) -> Plan:
    """`started` is when the command began, by the monotonic clock."""
    settings = study.settings
    if settings.steps:
        return scaled_plan(study, Scale(1, {}, 0))

    usual = {stage: _usual_steps(study, stage) for stage in study.stages}
    # Each process draws a whole batch, so several need fewer steps for as many passes.
    scale = Scale(1 / study.fabric.world_size, *_measure(study, progress))

    def seconds(factor: float) -> float:
        return _seconds(study, _steps(study, usual, factor), scale)

    if settings.minutes:
        spent, budget = monotonic() - started, 60 * settings.minutes
        if spent + seconds(0) > budget:
            least = math.ceil(1.15 * (spent + seconds(0)) / 6) / 10  # With room for the next timing's noise.
            raise InputError(
                f"--minutes {settings.minutes:g} is too little to learn anything here. The least that would do is"
                f" --minutes {least:g}; or ask for fewer --folds or --arms."
            )
        scale = replace(scale, factor=_largest(lambda factor: spent + seconds(factor) <= budget))
    elif settings.preset == "default" and seconds(scale.factor) > LONGEST_DEFAULT_SECONDS:
        scale = replace(scale, factor=_largest(lambda factor: seconds(factor) <= LONGEST_DEFAULT_SECONDS))
    return scaled_plan(study, scale)


def _steps(study: Study, usual: dict[Stage, float], factor: float) -> dict[Stage, int]:
    given = study.settings.steps
    return {stage: given or max(LEAST_STEPS, round(factor * count)) if count else 0 for stage, count in usual.items()}


def _seconds(study: Study, steps: dict[Stage, int], scale: Scale) -> float:
    each = (count * scale.step_seconds[stage.kind] * study.times_trained(stage) for stage, count in steps.items())
    return scale.fixed_seconds + sum(each)


def _usual_steps(study: Study, stage: Stage) -> float:
    cases = study.splits.training(stage, study.splits.all[0])[stage.cohorts[0]]
    return stage.epochs * math.ceil(len(cases) / stage.batch)


def _largest(fits: Callable[[float], bool]) -> float:
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _measure(study: Study, progress: Progress) -> tuple[dict[str, float], float]:
    """The seconds of each kind's step, and of everything that does not depend on the number of steps.

    The networks that are trained here are thrown away. Of several processes, the first times itself alone.
    """
    processes = study.fabric.world_size
    study = replace(study, fabric=make_fabric(study.settings.device, study.settings.precision, alone=True))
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
        training = study.begin(stage, study.splits.all[0], 10**6, trained)
        networks[kind], steps = training.lesson.result, iter(training)
        to_begin[kind] = monotonic() - began
        per_step[kind] = _step_seconds(steps, allowed) if stage.epochs else 0.0
        progress.advance()
    fixed = sum(to_begin[stage.kind] * study.times_trained(stage) for stage in study.stages)
    return per_step, fixed + _scoring_seconds(study, networks) / processes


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
    galleries = [experiment.gallery(len(cases), is_saved=number == 0) for number in range(len(study.arms))]
    began = monotonic()
    if any(galleries):
        experiment.illustrate(arm, Tested(cases[0], outputs[0], scorer.fit(cases, None), network))
    pictures = sum(map(len, galleries)) * (monotonic() - began)
    scoring = sum(per_case[_scoring_kind(arm)] * len(experiment.cohorts[arm.cohort]) for arm in study.arms)
    return REPORT_SECONDS + pictures + scoring * len(study.own_splits) / study.splits.folds
