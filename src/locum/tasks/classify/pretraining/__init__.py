"""`locum train pretrain`: a masked auto-encoder, made once for any number of later studies."""

from __future__ import annotations

from typing import TYPE_CHECKING

from locum.tasks.classify.pretraining.settings import PretrainSettings
from locum.tasks.contract import Experiment, Json, Predictor, Task

if TYPE_CHECKING:
    from torch import nn

    from locum.errors import Problems
    from locum.progress import Progress


class Pretrain(Task):
    summary = "Pre-train on scans with no labels, for later studies to start from with --init."
    settings = PretrainSettings

    def experiment(self, settings: PretrainSettings, problems: Problems, progress: Progress) -> Experiment:
        from locum.tasks.classify.pretraining.experiment import PretrainExperiment

        return PretrainExperiment(settings, problems, progress)

    def predictor(self, description: Json) -> Predictor:
        from locum.tasks.classify.pretraining.predictor import PretrainPredictor

        return PretrainPredictor(description)

    def network(self, description: Json) -> nn.Module:
        from locum.tasks.classify.architecture import build_classifier
        from locum.tasks.classify.lessons import Restorer
        from locum.tasks.classify.pretraining.predictor import Description

        plan = Description.model_validate(description).architecture
        return Restorer(build_classifier(plan), plan)


TASK = Pretrain()
