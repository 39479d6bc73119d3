"""Predicts classes with a classifier."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import entr

from locum.cohort.patients import Case
from locum.cohort.table import Row, normalised_value
from locum.errors import InputError, quoted_list
from locum.inference.sliding_window import Network
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.resampling import Grid, preprocess
from locum.preprocessing.sector import without_surround
from locum.tasks.classify.config import ClassifyConfig
from locum.tasks.classify.data import with_label
from locum.tasks.classify.labels import class_numbers
from locum.tasks.classify.metrics import calibrate, combine
from locum.tasks.classify.saliency import contact_sheet, occlusion_map, write_saliency
from locum.tasks.contract import DynamicAxis, Gallery, Inference, Json, Predictor


@dataclass(frozen=True, eq=False)
class Classification(Inference):
    logits: np.ndarray  # Or, with peak pooling, their two parts: the mean's and the peaks'.
    preprocessed: np.ndarray  # What the networks saw, on `grid`.
    grid: Grid
    lead_column: str
    reference_column: str
    ensemble: Callable[[np.ndarray], np.ndarray]  # Gives the mean logits of a batch. Saliency runs it again.


class ClassifyPredictor(Predictor):
    extras = ("saliency",)
    gallery = Gallery(
        "These are the saved arm's worst results. Each picture shows slices or frames as the network saw them and,"
        " below, an occlusion map: covering the orange places weakens its answer most.",
        lambda count: dict.fromkeys(range(min(count, 8)), ""),
    )

    def __init__(self, config: ClassifyConfig) -> None:
        plan, self._config, self.reference_column = config.preprocessing, config, config.label
        self._columns = Columns(tuple(plan.columns), roi=config.roi, centre=config.centre)
        self.title = f"Predicting '{config.label}' from {quoted_list(plan.columns)}"
        self.reads = plan.columns + self._columns.crop_columns
        self.writes = ["predicted", *(f"p_{name}" for name in config.classes), "uncertainty"]
        self.input_shapes = [(DynamicAxis(), len(plan.channels), *plan.fixed_shape)]

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> Classification:
        def ensemble(batch: np.ndarray) -> np.ndarray:
            outputs = [network(batch) for network in networks]
            logits = np.mean([each[0] for each in outputs], axis=0)
            if not self._config.network.peaks:
                return logits
            of_means = np.mean([each[2] for each in outputs], axis=0)
            return np.stack([of_means, logits - of_means], axis=1)

        case = load_as_planned(row, self._columns, self._config.preprocessing)
        scans, grid = preprocess(case, self._config.preprocessing)
        return Classification(
            row, case.scans, ensemble(scans[None])[0], scans, grid, case.lead_column, reference_column or "", ensemble
        )

    def to_cells(self, inference: Classification, stem: Path | None, extras: Collection[str]) -> Json:
        config = self._config
        assert config.operating_point
        [probabilities], [predicted] = calibrate(inference.logits[None], config.operating_point)
        entropy = float(entr(probabilities).sum() / np.log(len(probabilities)))
        cells: Json = dict(zip(self.writes, [config.classes[predicted], *probabilities.tolist(), entropy], strict=True))
        if "saliency" in extras and stem:
            sector = config.preprocessing.sector_of(inference.lead_column)
            lead = without_surround(inference.scans[inference.lead_column], sector)
            cells["saliency"] = write_saliency(stem, self._saliency(inference), inference.grid.affine, lead)
        return cells

    def assess(self, inference: Classification) -> np.ndarray:
        return inference.logits

    def to_case(self, inference: Classification, case: Case) -> Case:
        classes, column = self._config.classes, inference.reference_column
        if (label := class_numbers(classes).get(normalised_value(case.row[column]))) is None:
            known = quoted_list(classes)
            raise InputError(f"{case.row.place(column)}: '{case.row[column]}' is not one of {known}. Rename it.")
        return with_label(case, label, classes)

    def illustrate(self, inference: Classification) -> np.ndarray:
        return contact_sheet(inference.preprocessed, self._saliency(inference))

    def _saliency(self, inference: Classification) -> np.ndarray:
        point = self._config.operating_point
        return occlusion_map(
            inference.preprocessed, lambda batch: combine(inference.ensemble(batch), point), self._config.saliency
        )
