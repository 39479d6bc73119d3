"""What a task supplies. A task knows nothing of folds, devices, checkpoints or HTML.

A study calls `read_data`, `make_plan` and `experiment` in turn, and each gives a frozen record for the next.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from locum.errors import InputError
from locum.preprocessing.plan import Plan, Section
from locum.tasks.settings import flag

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from locum.cohort.cache import Cache, Recipe
    from locum.cohort.patients import Case
    from locum.cohort.table import LeftOut, Row
    from locum.errors import Problems
    from locum.evidence.estimates import Outcomes, Results
    from locum.evidence.intervals import MetricRange
    from locum.images.scan import Scan
    from locum.inference.sliding_window import Network
    from locum.preprocessing.fingerprint import Fingerprint
    from locum.preprocessing.planner import Planner
    from locum.progress import Progress
    from locum.tasks.settings import StudySettings
    from locum.tasks.stages import Arm

Cohorts = Mapping[str, Sequence["Case"]]
Json = dict[str, Any]


class ModelConfig(Section):
    """Everything that a saved model's prediction depends on, apart from its weights. It holds no id or path."""

    operating_point: Any = None  # A section of the thresholds that `Scorer.fit` chose, if the task has any.

    def for_table(self, table: Path, options: Mapping[str, Any]) -> Self:
        """Adapt the config to an external table's references, given the options of `evaluate` that describe masks."""
        if options:
            raise InputError(f"Only a segmentation model takes {flag(next(iter(options)))}. Leave it out.")
        return self


@dataclass(frozen=True)
class SavedModel:
    """The model that `--teacher-model` names."""

    config: Any
    arm: str
    weights: Path | None  # Its first network, if it has any.


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The cases of a study, sorted into the cohorts that its stages train on and its arms are scored on."""

    cohorts: Cohorts
    fingerprint: Fingerprint
    left_out: Sequence[LeftOut] = ()
    notes: Sequence[str] = ()
    summary: Sequence[str] = ()  # What was made of the labels. It is printed before training, and is among the notes.
    withheld: Collection[Case] = ()  # The cases that are scored, but whose references may not choose anything.
    # Besides its scans, these columns make a case what it is. A change in them is noticed by the cache and on resuming.
    mask_columns: Sequence[str | None] = ()
    file_columns: Sequence[str | None] = ()
    text_columns: Sequence[str | None] = ()
    has_test_set: bool = False  # If set, the scored cohort is tested as a whole, in place of folds.
    notice: str = ""  # What a reader must know before any figure.


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What one study trains and scores."""

    data: Dataset
    arms: Sequence[Arm]
    recipe: Callable[[Case], Recipe | None]  # Says how a case is preprocessed into the cache, if it is.
    methods: str = ""  # The sentences of the methods paragraph that hold for every arm.
    # With `--folds 1`, these cases are kept out of training, so the operating point can be chosen on them.
    validation_cases: Callable[[Cache], Sequence[Case]] = lambda cache: []

    @property
    def main_arm(self) -> Arm:
        return next((arm for arm in self.arms if arm.name == "baseline"), self.arms[0])


@dataclass(frozen=True)
class Chart:
    """The axes of a curve that is drawn once for each arm."""

    title: str
    x: str
    y: str
    caption: str
    diagonal: bool = False
    markers: bool = False


class Scorer(ABC):
    """Turns what `Predictor.assess` gave for each case into results and metrics."""

    metric_names: Mapping[str, str]  # More of the first is better. By default, arms are compared by it.
    metric_notes: str
    # The values that each metric can take. Without them, an interval cannot allow for a failure that no case showed.
    metric_ranges: Mapping[str, MetricRange] = {}
    # For each structure or class, its own key for each overall metric. The report gives these a table of their own.
    by_class: Mapping[str, Mapping[str, str]] = {}
    class_noun = "class"  # The heading of that table's first column.
    output_type: Any  # What `Predictor.assess` gives: an array, a number, or a list or dataclass of those.

    @property
    def main_metric(self) -> str:
        return next(iter(self.metric_names))

    def ranges(self) -> dict[str, MetricRange]:
        """Give `metric_ranges`, in which a class's metric has the overall metric's range unless it has its own."""
        known, pairs = self.metric_ranges, (pair for keys in self.by_class.values() for pair in keys.items())
        return {key: known[overall] for overall, key in pairs if overall in known} | dict(known)

    def fit(self, cases: Sequence[Case], outputs: Sequence[Any] | None) -> Section | None:
        """Choose the operating point on held-out outputs. With none, give a default for these training cases."""
        return None

    @abstractmethod
    def results(self, cases: Sequence[Case], outputs: Sequence[Any], operating_point: Any) -> Results:
        """Give named arrays with a row for each case. Those with one axis become columns of out_of_fold.csv."""

    @abstractmethod
    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        """Compute each metric once for each row of `weights` (resamples × cases), so that resampling is one call."""

    @abstractmethod
    def errors(self, results: Results) -> np.ndarray:
        """Say how wrong each case is, so that cases can be ranked."""

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        """Give the x and y values of each of the task's curves."""
        return {}

    def mask(self, output: Any, operating_point: Any) -> np.ndarray | None:
        """Give the mask that `predict` would write on the grid of the first scan that it reads, if the task has one."""
        return None

    def predicted_classes(self, results: Results) -> tuple[Sequence[str], np.ndarray, np.ndarray] | None:
        """Give the classes' names, and the numbers of each case's true and predicted class, for a confusion matrix."""
        return None

    def caption(self, result: Mapping[str, Any]) -> str:
        """Describe one case's result in a line, to go under its picture."""
        return ""

    def independent_tests(self, first: Results, second: Results) -> Mapping[str, float]:
        """Give further p-values for the main metric, of tests that need each patient to have one case."""
        return {}


