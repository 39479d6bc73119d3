"""A study: a task's arms, the folds and the hardware."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning_fabric import Fabric
from torch import nn

from locum.errors import InputError, suggestion
from locum.study.splits import Split, Splits
from locum.tasks.arms import Arm, Stage, in_order
from locum.tasks.contract import Experiment
from locum.tasks.settings import StudySettings
from locum.training.loop import Trainer, seed_from

WORK = "stages"


def choose_arms(available: Mapping[str, Arm], asked: Sequence[str], earlier: Collection[str] = ()) -> list[Arm]:
    """A run keeps its `earlier` arms, so that its report never loses one."""
    names = [name.lower() for name in asked]
    if unknown := [name for name in names if name not in (*available, "all")]:
        raise InputError(
            *(f"--arms: this study has no arm '{name}'. {suggestion(name, available)}" for name in unknown)
        )
    chosen = [arm for arm in available.values() if ("all" in names or arm.name in names if names else arm.by_default)]
    chosen += [available[name] for name in earlier if name in available]
    families = {arm.variant_of or arm for arm in chosen}
    return [arm for arm in available.values() if (arm.variant_of or arm) in families]


@dataclass(frozen=True)
class Study:
    task: str
    settings: StudySettings
    experiment: Experiment
    arms: list[Arm]
    splits: Splits
    fabric: Fabric

    @property
    def stages(self) -> list[Stage]:
        return in_order(arm.stage for arm in self.arms)

    @property
    def saved_networks(self) -> int:
        return self.splits.folds if self.experiment.ensembles else 1

    @property
    def work(self) -> Path:
        """Where finished stages and their outputs are kept."""
        return self.settings.out / WORK

    @property
    def own_splits(self) -> list[Split]:
        """Those that this job trains."""
        return [split for split in self.splits.all if self.settings.fold in (None, split.fold)]

    def times_trained(self, stage: Stage) -> int:
        return 1 if stage.once else len(self.own_splits)

    def begin(self, stage: Stage, split: Split, steps: int, trained: Mapping[Stage, nn.Module]) -> Trainer:
        split = self.splits.all[0] if stage.once else split
        seed = seed_from(self.settings.seed, stage.stream, split.repeat, split.fold)
        torch.manual_seed(seed)
        lesson = self.experiment.lesson(stage, self.splits.training(stage, split), trained)
        return Trainer(lesson, steps, seed, self.fabric)
