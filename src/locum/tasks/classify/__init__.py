"""Classification, taught by another kind of scan (Zhang et al. 2023, arXiv 2307.02000)."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from locum.tasks.classify.settings import ClassifySettings
from locum.tasks.contract import Experiment, Json, Predictor, Task

if TYPE_CHECKING:
    from torch import nn

    from locum.errors import Problems
    from locum.progress import Progress


class Classify(Task):
    summary = "Classify scans, taught by scans that the clinic lacks."
    settings = ClassifySettings

    def experiment(self, settings: ClassifySettings, problems: Problems, progress: Progress) -> Experiment:
        from locum.tasks.classify.data import read_data
        from locum.tasks.classify.experiment import ClassifyExperiment

        return ClassifyExperiment(settings, read_data(settings, problems, progress))

    def predictor(self, description: Json) -> Predictor:
        from locum.tasks.classify.predictor import ClassifyPredictor

        return ClassifyPredictor(description)

    def network(self, description: Json) -> nn.Module:
        from locum.tasks.classify.architecture import build_classifier
        from locum.tasks.classify.description import Description

        return build_classifier(Description.model_validate(description).architecture)

    def write_demo(self, folder: Path) -> tuple[Json, Path]:
        from locum.tasks.classify.phantoms import write_demo

        return write_demo(folder)


TASK = Classify()
