"""Registers retinal photographs by learned keypoints. A small CNN teaches a transformer."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from locum.tasks.contract import Experiment, Json, Predictor, Task
from locum.tasks.match.settings import MatchSettings

if TYPE_CHECKING:
    from torch import nn

    from locum.errors import Problems
    from locum.progress import Progress


class Match(Task):
    summary = "Learn keypoints that register two photographs of a retina."
    settings = MatchSettings

    def experiment(self, settings: MatchSettings, problems: Problems, progress: Progress) -> Experiment:
        from locum.tasks.match.experiment import MatchExperiment

        return MatchExperiment(settings, problems, progress)

    def predictor(self, description: Json) -> Predictor:
        from locum.tasks.match.predictor import MatchPredictor

        return MatchPredictor(description)

    def network(self, description: Json) -> nn.Module:
        from locum.tasks.match.architecture import build_network
        from locum.tasks.match.description import Description

        return build_network(Description.model_validate(description).architecture)

    def write_demo(self, folder: Path) -> tuple[Json, Path]:
        from locum.tasks.match.phantoms import write_demo

        return write_demo(folder)


TASK = Match()
