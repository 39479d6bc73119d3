"""Finds lesions with saved generators."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.alignment import Aligned
from locum.cohort.output import write_csv
from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import InputError, quoted_list
from locum.images.intensity import with_channels
from locum.images.patches import SIDE_MULTIPLE
from locum.images.signature import signatures
from locum.tasks.anomaly.description import Description
from locum.tasks.anomaly.lesions import COLUMNS, list_lesions
from locum.tasks.anomaly.postprocessing import Maps, find_maps
from locum.tasks.anomaly.preparation import Cropped, crop, mask_on
from locum.tasks.anomaly.references import CONTRADICTION, Reference, marked_healthy
from locum.tasks.anomaly.sampling import DROPOUT_CHANNELS
from locum.tasks.anomaly.scoring import AnomalyScorer
from locum.tasks.contract import DynamicAxis, Json, Network, Prediction, Predictor
from locum.tasks.masks import dicom_cell, map_cell, volume_ml

SYNTHETIC = "SYNTHETIC: made by a network, not a scan of the patient"
MOST_UNSEEN = 0.1  # Of the region.


def title(target: str, columns: Sequence[str]) -> str:
    return f"Finding lesions in '{target}' by comparison with {quoted_list(columns)}"


class AnomalyPredictor(Predictor):
    writes = ("mask", "score_map", "uncertainty_map", "lesions", "volume_ml", "lesion_table")
    extras = ("synthetic",)

    def __init__(self, description: Json) -> None:
        self._described = described = Description.model_validate(description)
        target, *sources = columns = described.preparation.columns
        self.reads = [*columns, *filter(None, [described.roi])]
        self.title, self.answers = title(target, sources), described.mask
        self.scorer = AnomalyScorer(described.false_positives, in_mm=described.preparation.spacing is not None)
        self.decision = described.decision.model_dump()
        scans = (
            DynamicAxis(),
            len(sources),
            2 * described.architecture.context + 1,
            DynamicAxis(SIDE_MULTIPLE),
            DynamicAxis(SIDE_MULTIPLE),
        )
        self.input_shapes = [scans, (described.method.samples, 1, DROPOUT_CHANNELS), ()]

    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        aligned, cropped, maps = self._search(row, None, networks)
        target, score = aligned.lead, cropped.to_own_grid(maps.score)
        mask = score.astype(float) > self._described.decision.threshold
        lesions = list_lesions(mask, score, target)
        cells: Json = {
            "mask": map_cell(mask.view(np.uint8), target, stem),
            "score_map": map_cell(score, target, stem, ".score"),
            "uncertainty_map": map_cell(cropped.to_own_grid(maps.uncertainty), target, stem, ".uncertainty"),
            "lesions": len(lesions),
            "volume_ml": volume_ml(int(mask.sum()), target),
            "lesion_table": stem.with_name(f"{stem.name}.lesions.csv") if stem else lesions,
        }
        if stem:
            write_csv(cells["lesion_table"], lesions, COLUMNS)
        if "synthetic" in extras:
            cells["synthetic"] = map_cell(_in_own_units(maps, cropped, aligned), target, stem, ".synthetic", SYNTHETIC)
        dicom, warnings = dicom_cell(mask.view(np.uint8), ["Lesion"], target, stem)
        if cropped.unseen > MOST_UNSEEN:
            warnings.append(f"{cropped.unseen:.0%} of the region was not searched, since a scan does not cover it.")
        return Prediction(cells | dicom, aligned.scans, warnings)

    def has_answer(self, row: Row, answers: str) -> bool:
        return bool(row[answers] or marked_healthy(row, self._described.healthy))

    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        aligned, cropped, maps = self._search(row, answers, networks)
        lesions = mask_on(aligned.mask, cropped.own_grid) if aligned.mask else np.zeros_like(cropped.own_region)
        if lesions.any() and marked_healthy(row, self._described.healthy):
            raise InputError(f"{row.place(answers)}: {CONTRADICTION}")
        reference = Reference(lesions, cropped.own_grid, self._described.preparation.plane, aligned.lead.in_mm)
        return Case(row, signatures(aligned.scans), int(not lesions.any())), reference.trials(maps.score, cropped)

    def _search(self, row: Row, answers: str | None, networks: Sequence[Network]) -> tuple[Aligned, Cropped, Maps]:
        described = self._described
        aligned = described.preparation.read(row, answers, described.roi)
        cropped = crop(row, aligned, described.preparation, described.scaling)
        return aligned, cropped, find_maps(networks, cropped, described.architecture, described.method)


def _in_own_units(maps: Maps, cropped: Cropped, aligned: Aligned) -> np.ndarray:
    """The healthy image, scaled as the real target is. Matching their quantiles undoes any monotone scaling."""
    levels, region = np.linspace(0, 1, 101), cropped.own_region
    scaled = np.quantile(cropped.scans[0][cropped.region].astype(np.float32), levels)
    own = np.quantile(with_channels(aligned.lead.channels, 1)[0][region], levels)
    return cropped.to_own_grid(np.interp(maps.healthy, scaled, own))
