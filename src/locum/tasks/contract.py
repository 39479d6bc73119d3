"""What a task supplies. It knows nothing of folds, devices, checkpoints or HTML."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from locum.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from locum.cohort.cache import Cache
    from locum.cohort.patients import Case
    from locum.cohort.table import LeftOut, Row
    from locum.errors import Problems
    from locum.evidence.estimates import Results
    from locum.images.scan import Scan
    from locum.progress import Progress
    from locum.tasks.arms import Arm, Stage
    from locum.tasks.settings import StudySettings
    from locum.training.loop import TrainSpec

Network = Callable[..., Sequence["np.ndarray"]]
Cohorts = Mapping[str, Sequence["Case"]]
Json = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    """The axes of a curve that is drawn once for each arm."""

    title: str
    x: str
    y: str
    caption: str
    diagonal: bool = False
    markers: bool = False


@dataclass(frozen=True)
class Tested:
    """What an arm made of a case that it never saw."""

    case: Case
    output: Any
    decision: Json
    network: Network | None  # Only the saved model's networks are kept.


@dataclass(frozen=True)
class Columns:
    """What a task reads of a row besides its scans. A change in any makes it another case."""

    masks: Sequence[str | None] = ()
    files: Sequence[str | None] = ()
    cells: Sequence[str | None] = ()


class Scorer(ABC):
    """Turns networks' outputs into results and figures, in NumPy."""

    metric_names: Mapping[str, str]  # The first is the main metric, of which more is better.
    metric_notes: str
    strata: Sequence[str] = ("cases",)  # The name of each `Case.stratum`.
    strata_are_labels = False  # If so, every fold needs each, and they must not be guessable without the anatomy.

    @property
    def main_metric(self) -> str:
        return next(iter(self.metric_names))

    def fit(self, cases: Sequence[Case], outputs: Sequence[Any] | None) -> Json:
        """Chooses thresholds and the like on held-out outputs. With None, gives defaults for these training cases."""
        return {}

    @abstractmethod
    def results(self, cases: Sequence[Case], outputs: Sequence[Any], decision: Json) -> Results:
        """Under a decision from `fit`. Columns with one value for each case go in out_of_fold.csv."""

    @abstractmethod
    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        """Every metric, for each row of weights."""

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        return {}

    @abstractmethod
    def errors(self, results: Results) -> np.ndarray:
        """How wrong each case is."""

    def caption(self, result: Mapping[str, Any]) -> str:
        """One case's result in a line, under its picture."""
        return ""

    def independent_tests(self, first: Results, second: Results) -> Mapping[str, float]:
        """Further p-values for the main metric, which hold only where each patient has one case."""
        return {}


class Experiment(ABC):
    """A task bound to one study's settings and data."""

    title: str
    helper = "teacher"  # What the student has and the baseline lacks.
    has_test_set = False  # If so, the scored cohort is tested whole, in place of folds.
    ensembles = True  # Whether the folds' networks can be averaged. If not, the first fold's is saved.
    notice = ""  # What a reader must know before any figure.
    also_reads = Columns()
    output_type: type  # Of `outputs`: an array, a number, or a dataclass of such.
    picture_notes = ""
    cohorts: Cohorts
    left_out: list[LeftOut]
    notes: list[str]
    arms: Mapping[str, Arm]
    scorer: Scorer

    @property
    def main_cohort(self) -> str:
        return self.arms.get("baseline", next(iter(self.arms.values()))).cohort

    @abstractmethod
    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        """Fetches the weights and fills the cache that these stages need."""

    @abstractmethod
    def network(self, stage: Stage) -> nn.Module:
        """The stage's result, before any training."""

    @abstractmethod
    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        """`training` holds only cases that the stage may see, and `trained` the networks of the stages it needs."""

    def validation_cases(self) -> Sequence[Case]:
        """Those that a study with one fold keeps out of training, and so can set its thresholds on."""
        return []

    @abstractmethod
    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        """What the scorer needs of each case."""

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        """Which of an arm's cases to picture, by rank from the worst, each with a word on why."""
        return {}

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        """An RGB picture, from 0 to 1. A task with a gallery needs it."""
        raise NotImplementedError

    @abstractmethod
    def describe_model(self, arm: Arm, decision: Json) -> Json:
        """All that `Task.predictor` and `Task.network` need. It holds no id or path."""

    def choices(self, stages: Sequence[Stage]) -> Json:
        """What the preset and the data decided, for the plan."""
        return {}

    @abstractmethod
    def methods(self, stages: Sequence[Stage]) -> str:
        """The task's part of the methods paragraph."""


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of a network's input that may have any multiple of this length."""

    multiple: int = 1


Shape = Sequence[int | DynamicAxis]


@dataclass(frozen=True)
class Prediction:
    cells: Json  # Of predictions.csv, with files as `Path`s.
    scans: Mapping[str, Scan]  # As they were read, by column.
    warnings: Sequence[str] = ()


class Predictor(ABC):
    """A saved model's pre- and post-processing, in NumPy around its networks."""

    title: str
    reads: Sequence[str]
    may_read: Sequence[str] = ()
    extras: Sequence[str] = ()  # Further maps that it writes if asked.
    writes: Sequence[str]
    answers: str  # The column that held the right answers in training.
    scorer: Scorer
    decision: Json
    input_shapes: Sequence[Shape] = ()  # Of each array that a network is given. Without them it cannot be exported.
    tolerates_bf16 = False  # If so, `auto` precision uses it where it is fast.

    @abstractmethod
    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        """Any files are named from `stem`."""

    def has_answer(self, row: Row, answers: str) -> bool:
        return bool(row[answers])

    @abstractmethod
    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        """The case, with its answer from that column, and the output that the scorer needs."""


class Task(ABC):
    """Imports its parts only when asked for them: the command line loads every task to list its options."""

    summary: str
    settings: type[StudySettings]

    @abstractmethod
    def experiment(self, settings: Any, problems: Problems, progress: Progress) -> Experiment:
        """Reads and checks every table and scan, and raises these problems together with its own."""

    @abstractmethod
    def predictor(self, description: Json) -> Predictor: ...

    @abstractmethod
    def network(self, description: Json) -> nn.Module:
        """A saved model's network, without its weights."""

    def write_demo(self, folder: Path) -> tuple[Json, Path]:
        """Writes phantoms. Gives the settings of a short study on them, and a table of new cases to predict."""
        raise InputError("This task has no demo. Choose segment, classify, anomaly or match.")
