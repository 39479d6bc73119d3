"""Everything that a task of your own needs, in one module.

`supervised_task` makes a task that predicts one number from a case's scans. For anything else, fill in a `Task`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Recipe
from locum.cohort.patients import Case, Stratum
from locum.cohort.table import Row, parse_number, read_table
from locum.errors import Problems, error_location, quoted_list
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.estimates import Results
from locum.evidence.intervals import MetricRange
from locum.images.scan import Scan
from locum.inference.sliding_window import Network
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.plan import Plan, Preprocessing, Section, choice
from locum.preprocessing.planner import Choice, Planner, because
from locum.preprocessing.resampling import preprocess
from locum.preprocessing.rules import plan_fixed_shape, plan_inputs
from locum.progress import Progress
from locum.tasks.contract import Dataset, DynamicAxis, Experiment, Inference, Json, ModelConfig, Predictor, Scorer, Task
from locum.tasks.settings import StudySettings, option
from locum.tasks.stages import Arm, Stage, StageContext
from locum.tasks.tables import read_complete_rows
from locum.training.config import Schedule
from locum.training.loop import Loss, OptimizerSpec, TrainSpec

# fmt: off
__all__ = [
    "SCANS", "Arm", "Case", "Choice", "Columns", "Dataset", "DynamicAxis", "Experiment", "Inference", "LabelSettings",
    "MetricRange", "ModelConfig", "OptimizerSpec", "Plan", "Predictor", "Preprocessing", "Recipe", "Schedule", "Scorer",
    "Section", "Stage", "Stratum", "StudySettings", "Task", "TrainSpec", "choice", "load_as_planned", "option",
    "parse_number", "plan_fixed_shape", "plan_inputs", "preprocess", "read_complete_rows", "read_table", "safe_divide",
    "supervised_task", "weighted_mean",
]
# fmt: on
Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class LabelSettings(StudySettings):
    """The settings of a `supervised_task`. Subclass it to add options."""

    label: str = option("label", "COLUMN", "The column of the values to predict.", "Data")


class _Plan(Plan):
    preprocessing: Preprocessing
    schedule: Schedule


class _Config(ModelConfig):
    label: str
    preprocessing: Preprocessing


@dataclass(frozen=True, eq=False)
class _Value(Inference):
    predicted: float
    truth: float


def supervised_task(
    summary: str,
    *,
    network: Callable[[Preprocessing], nn.Module],
    loss: Loss,
    metrics: Mapping[str, tuple[str, Metric]],
    shape: tuple[int, int, int],
    schedule: Schedule,
    parse: Callable[[str], float] = parse_number,
    settings: type[LabelSettings] = LabelSettings,
) -> Task:
    """Make a task that predicts one number for each case. Its one arm is called `baseline`.

    Args:
        summary: The line that `--help` shows.
        network: Builds the network from the plan's preprocessing, whose `channels` and `fixed_shape` it must take. It
            maps batch × channels × slices × rows × columns to a list that holds a tensor of batch × 1.
        loss: Takes the network, a batch of `scans` and `targets` (batch × 1), and the share of training that is done.
        metrics: Each metric's key, with its title and its function. That takes the truth and the predictions (cases)
            and weights (resamples × cases), and gives a value for each resample. More of the first metric is better.
        shape: The slices, rows and columns that scans are resampled to.
        schedule: The default epochs, batch size and learning rate.
        parse: Converts a cell of the label column to a number, or raises `locum.InputError`.
    """

    def target(row: Row, column: str) -> float:
        with error_location(row.place(column)):
            return parse(row[column])

    def read_data(given: LabelSettings, saved: object, problems: Problems, progress: Progress) -> Dataset:
        table = read_table(given.table, problems)
        problems.add(*table.missing(given.subgroups))
        read = read_complete_rows("the cases", table, Columns(tuple(given.inputs)), [given.label], problems, progress)
        for row in read.rows if table.has(given.label) else ():
            with problems.collecting():
                target(row, given.label)
        problems.raise_any()
        cohorts = {"all": [Case(row, each.signatures) for row, each in read.fingerprint.cases.items()]}
        texts = [given.label]
        return Dataset(cohorts=cohorts, fingerprint=read.fingerprint, left_out=read.left_out, text_columns=texts)

    def make_plan(given: LabelSettings, data: Dataset, planner: Planner) -> _Plan:
        own, why = planner["preprocessing"], "The task sets this."
        inputs = plan_inputs(own, data.fingerprint, given.inputs, "zscore")
        preprocessing = plan_fixed_shape(own, data.fingerprint, inputs, shape[:2], shape=Choice(shape, why))
        choices = because(why, **dict(schedule))
        choices["learning_rate"] = planner.option("learning_rate") or choices["learning_rate"]
        planned = planner["schedule"].build(Schedule, **choices)
        return planner.build(_Plan, preprocessing=preprocessing, schedule=planned)

    def experiment(given: LabelSettings, data: Dataset, plan: _Plan) -> Experiment:
        def train_spec(context: StageContext) -> TrainSpec:
            def draw(random: np.random.Generator) -> dict[str, np.ndarray]:
                cases = [
                    context.cases["all"][at]
                    for at in random.integers(len(context.cases["all"]), size=plan.schedule.batch_size)
                ]
                targets = np.array([[target(case.row, given.label)] for case in cases], np.float32)
                return {"scans": np.array([context.cache[case] for case in cases], np.float32), "targets": targets}

            return TrainSpec(draw, dict, [OptimizerSpec(context.network, loss, plan.schedule)], context.network)

        config = _Config(label=given.label, preprocessing=plan.preprocessing)
        stage = Stage("fit", "network", "fit", ("all",), plan.schedule, lambda: network(plan.preprocessing), train_spec)
        recipe = Recipe.of("supervised", lambda row, how: {SCANS: _load(row, how)[1]}, plan.preprocessing)
        return Experiment(data=data, arms=[Arm("baseline", summary, stage, "all", config)], recipe=lambda case: recipe)

    class ValuePredictor(Predictor):
        writes = ("predicted",)

        def __init__(self, config: _Config) -> None:
            self._plan, self.reference_column = config.preprocessing, config.label
            self.reads = config.preprocessing.columns
            self.title = f"Predicting '{config.label}' from {quoted_list(self.reads)}"
            self.input_shapes = [(DynamicAxis(), len(self._plan.channels), *self._plan.fixed_shape)]

        def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> _Value:
            scans, preprocessed = _load(row, self._plan)
            predicted = float(np.mean([each(preprocessed[None])[0] for each in networks]))
            return _Value(row, scans, predicted, target(row, reference_column) if reference_column else np.nan)

        def to_cells(self, inference: _Value, stem: Path | None, extras: Collection[str]) -> Json:
            return {"predicted": inference.predicted}

        def assess(self, inference: _Value) -> list[float]:
            return [inference.predicted, inference.truth]

    class ValueScorer(Scorer):
        output_type, metric_notes = list[float], ""

        def __init__(self, config: _Config, cases: Sequence[Case]) -> None:
            self.metric_names = {key: title for key, (title, _) in metrics.items()}

        def results(self, cases: Sequence[Case], outputs: Sequence[list[float]], operating_point: None) -> Results:
            return dict(zip(("predicted", "truth"), np.array(outputs).T, strict=True))

        def metrics(self, results: Results, weights: np.ndarray) -> dict[str, np.ndarray]:
            truth, predicted = results["truth"], results["predicted"]
            return {key: metric(truth, predicted, weights) for key, (_, metric) in metrics.items()}

        def errors(self, results: Results) -> np.ndarray:
            return np.abs(results["predicted"] - results["truth"])

    return Task(
        summary=summary,
        settings=settings,
        read_data=read_data,
        make_plan=make_plan,
        experiment=experiment,
        config=_Config,
        network=lambda config: network(config.preprocessing),
        predictor=ValuePredictor,
        scorer=ValueScorer,
    )


def _load(row: Row, plan: Preprocessing) -> tuple[Mapping[str, Scan], np.ndarray]:
    case = load_as_planned(row, Columns(tuple(plan.columns)), plan)
    return case.scans, preprocess(case, plan)[0]
