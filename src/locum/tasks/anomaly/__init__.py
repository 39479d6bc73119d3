"""Lesions without lesion labels: what differs from the healthy scan that a generator expects."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from locum.tasks.anomaly.settings import AnomalySettings
from locum.tasks.contract import Experiment, Json, Predictor, Task

if TYPE_CHECKING:
    from torch import nn

    from locum.errors import Problems
    from locum.progress import Progress


class Anomaly(Task):
    summary = "Find lesions, having learned only what healthy slices look like."
    settings = AnomalySettings

    def experiment(self, settings: AnomalySettings, problems: Problems, progress: Progress) -> Experiment:
        from locum.tasks.anomaly.data import read_data
        from locum.tasks.anomaly.experiment import AnomalyExperiment

        return AnomalyExperiment(settings, read_data(settings, problems, progress))

    def predictor(self, description: Json) -> Predictor:
        from locum.tasks.anomaly.predictor import AnomalyPredictor

        return AnomalyPredictor(description)

    def network(self, description: Json) -> nn.Module:
        from locum.tasks.anomaly.architecture import build_generator
        from locum.tasks.anomaly.description import Description

        return build_generator(Description.model_validate(description).architecture)

    def write_demo(self, folder: Path) -> tuple[Json, Path]:
        from locum.tasks.anomaly.phantoms import write_demo

        return write_demo(folder)


TASK = Anomaly()
