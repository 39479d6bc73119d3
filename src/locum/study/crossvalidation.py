"""Trains every arm in every fold, and turns what they say of test patients into results."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.patients import Case
from locum.evidence.estimates import Outcomes, Results
from locum.model.manifest import network_file
from locum.networks.arrays import as_function
from locum.progress import Progress
from locum.study.planner import Plan
from locum.study.splits import Split
from locum.study.study import Study
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Json
from locum.training.weights import save_weights


@dataclass
class Trained:
    outputs: dict[tuple[Arm, int], dict[Case, Any]] = field(default_factory=lambda: defaultdict(dict))  # By repeat.
    losses: dict[Stage, list[list[float]]] = field(default_factory=lambda: defaultdict(list))


def train_arms(study: Study, plan: Plan, keep: dict[Arm, Path], progress: Progress) -> Trained:
    """`keep` names a folder for each arm that may become the model. It gets the networks of the first repeat."""
    result = Trained()
    networks: dict[Stage, nn.Module] = {}
    work = sum(plan.steps[stage] * plan.step_seconds[stage] * study.times_trained(stage) for stage in study.stages)
    progress.begin("Training", work)
    for number, split in enumerate(study.splits.all, 1):
        networks = {stage: network for stage, network in networks.items() if stage.once}
        for stage in study.stages:
            if stage in networks:
                continue
            is_once = study.times_trained(stage) == 1
            label = stage.name if is_once else f"Fold {number}/{len(study.splits.all)}: {stage.name}"
            networks[stage], steps = study.begin(stage, split, plan.steps[stage], networks)
            result.losses[stage].append([])
            for loss in steps:
                result.losses[stage][-1].append(loss)
                progress.advance(plan.step_seconds[stage], label)
            networks[stage].zero_grad()
        for arm in study.arms:
            cases = study.splits.test(arm.cohort, split) if study.splits.tests else study.experiment.validation_cases()
            outputs = study.experiment.outputs(arm, as_function(networks[arm.stage]), cases)
            result.outputs[arm, split.repeat].update(zip(cases, outputs, strict=True))
            if arm in keep and number <= study.saved_networks:
                save_weights(networks[arm.stage], network_file(keep[arm], split.fold))
    return result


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
