"""How well an auto-encoder fills in the hidden half of a scan."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import quoted_list
from locum.evidence.classification import weighted_mean
from locum.evidence.estimates import Results
from locum.images.signature import signatures
from locum.tasks.classify.description import Architecture
from locum.tasks.classify.preparation import Preparation
from locum.tasks.contract import Json, Network, Prediction, Predictor, Scorer


class Description(BaseModel):
    preparation: Preparation
    architecture: Architecture
    patches: int


def title(columns: Sequence[str]) -> str:
    return f"Pre-training on {quoted_list(columns)}"


def hidden_error(network: Network, prepared: np.ndarray, patches: int) -> float:
    """The same half is hidden in every scan."""
    return float(network(prepared[None], np.random.default_rng(0).permutation(patches)[None, patches // 2 :])[0])


class PretrainScorer(Scorer):
    metric_notes = "The mean squared error over the hidden half of each scan's patches. Scans have a variance of 1."

    def __init__(self) -> None:
        self.metric_names, self.strata = {"masked_error": "Masked error"}, ["scans"]

    def results(self, cases: Sequence[Case], outputs: Sequence[float], decision: Json) -> Results:
        return {"masked_error": np.array(outputs)}

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        return {"masked_error": weighted_mean(results["masked_error"], weights)}

    def errors(self, results: Results) -> np.ndarray:
        return results["masked_error"]

    def caption(self, result: Mapping[str, Any]) -> str:
        return f"Masked error {result['masked_error']:.3f}"


class PretrainPredictor(Predictor):
    writes, answers = ("masked_error",), "case"  # A scan is its own answer.

    def __init__(self, description: Json) -> None:
        self._described = Description.model_validate(description)
        self.reads = self._described.preparation.columns
        self.title, self.scorer, self.decision = title(self.reads), PretrainScorer(), {}

    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        preparation = self._described.preparation
        scans = preparation.read(row)
        prepared = preparation.prepare(row, preparation.crop.cleaned(scans))
        return Prediction({"masked_error": hidden_error(networks[0], prepared, self._described.patches)}, scans)

    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        predicted = self.predict(row, networks, None, ())
        return Case(row, signatures(predicted.scans), 0), predicted.cells["masked_error"]
