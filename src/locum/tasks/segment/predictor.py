"""Predicts with a saved segmenter."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.alignment import Aligned
from locum.cohort.patients import Case
from locum.cohort.preparation import Grid
from locum.cohort.table import Row
from locum.errors import error_location, quoted_list
from locum.images.patches import SIDE_MULTIPLE
from locum.images.signature import signatures
from locum.tasks.contract import DynamicAxis, Json, Network, Prediction, Predictor
from locum.tasks.masks import dicom_cell, map_cell, volume_ml
from locum.tasks.segment.description import Description
from locum.tasks.segment.postprocessing import Guess
from locum.tasks.segment.scoring import Output, SegmentScorer
from locum.tasks.segment.windows import probabilities


def title(mask: str, columns: Sequence[str]) -> str:
    return f"Segmenting '{mask}' from {quoted_list(columns)}"


class SegmentPredictor(Predictor):
    writes = ("mask", "volume_ml", "uncertainty")
    tolerates_bf16 = True

    def __init__(self, description: Json) -> None:
        self._described = described = Description.model_validate(description)
        self._preparation, self._labels = described.preparation, described.labels
        self.reads = [column for column in self._preparation.columns if column not in described.optional]
        self.may_read = described.optional
        self.title = title(described.mask, self.reads)
        self.answers = described.mask
        self.scorer = SegmentScorer(described.labels, in_mm=self._preparation.spacing is not None)
        self.decision = described.decision.model_dump()
        plan = described.architecture
        slices = (plan.patch[0] if plan.volumetric else 1) + 2 * plan.context
        self.input_shapes = [
            (DynamicAxis(), sum(plan.channels), slices, DynamicAxis(SIDE_MULTIPLE), DynamicAxis(SIDE_MULTIPLE))
        ]

    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        aligned = self._preparation.read(row)
        guess, lead = self._guess(row, aligned, networks), aligned.lead
        classes = guess.mask(self._described.decision)
        mask = self._labels.written(classes)
        cells = {
            "mask": map_cell(mask, lead, stem),
            "volume_ml": volume_ml(int(np.count_nonzero(mask)), lead),
            "uncertainty": guess.uncertainty(),
        }
        dicom, warnings = dicom_cell(classes, [f"Label {value}" for value in self._labels.values], lead, stem)
        return Prediction(cells | dicom, aligned.scans, warnings)

    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        aligned = self._preparation.read(row, answers)
        assert aligned.mask
        grid = Grid.of(aligned.lead)
        with error_location(row.place(answers)):
            reference = self._labels.classes(aligned.mask, grid.affine, grid.shape)
        guess, classes = self._guess(row, aligned, networks), len(self._labels.values)
        case = Case(row, signatures(aligned.scans), int(not reference.any()))
        return case, Output.of(guess, reference, grid, classes, in_mm=aligned.lead.in_mm)

    def _guess(self, row: Row, aligned: Aligned, networks: Sequence[Network]) -> Guess:
        found = probabilities(networks, self._preparation.prepare(row, aligned), self._described.architecture)
        return Guess.of(found, self._preparation.grid(aligned.lead), Grid.of(aligned.lead))
