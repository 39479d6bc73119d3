"""Binds pre-training to one table's scans."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Cache
from locum.cohort.patients import Case
from locum.cohort.table import read_table, rows_with_cells
from locum.errors import InputError, Problems, error_location
from locum.networks.vit import patch_grid
from locum.progress import Progress
from locum.tasks.arms import Arm, Stage
from locum.tasks.classify import lessons
from locum.tasks.classify.architecture import Blueprint
from locum.tasks.classify.preparation import Crop
from locum.tasks.classify.presets import PRESETS
from locum.tasks.classify.pretraining.predictor import Description, PretrainScorer, hidden_error, title
from locum.tasks.classify.pretraining.settings import PretrainSettings
from locum.tasks.classify.survey import plan_preparation, survey
from locum.tasks.contract import Cohorts, Experiment, Json, Network, Tested
from locum.training.loop import TrainSpec

COHORT = "pre-training"
WORST_SHOWN = 4


class PretrainExperiment(Experiment):
    ensembles, output_type = False, float
    picture_notes = "These are the middle slices of the scans that were hardest to fill in."

    def __init__(self, settings: PretrainSettings, problems: Problems, progress: Progress) -> None:
        table, crop = read_table(settings.table, problems), Crop(sector=not settings.keep_surround)
        if missing := table.missing([*settings.inputs, *settings.subgroups]):
            raise InputError(*problems.found, *missing)
        rows, self.left_out = rows_with_cells(table.rows, settings.inputs, "the cases")
        if not rows:
            problems.add(table.no_row_with(settings.inputs))
        surveyed = survey("Reading the cases", rows, settings.inputs, crop, problems, progress)
        problems.raise_any()

        self._preset = preset = PRESETS[settings.preset]
        self._schedule = replace(preset.pretrain, learning_rate=settings.learning_rate or preset.pretrain.learning_rate)
        self._preparation = plan_preparation(
            list(surveyed.values()), settings.inputs, crop, preset.grids, settings.size, clahe=False
        )
        self._blueprint = Blueprint.of(
            settings.network or preset.network,
            settings.weights,
            settings.encoder,
            settings.width,
            settings.depth,
            self._preparation,
            1,
        )
        self._patches = math.prod(patch_grid(self._preparation.shape))
        self.title, self.notes, self.scorer = title(settings.inputs), [], PretrainScorer()
        self.cohorts = {COHORT: [Case(row, found.signatures, 0) for row, found in surveyed.items()]}
        stage = Stage("pretrain", "pretrain", "pretrain", (COHORT,), self._schedule.epochs, self._schedule.batch)
        self.arms = {"pretrain": Arm("pretrain", "A masked auto-encoder.", stage, COHORT)}

    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        self._cache, preparation, problems = cache, self._preparation, Problems()
        with problems.collecting(), error_location("--weights"):
            self._blueprint.fetch()

        def prepared(case: Case) -> dict[str, np.ndarray]:
            return {SCANS: preparation.prepare(case.row, preparation.crop.cleaned(preparation.read(case.row)))}

        recipe = ["pretrain", preparation.model_dump()]
        problems.add(*cache.fill("Preparing scans", self.cohorts[COHORT], lambda case: recipe, prepared, progress))
        problems.raise_any()

    def network(self, stage: Stage) -> nn.Module:
        return lessons.Restorer(self._blueprint.build(), self._blueprint.architecture)

    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        blueprint = self._blueprint
        pupil = lessons.Pupil(blueprint.build(), blueprint.architecture, self._schedule, self._preset.augments)
        lesson = lessons.pretraining(pupil, training[COHORT], self._cache)
        return replace(lesson, result=lesson.updates[0].network)

    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        return [hidden_error(network, np.array(self._cache[case]), self._patches) for case in cases]

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        return dict.fromkeys(range(min(count, WORST_SHOWN)), "")

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        middle = self._cache[tested.case][0, self._preparation.shape[0] // 2].astype(np.float32)
        return np.dstack([(middle - middle.min()) / max(np.ptp(middle), 1e-6)] * 3)

    def describe_model(self, arm: Arm, decision: Json) -> Json:
        plan = self._blueprint.architecture
        return Description(preparation=self._preparation, architecture=plan, patches=self._patches).model_dump(
            mode="json"
        )

    def choices(self, stages: Sequence[Stage]) -> Json:
        chosen = {"schedule": asdict(self._schedule), "weights": self._blueprint.source}
        return chosen | self.describe_model(self.arms["pretrain"], {})

    def methods(self, stages: Sequence[Stage]) -> str:
        return (
            f"Scans were resampled to {' × '.join(map(str, self._preparation.shape))} voxels and z-scored. The encoder"
            f" was {self._blueprint.describe()}. It learned to fill in {lessons.MASKED_SHARE:.0%} of each scan's"
            f" patches, in batches of {self._schedule.batch} (AdamW at {self._schedule.learning_rate:g})."
        )
