"""The functions of the pre-training task, which scores a masked auto-encoder by its reconstruction error."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.cache import Recipe
from locum.cohort.patients import Case, Stratum
from locum.cohort.table import Row, read_table
from locum.errors import InputError, Problems, quoted_list
from locum.evidence.classification import weighted_mean
from locum.evidence.estimates import Results
from locum.evidence.intervals import AMOUNT
from locum.images.geometry import crop_or_pad
from locum.inference.sliding_window import Network
from locum.networks.autoencoders import MaskedAutoencoder
from locum.networks.vit import patch_grid
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.planner import Choice, Planner
from locum.preprocessing.resampling import preprocess
from locum.progress import Progress
from locum.tasks.classify.data import PRETRAINING, training_arrays
from locum.tasks.classify.method import build_encoder, plan_schedule, pretraining_spec
from locum.tasks.classify.plan import plan_side
from locum.tasks.classify.pretrain import PretrainConfig, PretrainPlan, PretrainSettings
from locum.tasks.classify.whole_volumes import whole_volume, whole_volume_arrays, without_small_volumes
from locum.tasks.contract import Dataset, Experiment, Gallery, Inference, Json, Predictor, Scorer
from locum.tasks.stages import Arm, Stage, StageContext
from locum.tasks.tables import read_complete_rows
from locum.training.loop import TrainSpec
from locum.training.weights import Weights, initialiser


def read_data(settings: PretrainSettings, saved: object, problems: Problems, progress: Progress) -> Dataset:
    table = read_table(settings.table, problems)
    problems.add(*table.missing(settings.subgroups))
    read = read_complete_rows("the cases", table, Columns(tuple(settings.inputs)), [], problems, progress)
    problems.raise_any()
    cases = [Case(row, each.signatures, Stratum(0, "scans")) for row, each in read.fingerprint.cases.items()]
    return Dataset(cohorts={PRETRAINING: cases}, fingerprint=read.fingerprint, left_out=read.left_out)


def make_plan(settings: PretrainSettings, data: Dataset, planner: Planner) -> PretrainPlan:
    sections = plan_side(planner, "", data.fingerprint, settings.inputs, None, classifies=False)
    schedule = plan_schedule(planner["schedule"], "pretrain", learning_rate=planner.option("learning_rate"))
    is_volume = sections["preprocessing"].kind == "volume"
    spacing = None if is_volume else Choice(None, "Only volumes have a size in mm.", is_fixed=True)
    return planner.build(PretrainPlan, **sections, schedule=schedule, pretraining_spacing=spacing)


def build_autoencoder(config: PretrainConfig, weights: Weights | None = None) -> MaskedAutoencoder:
    plan, encoder = config.preprocessing, build_encoder(config.network, config.preprocessing, weights)
    return MaskedAutoencoder(encoder, len(plan.channels), plan.fixed_shape, config.masking.decoder_depth)


def experiment(settings: PretrainSettings, data: Dataset, plan: PretrainPlan) -> Experiment:
    """Define the one arm. It trains on scans that fill the grid or, given a spacing, on random crops of them."""

    def spec(context: StageContext) -> TrainSpec:
        return pretraining_spec(context, context.network, plan.preprocessing, plan.augmentation, plan.masking)

    spacing, columns = plan.pretraining_spacing, Columns(tuple(settings.inputs))
    config = PretrainConfig(
        preprocessing=plan.preprocessing, network=plan.network, masking=plan.masking, spacing=spacing
    )
    network = initialiser(partial(build_autoencoder, config), plan.network.weights, "--weights")
    stage = Stage("pretrain", "masked pre-training", "pretrain", (PRETRAINING,), plan.schedule, network, spec)
    recipe = Recipe.of("classify", training_arrays, columns, plan.preprocessing)
    methods = f"A masked auto-encoder learned to fill in {plan.masking.share:.0%} of each normalised scan's patches."
    if spacing:
        data = without_small_volumes(data, data.fingerprint.cases, "the cases", plan.preprocessing, spacing)
        grid = " × ".join(map(str, plan.preprocessing.fixed_shape))
        if not data.cohorts[PRETRAINING]:
            raise InputError(
                f"At {spacing:g} mm, no volume in {settings.table} is larger than the grid of {grid} along every axis."
                " Give a smaller --size, or set plan.pretraining_spacing to a finer spacing or to 'none'."
            )
        recipe = Recipe.of("classify", whole_volume_arrays, columns, plan.preprocessing, spacing)
        methods += f" Volumes were resampled to {spacing:g} mm, and read in random crops of {grid} voxels."
    arm = Arm("pretrain", "A masked auto-encoder.", stage, PRETRAINING, config)
    return Experiment(data=data, arms=[arm], recipe=lambda case: recipe, methods=methods)


@dataclass(frozen=True, eq=False)
class Reconstruction(Inference):
    error: float
    preprocessed: np.ndarray


class PretrainPredictor(Predictor):
    writes, reference_column = ("masked_error",), "case"  # A scan is its own reference.
    gallery = Gallery(
        "These are the middle slices of the scans that were hardest to fill in.",
        lambda count: dict.fromkeys(range(min(count, 4)), ""),
    )

    def __init__(self, config: PretrainConfig) -> None:
        self._config, self.reads = config, config.preprocessing.columns
        self.title = f"Pre-training on {quoted_list(self.reads)}"

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> Reconstruction:
        plan = self._config.preprocessing
        case = load_as_planned(row, Columns(tuple(self.reads)), plan)
        if spacing := self._config.spacing:
            whole, shape = whole_volume(case, plan, spacing), np.array(plan.fixed_shape)
            scans = crop_or_pad(whole, (whole.shape[1:] - shape) // 2, shape)
        else:
            scans, _ = preprocess(case, plan)
        patches = math.prod(patch_grid(plan.fixed_shape))  # The same ones are hidden in every scan.
        visible = np.random.default_rng(0).permutation(patches)[int(self._config.masking.share * patches) :]
        return Reconstruction(row, case.scans, float(networks[0](scans[None], visible[None])[0]), scans)

    def to_cells(self, inference: Reconstruction, stem: Path | None, extras: Collection[str]) -> Json:
        return {"masked_error": inference.error}

    def assess(self, inference: Reconstruction) -> float:
        return inference.error

    def illustrate(self, inference: Reconstruction) -> np.ndarray:
        middle = inference.preprocessed[0, inference.preprocessed.shape[1] // 2].astype(np.float32)
        return np.dstack([(middle - middle.min()) / max(np.ptp(middle), 1e-6)] * 3)


class PretrainScorer(Scorer):
    output_type = float
    metric_notes = "This is the mean squared error over each scan's hidden patches. Scans have a variance of 1."

    def __init__(self, config: PretrainConfig, cases: Sequence[Case]) -> None:
        self.metric_names = {"masked_error": "Masked error"}
        self.metric_ranges = {"masked_error": AMOUNT}

    def results(self, cases: Sequence[Case], outputs: Sequence[float], operating_point: None) -> Results:
        return {"masked_error": np.array(outputs)}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        return {"masked_error": weighted_mean(results["masked_error"], weights)}

    def errors(self, results: Results) -> np.ndarray:
        return results["masked_error"]

    def caption(self, result: Mapping[str, Any]) -> str:
        return f"Masked error {result['masked_error']:.3f}"
