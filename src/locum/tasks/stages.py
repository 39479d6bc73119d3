"""Stages, and the arms that chain them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from locum.cohort.cache import Cache
    from locum.cohort.patients import Case
    from locum.inference.sliding_window import Network
    from locum.tasks.contract import ModelConfig, Predictor
    from locum.training.config import Schedule
    from locum.training.loop import TrainSpec

STEP_LIMITS = {"cpu": (1000, 10_000), "gpu": (5000, 50_000)}


@dataclass(frozen=True)
class Stage:
    """Trains one network on some batches with some loss. Arms that have an equal stage share its result."""

    name: str  # It names the stage's files, and its entries in plan.json.
    label: str  # The progress bar shows this.
    seed_group: str  # The stages of a group start from the same random weights, and draw the same batches.
    cohorts: tuple[str, ...]  # The stage may read only these. An epoch is one pass over the first.
    schedule: Schedule
    network: Callable[[], nn.Module] = field(compare=False)  # Builds the network with its initial weights.
    train_spec: Callable[[StageContext], TrainSpec] = field(compare=False)
    methods: str = ""  # The stage's sentences in the report's methods paragraph.
    start: Stage | None = None  # The stage whose weights this one continues from.
    teacher: Stage | SavedNetwork | None = None
    once: bool = False  # If set, it is trained once for all folds, on patients who are never scored.


@dataclass(frozen=True, eq=False)
class SavedNetwork:
    """A network that was trained before this study, and is used unchanged."""

    network: Callable[[], nn.Module]


@dataclass(frozen=True)
class StageContext:
    """Everything that a stage may use. `cases` holds no patient of the test fold."""

    schedule: Schedule
    network: Any  # Newly built, under the stage's seed.
    cases: Mapping[str, Sequence[Case]]
    cache: Cache
    start: Any = None  # The trained networks of the stage's `start` and `teacher`.
    teacher: Any = None


def infer_row(predictor: Predictor, case: Case, networks: Sequence[Network]) -> Any:
    return predictor.infer(case.row, networks, predictor.reference_column)


@dataclass(frozen=True, eq=False)
class Arm:
    """A model that the study trains in each fold, and scores on one cohort's test patients."""

    name: str
    description: str
    stage: Stage | SavedNetwork | None  # The last stage of its chain, or None for a method that needs no network.
    cohort: str
    config: ModelConfig
    by_default: bool = True
    variant_of: Arm | None = None  # The arm whose networks and operating point it shares. They are chosen together.
    ablation_of: str | None = None  # The arm that it is compared with, if that is not the baseline.
    infer: Callable[[Predictor, Case, Sequence[Network]], Any] = infer_row  # Gives a test case to the predictor.


def default_epochs(wanted_steps: float, device: str, cases: Sized, batch_size: int) -> float:
    """Bring a number of steps within the device's limits, and convert it to passes over the cases."""
    fewest, most = STEP_LIMITS[device]
    return min(max(wanted_steps, fewest), most) / math.ceil(len(cases) / batch_size)


def in_order(stages: Iterable[Stage | SavedNetwork | None]) -> list[Stage]:
    """List the stages that must be trained to get these, each once and after those that it needs."""
    trained = (stage for stage in stages if isinstance(stage, Stage))
    return list(dict.fromkeys(each for stage in trained for each in (*in_order([stage.start, stage.teacher]), stage)))
