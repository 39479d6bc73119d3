"""Trains every arm in every fold, and turns what they say of test patients into results."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.cache import require_space
from locum.cohort.patients import Case
from locum.evidence.estimates import Outcomes, Results
from locum.progress import Progress
from locum.study.outputs import read_outputs, score_arm
from locum.study.planner import Plan
from locum.study.splits import Split
from locum.study.stages import Record, finish_stage, read_stage, stage_file
from locum.study.study import Study
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Json

CHECKPOINT_SIZE = 5  # In networks: the weights, two moments, the best weights, and room to replace them.


@dataclass
class Trained:
    outputs: dict[tuple[Arm, int], dict[Case, Any]] = field(default_factory=lambda: defaultdict(dict))  # By repeat.
    records: dict[Stage, list[Record]] = field(default_factory=lambda: defaultdict(list))


def train_arms(study: Study, plan: Plan, progress: Progress) -> None:
    """Trains and scores whatever of this job's folds is not yet in the run folder."""
    files = {stage_file(study, stage, split): stage for split in study.own_splits for stage in study.stages}
    left = [stage for path, stage in files.items() if not path.exists()]
    if len(left) < len(files):
        progress.say(f"Resuming: {len(files) - len(left)} of {len(files)} stages are finished, and are kept.")
    if left:
        kinds = {stage.kind: stage for stage in left}
        sizes = {kind: _size(study.experiment.network(stage)) for kind, stage in kinds.items()}
        needed = sum(sizes[stage.kind] for stage in left) + CHECKPOINT_SIZE * max(sizes.values())
        require_space(study.work, needed, "The networks", "--out")
    progress.begin("Training", sum(plan.steps[stage] * plan.step_seconds[stage] for stage in left) or 1)
    for split in study.own_splits:
        for stage in study.stages:
            finish_stage(study, stage, split, plan, progress)
        for arm in study.arms:
            score_arm(study, arm, split)
    study.fabric.barrier()


def _size(network: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


def collect(study: Study) -> tuple[Trained, list[int]]:
    """What all jobs have stored, and the folds that are not complete."""
    trained, unfinished = Trained(), set()
    for split in study.splits.all:
        stored = (read_stage(stage_file(study, stage, split)) for stage in study.stages)
        records = [each[1] for each in stored if each]
        outputs = (
            [read_outputs(study, arm, split) for arm in study.arms] if len(records) == len(study.stages) else [None]
        )
        if None in outputs:
            unfinished.add(split.fold)
            continue
        for stage, record in zip(study.stages, records, strict=True):
            trained.records[stage].append(record)
        for arm, found in zip(study.arms, outputs, strict=True):
            trained.outputs[arm, split.repeat] |= found or {}
    return trained, sorted(unfinished)


def cross_fit(study: Study, arm: Arm, trained: Trained) -> Outcomes:
    """The arm's results in its cohort's order. Each fold is judged by thresholds chosen on the other folds."""
    cases, scorer = study.experiment.cohorts[arm.cohort], study.experiment.scorer
    repeats: list[Results] = []
    folds = []
    for repeat in range(study.settings.repeats):
        outputs = trained.outputs[arm, repeat]
        fold = np.array([study.splits.fold(case, repeat) for case in cases])
        parts = []
        for tested in np.unique(fold):
            inside = list(compress(cases, fold == tested))
            decision = fold_decision(study, arm, trained, Split(repeat, int(tested)))
            parts.append(scorer.results(inside, [outputs[case] for case in inside], decision))
        back = np.argsort(np.argsort(fold, kind="stable"))
        repeats.append({name: np.concatenate([part[name] for part in parts])[back] for name in parts[0]})
        folds.append(fold)
    return Outcomes(np.array([study.splits.patients.of[case] for case in cases]), repeats, folds)


def fold_decision(study: Study, arm: Arm, trained: Trained, split: Split) -> Json:
    arm = arm.variant_of or arm
    others = [case for case in study.experiment.cohorts[arm.cohort] if not study.splits.is_tested(case, split)]
    return study.experiment.scorer.fit(others, [trained.outputs[arm, split.repeat][case] for case in others])


def final_decision(study: Study, arm: Arm, trained: Trained) -> Json:
    """The saved model's thresholds, from what its own networks made of cases that they never saw."""
    cases, outputs = study.experiment.cohorts[arm.cohort], trained.outputs[arm, 0]
    cases = [case for case in cases if case in outputs] or cases
    return study.experiment.scorer.fit(cases, [outputs[case] for case in cases] if outputs else None)
