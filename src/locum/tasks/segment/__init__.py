"""Segmentation from the sequences that a clinic has, taught by a network that read more."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from locum.tasks.contract import Experiment, Json, Predictor, Task
from locum.tasks.segment.settings import SegmentSettings

if TYPE_CHECKING:
    from torch import nn

    from locum.errors import Problems
    from locum.progress import Progress


class Segment(Task):
    summary = "Segment from one sequence, taught by several."
    settings = SegmentSettings

    def experiment(self, settings: SegmentSettings, problems: Problems, progress: Progress) -> Experiment:
        from locum.tasks.segment.data import read_data
        from locum.tasks.segment.experiment import SegmentExperiment

        return SegmentExperiment(settings, read_data(settings, problems, progress))

    def predictor(self, description: Json) -> Predictor:
        from locum.tasks.segment.predictor import SegmentPredictor

        return SegmentPredictor(description)

    def network(self, description: Json) -> nn.Module:
        from locum.tasks.segment.architecture import build_segmenter
        from locum.tasks.segment.description import Description

        return build_segmenter(Description.model_validate(description).architecture)

    def write_demo(self, folder: Path) -> tuple[Json, Path]:
        from locum.tasks.segment.phantoms import write_demo

        return write_demo(folder)


TASK = Segment()
