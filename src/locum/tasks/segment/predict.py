"""Predicts masks with a segmenter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import InputError, error_location, quoted_list
from locum.images.geometry import regrid
from locum.images.overlays import draw_masks, draw_structures, structure_colour, to_rgb, upscale
from locum.images.patches import SIDE_MULTIPLE
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.inference.postprocessing import ProbabilityMap
from locum.inference.sliding_window import Network, sliding_window
from locum.preprocessing.labels import IGNORE, Labels, Reference, in_structure, innermost
from locum.preprocessing.loading import Columns, load_as_planned
from locum.preprocessing.resampling import Grid, preprocess
from locum.tasks.contract import DynamicAxis, Gallery, Inference, Json, Predictor
from locum.tasks.masks import map_cell, structure_cells, volume_ml
from locum.tasks.segment.config import SegmentConfig
from locum.tasks.segment.data import EMPTY, WITH_LESION
from locum.tasks.segment.metrics import Output

PICTURED_SLICES, MIN_PICTURE_SIDE = 3, 256
MIN_SHOWN_SHARE = 0.5  # A slice shows a structure if it has this much of its largest area.


@dataclass(frozen=True, eq=False)
class Segmentation(Inference):
    lead: Scan  # The scan on whose grid the map and the reference lie.
    probabilities: ProbabilityMap
    reference: Reference | None
    preprocessed: np.ndarray  # What the networks saw, on `grid`.
    grid: Grid


def predict_probabilities(networks: Sequence[Network], scans: np.ndarray, config: SegmentConfig) -> np.ndarray:
    """Run the networks over preprocessed scans, in the config's sliding windows."""
    patch, classes = config.patch, len(config.labels.classes)
    plan, context = config.sliding_window, patch.neighbours
    return sliding_window(networks, scans, plan, classes=classes, patch=patch.size, context=context, is_3d=patch.is_3d)


class SegmentPredictor(Predictor):
    tolerates_bf16 = True

    def __init__(self, config: SegmentConfig) -> None:
        self._config, self.may_read, self.reference_column = config, config.optional, config.mask
        self.reads = [column for column in config.preprocessing.columns if column not in config.optional]
        self.title = f"Segmenting '{config.mask}' from {quoted_list(self.reads)}"
        self.writes = ("mask", "volume_ml", *(f"volume_ml_{each.key}" for each in config.labels.by_name), "uncertainty")
        self.gallery = _gallery(config.labels)
        slices, side = config.patch.size[0] + 2 * config.patch.neighbours, DynamicAxis(SIDE_MULTIPLE)
        self.input_shapes = [(DynamicAxis(), len(config.preprocessing.channels), slices, side, side)]

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> Segmentation:
        config, plan = self._config, self._config.preprocessing
        columns = Columns(
            tuple(plan.columns), reference_column, voxelwise=True, by_structure=True, ignore=config.labels.ignore
        )
        case = load_as_planned(row, columns, plan)
        (scans, grid), own = preprocess(case, plan), Grid.of(case.lead)
        with error_location(row.place(reference_column)):
            reference = config.labels.read(case.mask, own) if case.mask else None
            if reference and not reference.drawn.any():
                raise InputError("none of the model's structures is drawn. Empty this cell to leave the case out.")
        on_grid = predict_probabilities(networks, scans, config)
        probabilities = ProbabilityMap.of(on_grid, config.postprocessing, config.labels.members, grid, own)
        return Segmentation(row, case.scans, case.lead, probabilities, reference, scans, grid)

    def to_cells(self, inference: Segmentation, stem: Path | None, extras: Collection[str]) -> Json:
        classes, labels, lead = self._classes(inference), self._config.labels, inference.lead
        counts, members = np.bincount(classes[classes > 0], minlength=len(labels.classes) + 1), labels.members
        own = zip(labels.by_name, (counts @ members).tolist(), strict=False)
        names = [f"Label {each.name}" if each.name.isdecimal() else each.name for each in labels.structures]
        return {
            "mask": map_cell(labels.to_values(classes), lead, stem),
            "volume_ml": volume_ml(int(counts.sum()), lead),
            **{f"volume_ml_{each.key}": volume_ml(voxels, lead) for each, voxels in own},
            "uncertainty": inference.probabilities.uncertainty(classes),
        } | structure_cells(Mask.of_classes(classes, names, labels.classes, lead), lead, stem)

    def assess(self, inference: Segmentation) -> Output:
        assert inference.reference is not None
        return Output.of(inference.probabilities, inference.reference, inference.lead, self._config)

    def to_case(self, inference: Segmentation, case: Case) -> Case:
        assert inference.reference is not None
        has_lesion = in_structure(inference.reference.classes, inference.reference.members).any()
        return replace(case, stratum=WITH_LESION if has_lesion else EMPTY)

    def illustrate(self, inference: Segmentation) -> np.ndarray:
        assert inference.reference is not None
        grid, plan = inference.grid, self._config.preprocessing
        maps = inference.reference.classes, self._classes(inference)
        on_grid = (regrid(each, inference.lead.affine, grid.affine, grid.shape, outside=0) for each in maps)
        reference, predicted = map(_on_top, on_grid, (inference.reference.members, self._config.labels.members))
        scan = inference.preprocessed[plan.channels_of(plan.columns[:1])]
        return overlay(scan, reference, predicted, len(self._config.labels.structures))

    def _classes(self, inference: Segmentation) -> np.ndarray:
        assert self._config.operating_point
        return inference.probabilities.mask(self._config.operating_point)


