"""Predicts with a saved classifier."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import entr

from locum.cohort.patients import Case
from locum.cohort.table import Row, normalised_value
from locum.errors import InputError, quoted_list
from locum.images.signature import signatures
from locum.tasks.classify.description import Description
from locum.tasks.classify.labels import class_numbers
from locum.tasks.classify.saliency import occlusion_map, write_saliency
from locum.tasks.classify.scoring import ClassifyScorer, decide
from locum.tasks.contract import DynamicAxis, Json, Network, Prediction, Predictor


def mean_logits(networks: Sequence[Network], scans: np.ndarray) -> np.ndarray:
    return np.mean([network(scans)[0] for network in networks], axis=0)


def title(label: str, columns: Sequence[str]) -> str:
    return f"Predicting '{label}' from {quoted_list(columns)}"


class ClassifyPredictor(Predictor):
    extras = ("saliency",)

    def __init__(self, description: Json) -> None:
        described = Description.model_validate(description)
        self._preparation, self._classes, self._decision = described.preparation, described.classes, described.decision
        self.title = title(described.label, self._preparation.columns)
        self.reads = self._preparation.columns + self._preparation.crop.columns
        self.writes = ["predicted", *(f"p_{name}" for name in self._classes), "uncertainty"]
        self.answers = described.label
        self.scorer = ClassifyScorer(self._classes)
        self.decision = self._decision.model_dump()
        self.input_shapes = [(DynamicAxis(), self._preparation.channels, *self._preparation.shape)]

    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        as_read = self._preparation.read(row)
        scans = self._preparation.crop.cleaned(as_read)
        prepared = self._preparation.prepare(row, scans)
        [probabilities], [predicted] = decide(mean_logits(networks, prepared[None]), self._decision)
        entropy = float(entr(probabilities).sum() / np.log(len(probabilities)))
        result: Json = dict(zip(self.writes, [self._classes[predicted], *probabilities.tolist(), entropy], strict=True))
        if "saliency" in extras and stem:
            heat = occlusion_map(prepared, partial(mean_logits, networks))
            grid = self._preparation.grid(row, scans)
            result["saliency"] = write_saliency(stem, heat, grid, scans[self._preparation.lead])
        return Prediction(result, as_read)

    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        label = class_numbers(self._classes).get(normalised_value(row[answers]))
        if label is None:
            raise InputError(
                f"{row.place(answers)}: '{row[answers]}' is not one of {quoted_list(self._classes)}. Rename it."
            )
        scans = self._preparation.read(row)
        [logits] = mean_logits(networks, self._preparation.prepare(row, self._preparation.crop.cleaned(scans))[None])
        return Case(row, signatures(scans), label), logits
