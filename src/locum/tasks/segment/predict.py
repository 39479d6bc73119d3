"""Predicts masks with a segmenter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import error_location, quoted_list
from locum.images.geometry import regrid
from locum.images.overlays import draw_masks, to_rgb, upscale
from locum.images.patches import SIDE_MULTIPLE
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.inference.postprocessing import ProbabilityMap
from locum.inference.sliding_window import Network, sliding_window
from locum.preprocessing.labels import IGNORE, to_classes, to_values
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.resampling import Grid, preprocess
from locum.tasks.contract import DynamicAxis, Gallery, Inference, Json, Predictor
from locum.tasks.masks import map_cell, structure_cells, volume_ml
from locum.tasks.segment.config import SegmentConfig
from locum.tasks.segment.data import EMPTY, WITH_LESION
from locum.tasks.segment.metrics import Output

PICTURED_SLICES, MIN_PICTURE_SIDE = 3, 256


@dataclass(frozen=True, eq=False)
class Segmentation(Inference):
    lead: Scan  # The scan on whose grid the map and the reference lie.
    probabilities: ProbabilityMap
    reference: np.ndarray | None
    preprocessed: np.ndarray  # What the networks saw, on `grid`.
    grid: Grid


def predict_probabilities(networks: Sequence[Network], scans: np.ndarray, config: SegmentConfig) -> np.ndarray:
    """Run the networks over preprocessed scans, in the config's sliding windows."""
    patch, classes = config.patch, len(config.labels)
    plan, context = config.sliding_window, patch.neighbours
    return sliding_window(networks, scans, plan, classes=classes, patch=patch.size, context=context, is_3d=patch.is_3d)


class SegmentPredictor(Predictor):
    writes = ("mask", "volume_ml", "uncertainty")
    tolerates_bf16 = True
    gallery = Gallery(
        "The reference is outlined in blue, and the prediction is orange, on the slices with most of either.",
        lambda count: {count - 1: "Best", count // 2: "Median", 0: "Worst"},
        every_arm=True,
    )

    def __init__(self, config: SegmentConfig) -> None:
        self._config, self.may_read, self.reference_column = config, config.optional, config.mask
        self.reads = [column for column in config.preprocessing.columns if column not in config.optional]
        self.title = f"Segmenting '{config.mask}' from {quoted_list(self.reads)}"
        slices, side = config.patch.size[0] + 2 * config.patch.neighbours, DynamicAxis(SIDE_MULTIPLE)
        self.input_shapes = [(DynamicAxis(), len(config.preprocessing.channels), slices, side, side)]

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> Segmentation:
        config, plan = self._config, self._config.preprocessing
        case = load_as_planned(row, Columns(tuple(plan.columns), reference_column, voxelwise=True), plan)
        (scans, grid), own = preprocess(case, plan), Grid.of(case.lead)
        with error_location(row.place(reference_column)):
            reference = to_classes(case.mask, own, config.labels, config.drawn_plane) if case.mask else None
        on_grid = predict_probabilities(networks, scans, config)
        probabilities = ProbabilityMap.of(on_grid, config.postprocessing, grid, own)
        return Segmentation(row, case.scans, case.lead, probabilities, reference, scans, grid)

    def to_cells(self, inference: Segmentation, stem: Path | None, extras: Collection[str]) -> Json:
        classes, labels, lead = self._classes(inference), self._config.labels, inference.lead
        return {
            "mask": map_cell(to_values(classes, labels), lead, stem),
            "volume_ml": volume_ml(int(np.count_nonzero(classes)), lead),
            "uncertainty": inference.probabilities.uncertainty(classes),
        } | structure_cells(
            Mask.of_classes(classes, [f"Label {value}" for value in labels], [[at] for at in range(len(labels))], lead),
            lead,
            stem,
        )

    def assess(self, inference: Segmentation) -> Output:
        assert inference.reference is not None
        return Output.of(inference.probabilities, inference.reference, inference.lead, self._config)

    def to_case(self, inference: Segmentation, case: Case) -> Case:
        return replace(case, stratum=WITH_LESION if np.any(inference.reference) else EMPTY)

    def illustrate(self, inference: Segmentation) -> np.ndarray:
        assert inference.reference is not None
        grid, plan = inference.grid, self._config.preprocessing
        masks = (inference.reference, self._classes(inference))
        native = inference.lead.affine
        reference, predicted = (regrid(each, native, grid.affine, grid.shape, outside=0) for each in masks)
        return overlay(inference.preprocessed[plan.channels_of(plan.columns[:1])], reference, predicted)

    def _classes(self, inference: Segmentation) -> np.ndarray:
        assert self._config.operating_point
        return inference.probabilities.mask(self._config.operating_point)


def overlay(scan: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Draw the slices with the most foreground side by side, with the reference outlined and the prediction tinted."""
    reference = reference * (reference != IGNORE)
    interest = np.count_nonzero(reference | predicted, axis=(1, 2))
    if reference.any():  # Otherwise larger false positives could hide a miss.
        interest[np.count_nonzero(reference, axis=(1, 2)).argmax()] = interest.max() + 1
    low, high = np.percentile(scan, (1, 99.5))
    factor, panels = max(1, MIN_PICTURE_SIDE // max(scan.shape[2:])), []
    for index in sorted(np.argsort(-interest, kind="stable")[:PICTURED_SLICES]):
        picture = to_rgb(np.array([upscale(channel, factor) for channel in scan[:, index]]), low, high)
        panels.append(draw_masks(picture, reference[index], predicted[index], factor))
    return np.hstack(panels)
