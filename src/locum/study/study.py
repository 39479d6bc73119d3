"""A study: a task's arms, the folds and the hardware."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from lightning_fabric import Fabric
from torch import nn

from locum.errors import InputError, located, suggestion
from locum.study.splits import Split, Splits
from locum.tasks.arms import Arm, Stage, in_order
from locum.tasks.contract import Experiment
from locum.tasks.settings import StudySettings
from locum.training.loop import seed_from, take_steps


def choose_arms(available: Mapping[str, Arm], asked: Sequence[str]) -> list[Arm]:
    names = [name.lower() for name in asked]
    if unknown := [name for name in names if name not in (*available, "all")]:
        raise InputError(
            *(f"--arms: this study has no arm '{name}'. {suggestion(name, available)}" for name in unknown)
        )
    chosen = [arm for arm in available.values() if ("all" in names or arm.name in names if names else arm.by_default)]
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

    def times_trained(self, stage: Stage) -> int:
        return 1 if stage.once else len(self.splits.all)

    def begin(
        self, stage: Stage, split: Split, steps: int, trained: Mapping[Stage, nn.Module]
    ) -> tuple[nn.Module, Iterator[float]]:
        """The stage's network, and the steps that train it as they are taken."""
        seed = seed_from(self.settings.seed, stage.stream, split.repeat, split.fold)
        torch.manual_seed(seed)
        lesson = self.experiment.lesson(stage, self.splits.training(stage, split), trained)

        def losses() -> Iterator[float]:
            with located(f"Stage '{stage.name}', fold {split.fold + 1}"):
                yield from take_steps(lesson, steps, seed, self.fabric)

        return lesson.result.to(self.fabric.device), losses()