def _gallery(labels: Labels) -> Gallery:
    notes = "The reference is outlined in blue, and the prediction is orange, on the slices with most of either."
    legend = []
    if len(labels.structures) > 1:
        notes = "Each structure's reference is outlined in its colour, and its prediction is filled with it."
        legend = [(each.title, structure_colour(index)) for index, each in enumerate(labels.structures)]
    return Gallery(notes, lambda count: {count - 1: "Best", count // 2: "Median", 0: "Worst"}, True, legend)


def _on_top(classes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Give each voxel the number, from 1, of the innermost structure that it lies in."""
    return np.array([0, *innermost(members) + 1], np.uint8)[classes * (classes != IGNORE)]


def overlay(scan: np.ndarray, reference: np.ndarray, predicted: np.ndarray, structures: int) -> np.ndarray:
    """Draw a few slices side by side, with the reference outlined and the prediction tinted."""
    low, high = np.percentile(scan, (1, 99.5))
    factor, panels = max(1, MIN_PICTURE_SIDE // max(scan.shape[2:])), []
    draw = draw_masks if structures == 1 else draw_structures
    for index in _pictured_slices(reference, predicted, structures):
        picture = to_rgb(np.array([upscale(channel, factor) for channel in scan[:, index]]), low, high)
        panels.append(draw(picture, reference[index], predicted[index], factor))
    return np.hstack(panels)


def _pictured_slices(reference: np.ndarray, predicted: np.ndarray, structures: int) -> list[int]:
    """Choose slices that between them show each structure's reference near its largest, and then most foreground."""
    areas = np.array([np.bincount(each.ravel(), minlength=structures + 1)[1:] for each in reference])
    shares, chosen = areas / areas.max(axis=0).clip(1), list[int]()
    while len(chosen) < PICTURED_SLICES and shares.any():  # Otherwise larger false positives could hide a miss.
        chosen.append(best := int(shares.sum(axis=1).argmax()))
        shares = shares * (shares[best] < MIN_SHOWN_SHARE)
        shares[best] = 0
    by_area = np.argsort(-np.count_nonzero(reference | predicted, axis=(1, 2)), kind="stable").tolist()
    return sorted(list(dict.fromkeys(chosen + by_area))[:PICTURED_SLICES])
