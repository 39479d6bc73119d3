"""Fixes each stage's number of steps, from the plan's epochs or from a budget of time and a few timed steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from time import monotonic

import numpy as np
from torch import nn

from locum.errors import InputError
from locum.networks.arrays import as_function
from locum.progress import Progress
from locum.study.study import Study
from locum.tasks.stages import SavedNetwork, Stage
from locum.training.hardware import to_device
from locum.training.processes import make_fabric

MIN_STEPS = 20  # Fewer hardly move a network from where it began.
NEARLY_ALL = 0.99
TIMING_SHARE = 0.025  # Of the budget. Short timings are noisy, and their error carries into the whole run.
TIMING_SECONDS = (0.5, 15.0)  # Each stage is timed for at least and at most this long.
WARM_UP_STEPS, TIMED_STRETCHES, TIMED_CASES = 2, 7, 8
REPORT_SECONDS = 3.0


@dataclass(frozen=True)
class Scale:
    """The result of timing the machine. Arms that are added later get their steps from it too."""

    factor: float  # Each stage's planned steps are multiplied by this.
    step_seconds: dict[str, float]  # By the stage's name.
    fixed_seconds: float


@dataclass(frozen=True)
class Budget:
    """Each stage's number of steps, and the time that they should take."""

    scale: Scale
    steps: dict[Stage, int]
    step_seconds: dict[Stage, float]  # A step's weight in the progress bar, which is 1 if nothing was timed.
    seconds: float | None  # The estimate for the whole job.


def scaled_budget(study: Study, scale: Scale) -> Budget:
    """Give each stage its planned steps times the scale's factor, unless `--steps` is given."""
    steps = {}
    for stage in study.stages:
        steps[stage] = study.settings.steps or max(MIN_STEPS, round(scale.factor * _planned_steps(study, stage)))
    if not scale.step_seconds or not all(stage.name in scale.step_seconds for stage in steps):
        return Budget(scale, steps, dict.fromkeys(steps, 1.0), None)
    each = {stage: scale.step_seconds[stage.name] for stage in steps}
    training = sum(count * each[stage] * study.times_trained(stage) for stage, count in steps.items())
    return Budget(scale, steps, each, scale.fixed_seconds + training)


def describe_cut(study: Study, budget: Budget) -> str:
    """Say by how much `--minutes` or `--steps` shortens the plan's schedule, if it does."""
    if not study.stages or not (study.settings.minutes or study.settings.steps):
        return ""
    planned = sum(_planned_steps(study, stage) for stage in study.stages) / study.fabric.world_size
    share, option = sum(budget.steps.values()) / planned, "--steps" if study.settings.steps else "--minutes"
    return f"{option} cut training to {100 * share:.2g}% of the planned steps." if share < NEARLY_ALL else ""


def _planned_steps(study: Study, stage: Stage) -> float:
    cases = study.splits.training(stage, study.splits.all[0])[stage.cohorts[0]]
    return stage.schedule.epochs * math.ceil(len(cases) / stage.schedule.batch_size)


def make_budget(study: Study, started: float, progress: Progress) -> Budget:
    """Time the machine and fit the steps to any `--minutes`, which count from the monotonic time `started`."""
    settings = study.settings
    if settings.steps or not study.stages:
        return scaled_budget(study, Scale(1, {}, 0))
    # Each process draws a whole batch, so several need fewer steps for as many epochs.
    scale = Scale(1 / study.fabric.world_size, *_measure(study, progress))

    def seconds(factor: float) -> float:
        return scaled_budget(study, replace(scale, factor=factor)).seconds or 0

    if settings.minutes:
        spent, allowed = monotonic() - started, 60 * settings.minutes
        if spent + seconds(0) > allowed:
            least = math.ceil(1.15 * (spent + seconds(0)) / 6) / 10  # This leaves room for the next timing's noise.
            raise InputError(
                f"--minutes {settings.minutes:g} is too little to learn anything here. The least that would do is"
                f" --minutes {least:g}; or ask for fewer --folds or --arms."
            )
        scale = replace(scale, factor=_largest(lambda factor: spent + seconds(factor) <= allowed))
    return scaled_budget(study, scale)


def _largest(fits: Callable[[float], bool]) -> float:
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _measure(study: Study, progress: Progress) -> tuple[dict[str, float], float]:
    """Time a step of each stage, and everything that does not depend on the steps. The networks are thrown away."""
    processes = study.fabric.world_size
    study = replace(study, fabric=make_fabric(study.settings.device, study.settings.precision, alone=True))
    allowed = float(np.clip(TIMING_SHARE * 60 * (study.settings.minutes or 5) / len(study.stages), *TIMING_SECONDS))
    sources = [*(arm.stage for arm in study.arms), *(stage.teacher for stage in study.stages)]
    networks: dict[Stage | SavedNetwork, nn.Module] = {
        each: to_device(each.network(), study.fabric.device) for each in set(sources) if isinstance(each, SavedNetwork)
    }
    per_step, fixed = {}, 0.0
    progress.begin("Timing this machine", len(study.stages))
    for stage in study.stages:
        began = monotonic()
        trainer = study.begin(stage, study.splits.all[0], 10**6, networks)
        fixed += (monotonic() - began) * study.times_trained(stage)
        networks[stage], per_step[stage.name] = trainer.spec.result, _step_seconds(iter(trainer), allowed)
        progress.advance()
    scoring = _scoring_seconds(study, networks) / processes if study.splits.tests else 0
    return per_step, fixed + REPORT_SECONDS + scoring


def _step_seconds(steps: Iterator[float], allowed: float) -> float:
    """Give the median over a few stretches of steps, so that a cold start or another program does not count."""
    list(islice(steps, WARM_UP_STEPS))
    times = [monotonic()]
    while times[-1] - times[0] <= allowed:
        next(steps)
        times.append(monotonic())
    stretches = np.array_split(np.diff(times), min(TIMED_STRETCHES, len(times) - 1))
    return float(np.median([stretch.mean() for stretch in stretches]))


def _scoring_seconds(study: Study, networks: Mapping[Stage | SavedNetwork, nn.Module]) -> float:
    """Estimate the time to score every arm, and to draw the pictures. Arms with one config are timed once."""
    per_case, total = dict[str, float](), 0.0
    for arm in study.arms:
        cases, predictor = study.cohorts[arm.cohort], study.task.predictor(arm.config)
        own = [as_function(networks[arm.stage])] if arm.stage else []
        if (key := arm.config.model_dump_json()) not in per_case:
            times = [monotonic()]
            while len(times) <= TIMED_CASES and (len(times) < 3 or times[-1] - times[0] < 1):
                predictor.assess(inference := arm.infer(predictor, cases[len(times) % len(cases)], own))
                times.append(monotonic())
            per_case[key] = float(np.diff(times)[1:].mean())  # The first call also builds kernels.
        total += per_case[key] * len(cases) * len(study.own_splits) / study.splits.folds
    began, pictures = monotonic(), len(predictor.gallery.ranks(len(cases)))
    if pictures:
        point = study.scorer(arm).fit(cases, None)
        inference = arm.infer(predictor, cases[0], own)
        study.task.predictor(arm.config.replace(operating_point=point)).illustrate(inference)
    return total + (monotonic() - began) * pictures * (len(study.arms) if predictor.gallery.every_arm else 1)