@dataclass(frozen=True)
class DynamicAxis:
    """An axis of a network's input whose length may be any multiple of this."""

    multiple: int = 1


Shape = Sequence[int | DynamicAxis]


@dataclass(frozen=True, eq=False)
class Inference:
    """What the networks made of one row, before any threshold. Each task adds its own fields."""

    row: Row
    scans: Mapping[str, Scan]  # By column, as they were read.


@dataclass(frozen=True)
class Gallery:
    """Which cases cases.html pictures. `ranks` maps an arm's number of cases to ranks from the worst, with headings."""

    notes: str = ""
    ranks: Callable[[int], Mapping[int, str]] = lambda count: {}
    every_arm: bool = False  # Otherwise only the saved arm is pictured.
    legend: Sequence[tuple[str, Sequence[int]]] = ()  # Each name with its RGB colour.


class Predictor(ABC):
    """A model's pre- and post-processing, in NumPy around its networks. Both test folds and users' cases use it."""

    title: str
    reads: Sequence[str]  # The columns that every row must have.
    may_read: Sequence[str] = ()
    reference_column: str  # The column that held the labels or masks in training.
    writes: Sequence[str]  # Its columns in predictions.csv.
    extras: Sequence[str] = ()  # The further maps that it writes on request.
    input_shapes: Sequence[Shape] = ()  # The shape of each array that a network takes. An export needs them.
    tolerates_bf16 = False  # If set, `--precision auto` uses bf16 where that is fast.
    gallery = Gallery()

    @abstractmethod
    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> Any:
        """Read and preprocess a row, and run the networks. The `Inference` has the reference if its column is given."""

    @abstractmethod
    def to_cells(self, inference: Any, stem: Path | None, extras: Collection[str]) -> Json:
        """Give the case's cells of predictions.csv, with any `warning`. Any files are named from `stem`."""

    @abstractmethod
    def assess(self, inference: Any) -> Any:
        """Give what the scorer needs to know of an inference and its reference."""

    def has_reference(self, row: Row, column: str) -> bool:
        """Say whether a row of an external table can be scored."""
        return bool(row[column])

    def to_case(self, inference: Any, case: Case) -> Case:
        """Add the stratum, and any label, to a case of an external table."""
        return case

    def illustrate(self, inference: Any) -> np.ndarray:
        """Draw an RGB picture, from 0 to 1, of an inference and its reference. A predictor with a gallery needs it."""
        raise NotImplementedError


@dataclass(frozen=True)
class ExternalPredictions:
    """Another tool's predictions, with the cases of the finished run that `locum compare` scores them on."""

    path: Path
    options: Mapping[str, Any]  # As for `ModelConfig.for_table`.
    table: Path
    cases: Sequence[str]
    baseline: Outcomes  # Those of the run's main arm, on these cases.


@dataclass(frozen=True, kw_only=True)
class Task:
    """A record of the functions that make up a task. `Any` stands for the task's own subclass of the record named."""

    summary: str
    settings: type[StudySettings]
    read_data: Callable[[Any, SavedModel | None, Problems, Progress], Dataset]  # It raises all the problems together.
    make_plan: Callable[[Any, Any, Planner], Plan]  # From the settings and the dataset.
    experiment: Callable[[Any, Any, Any], Experiment]  # From the settings, the dataset and the plan.
    config: type[ModelConfig]
    network: Callable[[Any], nn.Module]  # From a config, without trained weights.
    predictor: Callable[[Any], Predictor]  # From a config.
    scorer: Callable[[Any, Sequence[Case]], Scorer]  # From a config, and the cases that will be scored.
    write_demo: Callable[[Path], tuple[Json, Path]] | None = None  # Gives a study's settings, and a table to predict.
    score_external: Callable[[Any, ExternalPredictions, Progress], list[Results]] | None = None  # For each repeat.
    helper: str = "teacher"  # The verdict's word for what the student has and the baseline lacks.
    ensembles: bool = True  # Whether the folds' networks can be averaged. If not, only the first fold's is saved.


def lazy(package: str, name: str) -> Callable[..., Any]:
    """Refer to `module.function` of a package, and import it at its first call. Help and exports load no PyTorch."""
    module, function = name.split(".")
    return lambda *arguments: getattr(import_module(f"{package}.{module}"), function)(*arguments)
