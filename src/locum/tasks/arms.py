"""Stages, and the arms that chain them."""

import math
from collections.abc import Iterable, Sized
from dataclasses import dataclass

USUAL_STEPS = {False: (1000, 10_000), True: (5000, 50_000)}  # The least and the most, by whether there is a GPU.


@dataclass(frozen=True)
class Stage:
    """Trains some networks on some batches with some loss. Equal stages of different arms are trained once."""

    name: str
    kind: str  # Tells the task which lesson to build. Stages of a kind take the same time a step.
    stream: str  # Stages of a stream start from the same random weights and draw the same batches.
    cohorts: tuple[str, ...]  # All that it may read. An epoch is a pass over the first.
    epochs: float  # At 0, its network is used as it is built.
    batch: int
    start: "Stage | None" = None  # Whose weights it goes on from.
    teacher: "Stage | None" = None  # Whose frozen network it learns from.
    once: bool = False  # Trained once for all folds, without any patient who is scored.

    @property
    def needs(self) -> list["Stage"]:
        return [stage for stage in (self.start, self.teacher) if stage]


@dataclass(frozen=True)
class Arm:
    """A chain of stages, named by its last, and scored on the test patients of one cohort."""

    name: str
    description: str
    stage: Stage
    cohort: str
    by_default: bool = True
    variant_of: "Arm | None" = None  # The same networks and thresholds, given other scans. It comes with that arm.
    ablation_of: str | None = None  # The arm that it differs from in one idea, and so is compared with.


def usual_steps(wanted: float, *, has_gpu: bool) -> float:
    least, most = USUAL_STEPS[has_gpu]
    return min(max(wanted, least), most)


def as_epochs(steps: float, cases: Sized, batch: int) -> float:
    """A fold has fewer of the cases, and so takes fewer steps."""
    return steps / math.ceil(len(cases) / batch)


def in_order(stages: Iterable[Stage]) -> list[Stage]:
    """The stages and all that they need, each once and after what it needs."""
    return list(dict.fromkeys(each for stage in stages for each in (*in_order(stage.needs), stage)))
