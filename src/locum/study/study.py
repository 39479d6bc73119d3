"""A study: a task's plan and arms, with the folds, the cache and the hardware."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning_fabric import Fabric
from torch import nn

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.errors import InputError, suggestion
from locum.preprocessing.plan import Plan
from locum.preprocessing.planner import Planner
from locum.study.splits import Split, Splits
from locum.tasks.contract import Cohorts, Experiment, Scorer, Task
from locum.tasks.settings import StudySettings
from locum.tasks.stages import Arm, SavedNetwork, Stage, StageContext, in_order
from locum.training.loop import Trainer, seed_from

WORK = "stages"


def choose_arms(arms: Sequence[Arm], asked: Sequence[str], earlier: Collection[str] = ()) -> list[Arm]:
    """Choose the arms to train. A run keeps its `earlier` arms, so that its report never loses one."""
    names, known = [name.lower() for name in asked], [arm.name for arm in arms]
    if unknown := [name for name in names if name not in (*known, "all")]:
        raise InputError(*(f"--arms: this study has no arm '{name}'. {suggestion(name, known)}" for name in unknown))
    chosen = [arm for arm in arms if ("all" in names or arm.name in names if names else arm.by_default)]
    families = {arm.variant_of or arm for arm in arms if arm in chosen or arm.name in earlier}
    return [arm for arm in arms if (arm.variant_of or arm) in families]


@dataclass(frozen=True)
class Study:
    """Everything that is fixed before training starts."""

    task_name: str
    task: Task
    settings: StudySettings
    plan: Plan
    planner: Planner  # It holds the reason for each choice of the plan.
    experiment: Experiment
    arms: list[Arm]  # Those of the experiment's arms that this run trains.
    splits: Splits
    cache: Cache
    fabric: Fabric

    @property
    def cohorts(self) -> Cohorts:
        return self.experiment.data.cohorts

    @property
    def stages(self) -> list[Stage]:
        return in_order(arm.stage for arm in self.arms)

    @property
    def work(self) -> Path:
        """Give the folder of the finished stages and their outputs."""
        return self.settings.out / WORK

    @property
    def own_splits(self) -> list[Split]:
        """List the splits that this job trains."""
        return [split for split in self.splits.all if self.settings.fold in (None, split.fold)]

    def scorer(self, arm: Arm | None = None) -> Scorer:
        """Give an arm's scorer, or that of the main arm. All of a study's scorers have the same metrics."""
        arm = arm or self.experiment.main_arm
        return self.task.scorer(arm.config, self.cohorts[arm.cohort])

    def test_cases(self, arm: Arm, split: Split) -> Sequence[Case]:
        """List the cases that an arm is run on after training: the test fold or, with none, the validation cases."""
        splits = self.splits
        return splits.test(arm.cohort, split) if splits.tests else self.experiment.validation_cases(self.cache)

    def saved_networks(self, arm: Arm) -> int:
        """Count the networks that a model of this arm holds."""
        return 0 if arm.stage is None else self.splits.folds if self.task.ensembles else 1

    def times_trained(self, stage: Stage) -> int:
        return 1 if stage.once else len(self.own_splits)

    def begin(
        self, stage: Stage, split: Split, steps: int, trained: Mapping[Stage | SavedNetwork, nn.Module]
    ) -> Trainer:
        """Seed a stage, and set it up with the cases that it may see and the `trained` networks that it needs."""
        start, teacher = (need and trained[need] for need in (stage.start, stage.teacher))
        split = self.splits.all[0] if stage.once else split
        torch.manual_seed(seed := seed_from(self.settings.seed, stage.seed_group, split.repeat, split.fold))
        cases = self.splits.training(stage, split)
        context = StageContext(stage.schedule, stage.network(), cases, self.cache, start, teacher)
        return Trainer(stage.train_spec(context), steps, seed, self.fabric)
