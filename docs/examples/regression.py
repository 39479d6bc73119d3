"""A task of your own: a number, such as an age, from one scan."""

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS
from locum.cohort.patients import Case
from locum.cohort.scans import read_scans, survey_rows
from locum.cohort.table import parse_number, read_table, rows_with_cells
from locum.errors import error_location
from locum.evidence.classification import safe_divide, weighted_mean
from locum.images.geometry import full_region, resample
from locum.images.intensity import normalise, with_channels
from locum.images.signature import signatures
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Columns, DynamicAxis, Experiment, Prediction, Predictor, Scorer, Task
from locum.tasks.settings import StudySettings, option
from locum.training.loop import OptimizerSpec, TrainSpec

GRID = (8, 32, 32)


class Settings(StudySettings):
    label: str = option("label", "COLUMN", "The column of numbers.", "Data")


def prepared(row, column):
    scan = read_scans(row, [column])[column]
    return normalise(with_channels(resample(scan, full_region(scan).grid(GRID), GRID), 1), clahe=False).astype(
        np.float32
    )


def answer(row, label):
    with error_location(row.place(label)):
        return parse_number(row[label])


def case_of(row, column, label):
    answer(row, label)  # So that a bad cell is reported before training.
    return Case(row, signatures(read_scans(row, [column])), stratum=0)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv3d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv3d(8, 16, 3, 2, 1), nn.ReLU()]
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * 2 * 8 * 8, 1))
        self.scale = nn.BatchNorm1d(1, affine=False)  # Learns the answers' mean and spread, from training cases alone.

    def forward(self, scans):
        return [self.layers(scans) * self.scale.running_var.sqrt() + self.scale.running_mean]


class Scores(Scorer):
    metric_notes = "R² is the share of the answers' variance that the model explains."

    def __init__(self):
        self.metric_names = {"r2": "R²"}

    def results(self, cases, outputs, decision):
        return dict(zip(("predicted", "truth"), np.array(outputs).T, strict=True))

    def metrics(self, results, weights):
        truth = results["truth"]
        variance = weighted_mean(truth**2, weights) - weighted_mean(truth, weights) ** 2
        return {"r2": 1 - safe_divide(weighted_mean(self.errors(results) ** 2, weights), variance)}

    def errors(self, results):
        return np.abs(results["predicted"] - results["truth"])


class Study(Experiment):
    title, output_type, scorer = "Regression", list[float], Scores()

    def __init__(self, settings, problems, progress):
        self.column, self.label = settings.inputs[0], settings.label
        table = read_table(settings.table, problems)
        problems.add(*table.missing([self.column, self.label, *settings.subgroups]))
        rows, self.left_out = rows_with_cells(table.rows, [self.column, self.label], "the cases")
        cases = survey_rows("Reading", rows, lambda row: case_of(row, self.column, self.label), problems, progress)
        problems.raise_any()
        self.cohorts, self.notes, self.also_reads = {"all": list(cases.values())}, [], Columns(cells=[self.label])
        stage = Stage("fit", "fit", "fit", cohorts=("all",), epochs=50, batch=8)
        self.arms = {"baseline": Arm("baseline", "A small CNN.", stage, "all")}

    def prepare(self, stages, cache, progress):
        self.cache = cache
        for case in self.cohorts["all"]:
            cache.store(case, ["regression", self.column, GRID], lambda case: {SCANS: prepared(case.row, self.column)})

    def network(self, stage):
        return Regressor()

    def lesson(self, stage, training, trained):
        def draw(random):
            cases = random.choice(training["all"], stage.batch)
            answers = np.float32([[answer(case.row, self.label)] for case in cases])
            return {"scans": np.stack([self.cache[case] for case in cases]), "answers": answers}

        def loss(network, batch, done):
            model.scale(batch["answers"])
            return ((network(batch["scans"])[0] - batch["answers"]).square() / model.scale.running_var).mean()

        model = Regressor()
        return TrainSpec(draw, dict, [OptimizerSpec(model, loss, 3e-3, weight_decay=0.05, anneal=True)], model)

    def outputs(self, arm, network, cases):
        return [[network(self.cache[case][None])[0].item(), answer(case.row, self.label)] for case in cases]

    def describe_model(self, arm, decision):
        return {"column": self.column, "label": self.label}

    def methods(self, stages):
        return "A 3D CNN of two layers minimised the squared error."


class Predicts(Predictor):
    title, writes, scorer, input_shapes = "Regression", ("predicted",), Scores(), ((DynamicAxis(), 1, *GRID),)

    def __init__(self, description):
        self.reads, self.answers, self.decision = [description["column"]], description["label"], {}

    def predict(self, row, networks, stem, extras):
        scans = prepared(row, self.reads[0])[None]
        mean = float(np.mean([network(scans)[0] for network in networks]))
        return Prediction({"predicted": mean}, read_scans(row, self.reads))

    def assess(self, row, answers, networks):
        predicted = self.predict(row, networks, None, ()).cells["predicted"]
        return case_of(row, self.reads[0], answers), [predicted, answer(row, answers)]


class Regression(Task):
    summary, settings = "Predict a number from a scan.", Settings

    def experiment(self, settings, problems, progress):
        return Study(settings, problems, progress)

    def predictor(self, description):
        return Predicts(description)

    def network(self, description):
        return Regressor()


TASK = Regression()
