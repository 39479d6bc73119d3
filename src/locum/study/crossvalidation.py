"""Trains every arm in every fold, and turns its out-of-fold predictions into results."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.cache import require_space
from locum.cohort.patients import Case
from locum.evidence.estimates import Outcomes, Results
from locum.preprocessing.plan import Section
from locum.progress import Progress
from locum.study.budget import Budget
from locum.study.outputs import read_outputs, score_arm
from locum.study.splits import Split
from locum.study.stages import Record, finish_stage, read_stage, stage_file
from locum.study.study import Study
from locum.tasks.stages import Arm, Stage

CHECKPOINT_SIZE = 5  # In networks: the weights, two moments, the best weights, and room to replace them.


@dataclass
class Trained:
    """Each arm's outputs for each repeat, and each stage's record for each split."""

    outputs: dict[tuple[Arm, int], dict[Case, Any]] = field(default_factory=lambda: defaultdict(dict))
    records: dict[Stage, list[Record]] = field(default_factory=lambda: defaultdict(list))


def train_arms(study: Study, budget: Budget, progress: Progress) -> None:
    """Train and score whatever this job's folds still lack in the run folder."""
    files = {stage_file(study, stage, split): stage for split in study.own_splits for stage in study.stages}
    left = [stage for path, stage in files.items() if not path.exists()]
    if len(left) < len(files):
        progress.say(f"Resuming: {len(files) - len(left)} of {len(files)} stages are finished, and are kept.")
    if left:
        sizes = {network: _size(network()) for network in {stage.network for stage in left}}
        needed = sum(sizes[stage.network] for stage in left) + CHECKPOINT_SIZE * max(sizes.values())
        require_space(study.work, needed, "The networks", "--out")
    progress.begin("Training", sum(budget.steps[stage] * budget.step_seconds[stage] for stage in left) or 1)
    for split in study.own_splits:
        for stage in study.stages:
            finish_stage(study, stage, split, budget, progress)
        for arm in study.arms:
            score_arm(study, arm, split)
    study.fabric.barrier()


def _size(network: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


def collect(study: Study) -> tuple[Trained, list[int]]:
    """Read what all jobs have stored, and list the folds that are not complete."""
    trained, unfinished = Trained(), set()
    for split in study.splits.all:
        stored = (read_stage(stage_file(study, stage, split)) for stage in study.stages)
        records = [each[1] for each in stored if each]
        is_trained = len(records) == len(study.stages)
        outputs = [read_outputs(study, arm, split) for arm in study.arms] if is_trained else [None]
        if None in outputs:
            unfinished.add(split.fold)
            continue
        for stage, record in zip(study.stages, records, strict=True):
            trained.records[stage].append(record)
        for arm, found in zip(study.arms, outputs, strict=True):
            trained.outputs[arm, split.repeat] |= found or {}
    return trained, sorted(unfinished)


def cross_fit(study: Study, arm: Arm, trained: Trained) -> Outcomes:
    """Give the arm's results in its cohort's order. Each fold gets an operating point from the other folds."""
    cases, scorer = study.cohorts[arm.cohort], study.scorer(arm)
    repeats: list[Results] = []
    folds = []
    for repeat in range(study.settings.repeats):
        outputs = trained.outputs[arm, repeat]
        fold = np.array([study.splits.fold(case, repeat) for case in cases])
        parts = []
        for tested in np.unique(fold):
            inside = list(compress(cases, fold == tested))
            point = fold_operating_point(study, arm, trained, Split(repeat, int(tested)))
            parts.append(scorer.results(inside, [outputs[case] for case in inside], point))
        back = np.argsort(np.argsort(fold, kind="stable"))
        repeats.append({name: np.concatenate([part[name] for part in parts])[back] for name in parts[0]})
        folds.append(fold)
    return Outcomes(np.array([study.splits.patients.of[case] for case in cases]), repeats, folds)


def fold_operating_point(study: Study, arm: Arm, trained: Trained, split: Split) -> Section | None:
    """Choose a fold's operating point on the other folds' predictions."""
    arm = arm.variant_of or arm
    others = [case for case in _tuning_cases(study, arm) if not study.splits.is_tested(case, split)]
    return study.scorer(arm).fit(others, [trained.outputs[arm, split.repeat][case] for case in others])


def final_operating_point(study: Study, arm: Arm, trained: Trained) -> Section | None:
    """Choose the saved model's operating point on all of its own networks' held-out predictions."""
    cases, outputs = _tuning_cases(study, arm), trained.outputs[arm, 0]
    cases = [case for case in cases if case in outputs] or cases
    return study.scorer(arm).fit(cases, [outputs[case] for case in cases] if outputs else None)


def _tuning_cases(study: Study, arm: Arm) -> list[Case]:
    return [case for case in study.cohorts[arm.cohort] if case not in study.experiment.data.withheld]
