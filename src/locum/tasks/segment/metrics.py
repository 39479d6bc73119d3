"""Scores predicted masks against their references: Dice, surface distances and false positives."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from nibabel.affines import voxel_sizes
from nibabel.orientations import io_orientation

from locum.cohort.patients import Case, patient_weights
from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.estimates import Results
from locum.evidence.intervals import AMOUNT, CORRELATION, COUNT, PROPORTION, SCORE
from locum.evidence.segmentation import compare_regions
from locum.images.scan import Scan
from locum.inference.config import OperatingPoint
from locum.inference.postprocessing import (
    ProbabilityMap,
    Strength,
    best_operating_point,
    default_operating_point,
    with_detection,
)
from locum.preprocessing.labels import IGNORE, Reference, in_structure
from locum.preprocessing.plan import FixedSpacing
from locum.preprocessing.resampling import Grid
from locum.tasks.contract import Chart, Scorer
from locum.tasks.masks import volume_ml
from locum.tasks.segment.config import SegmentConfig

TOLERANCE = 2  # Of surface Dice, in mm or voxels.
MEANS = ("dice", "sensitivity", "relative_area_difference", "hd95", "surface_dice", "false_positive_lesions")
VOLUMES = ("predicted_ml", "reference_ml")
SPREAD = Chart("Dice of each case", "Share of cases, worst first", "Dice", "A mean hides the failures on the left.")
REVIEW = Chart(
    "Dice after manual review",
    "Share sent for review, most uncertain first",
    "Mean Dice of the rest",
    "The curve rises if the uncertainty picks out the poor masks.",
)


@dataclass(frozen=True, eq=False)
class Output:
    """A probability map and its reference on the scan's own grid, compressed so that a cohort's fit in memory."""

    packed: bytes
    grid: Grid
    in_mm: bool
    voxel_ml: float | None  # None if a voxel's volume is unknown.
    threshold_sweep: np.ndarray
    voxel_size: float
    healthy: Strength | None  # Of what was found in a healthy scan, or in the slabs of it that are far from any lesion.
    members: np.ndarray  # Classes × structures, as in `Labels`.
    reference_members: np.ndarray
    drawn: np.ndarray

    @classmethod
    def of(cls, found: ProbabilityMap, reference: Reference, scan: Scan, config: SegmentConfig) -> "Output":
        maps = np.stack([found.probability, found.classes, found.relative, reference.classes])
        # Without whole healthy slices, as in a picture or a mask of a few slices, a band of rows serves.
        assert isinstance(config.preprocessing.grid, FixedSpacing)
        is_slices = io_orientation(scan.affine)[:, 0] == config.preprocessing.grid.plane
        in_plane = ~is_slices * np.array(scan.shape)
        axis = (is_slices if is_slices.any() and config.labels.drawn_plane is None else in_plane).argmax()
        healthy = found.healthy_strength(reference.classes, int(axis)) if reference.drawn.all() else None
        sweep = found.threshold_sweep(reference.classes, reference.members, reference.drawn)
        tables = found.members, reference.members, reference.drawn
        packed, grid, size = zlib.compress(maps.tobytes(), 1), Grid.of(scan), volume_ml(1, scan)
        return cls(packed, grid, scan.in_mm, size, sweep, found.voxel_size, healthy, *tables)

    def unpacked(self, config: SegmentConfig) -> tuple[ProbabilityMap, Reference]:
        maps = np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(4, *self.grid.shape)
        found = ProbabilityMap(maps[0], maps[1], maps[2], config.postprocessing, self.members, self.voxel_size)
        return found, Reference(maps[3], self.reference_members, self.drawn)


class SegmentScorer(Scorer):
    output_type = Output
    class_noun = "structure"
    metric_ranges = (
        dict.fromkeys(("dice", "sensitivity", "surface_dice"), SCORE)
        | dict.fromkeys(("relative_area_difference", "hd95"), AMOUNT)
        | {"false_positive_lesions": COUNT, "false_alarms": PROPORTION, "uncertainty_correlation": CORRELATION}
    )

    def __init__(self, config: SegmentConfig, cases: Sequence[Case]) -> None:
        self._config, self._in_mm, labels = config, config.preprocessing.in_mm, config.labels
        unit = "mm" if self._in_mm else "voxels"
        titles = ("Dice", "Sensitivity", "Relative area difference", f"HD95 ({unit})", "Surface Dice")
        names = dict(zip(MEANS, (*titles, "False-positive lesions"), strict=True))
        self.by_class = {each.title: {name: f"{name}_{each.key}" for name in MEANS} for each in labels.by_name}
        own = {key: f"{names[name]} of {title}" for title, keys in self.by_class.items() for name, key in keys.items()}
        self._means = [*MEANS, "false_alarms", *own]
        names |= {"false_alarms": "Healthy slabs with a finding", "uncertainty_correlation": "Uncertainty against Dice"}
        self.metric_names = names | own
        is_whole = labels.drawn_plane is None
        where = "whole scans" if is_whole else "the drawn slices only, which hides errors elsewhere"
        self.metric_notes = (
            f"Figures are means over patients, on {where}. An empty mask has a Dice of 1 if nothing is found and 0"
            f" otherwise, and a miss or a false alarm has the scan's diagonal as its HD95. Surface Dice allows"
            f" {TOLERANCE} {unit}. A false-positive lesion is a component that touches no true one. A healthy slab is a"
            " scan with an empty mask, or the part of a scan that is far from any lesion. Uncertainty against"
            " Dice is a rank correlation: the nearer −1, the better."
        )
        if len(labels.structures) > 1:
            self.metric_notes += " Each case's figure is the mean over the structures that are in it, or were found."

    def fit(self, cases: Sequence[Case], outputs: Sequence[Output] | None) -> OperatingPoint:
        sweeps, plan = [output.threshold_sweep for output in outputs or []], self._config.postprocessing
        if not outputs:
            return default_operating_point(plan, len(self._config.labels.structures))
        healthy = [output.healthy for output in outputs if output.healthy]
        return with_detection(best_operating_point(sweeps, plan), healthy, plan)

    def results(self, cases: Sequence[Case], outputs: Sequence[Output], operating_point: OperatingPoint) -> Results:
        rows = [self._measure(output, operating_point) for output in outputs]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return columns | {"weight": patient_weights(cases)}

    def mask(self, output: Output, operating_point: OperatingPoint) -> np.ndarray:
        return self._config.labels.to_values(output.unpacked(self._config)[0].mask(operating_point))

    def _measure(self, output: Output, point: OperatingPoint) -> dict[str, float]:
        found, reference = output.unpacked(self._config)
        row = self._compare(mask := found.mask(point), reference, output)
        least = point.threshold * (self._config.postprocessing.min_peak if point.relative else 1)
        alarm = float(point.detects(*output.healthy) and output.healthy[0] >= least) if output.healthy else np.nan
        return row | {"false_alarms": alarm, "uncertainty": found.uncertainty(mask)}

    def _compare(self, classes: np.ndarray, reference: Reference, output: Output) -> dict[str, float]:
        """Give a case's figures over all structures, and for each. One that is undrawn or in neither mask has none."""
        labels, classes = self._config.labels, classes * (reference.classes != IGNORE)
        spacing = voxel_sizes(output.grid.affine).tolist() if self._in_mm else [1.0] * 3
        nearest = io_orientation(output.grid.affine)[:, 0]
        flat = [axis for axis in range(3) if classes.shape[axis] == 1 or nearest[axis] == labels.drawn_plane]
        unknown = {"hd95": np.nan, "surface_dice": np.nan} if self._in_mm and not output.in_mm else {}

        def pair(structures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            maps = (classes, output.members), (reference.classes, reference.members)
            predicted, truth = (in_structure(each, members[:, structures]) for each, members in maps)
            return predicted, truth

        def volumes(masks: Sequence[np.ndarray]) -> dict[str, float]:
            sizes = (np.count_nonzero(each) * (output.voxel_ml or np.nan) for each in masks)
            return dict(zip(VOLUMES, sizes, strict=True))

        own, measured = dict[str, float](), []
        for index, structure in enumerate(labels.structures):
            figures = dict.fromkeys([*MEANS, *VOLUMES], np.nan)
            if reference.drawn[index]:
                figures |= volumes(masks := pair(np.array([index])))
                if any(each.any() for each in masks) or len(labels.structures) == 1:
                    measured.append(figures := figures | compare_regions(*masks, spacing, TOLERANCE, flat) | unknown)
                else:
                    figures["false_positive_lesions"] = 0
            own |= {f"{name}_{structure.key}": value for name, value in figures.items() if labels.by_name}
        union = pair(reference.drawn)
        measured = measured or [compare_regions(*union, spacing, TOLERANCE) | unknown]
        row = {name: _mean([each[name] for each in measured]) for name in MEANS}
        row["false_positive_lesions"] *= len(measured)
        return row | volumes(union) | own

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        weights = weights * results["weight"]
        means = {
            name: weighted_mean(np.nan_to_num(results[name]), weights * np.isfinite(results[name]))
            for name in self._means
        }
        uncertainty, dice = (scipy.stats.rankdata(results[name]) for name in ("uncertainty", "dice"))

        def covariance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return weighted_mean(one * other, weights) - weighted_mean(one, weights) * weighted_mean(other, weights)

        spread = np.sqrt((covariance(uncertainty, uncertainty) * covariance(dice, dice)).round(6).clip(0))
        return means | {"uncertainty_correlation": safe_divide(covariance(uncertainty, dice), spread)}

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        shares, dice = np.linspace(0, 1, 51), results["dice"]
        by_uncertainty = dice[np.argsort(-results["uncertainty"], kind="stable")]
        rest = np.array([by_uncertainty[int(share * len(dice)) :].mean() for share in shares[:41]])
        review = {REVIEW: (shares[:41], rest)} if np.isfinite(results["uncertainty"]).all() else {}
        return {SPREAD: (shares, np.quantile(dice, shares))} | review

    def errors(self, results: Results) -> np.ndarray:
        return 1 - results["dice"]

    def caption(self, result: Mapping[str, Any]) -> str:
        false = result["false_positive_lesions"]
        return f"Dice {result['dice']:.2f}, uncertainty {result['uncertainty']:.2f}, {false:.0f} false lesion(s)"


def _mean(values: Sequence[float]) -> float:
    known = [value for value in values if np.isfinite(value)]
    return sum(known) / len(known) if known else np.nan
