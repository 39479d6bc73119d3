"""Finds lesions: synthesises the healthy target by Monte Carlo dropout, and scores the real one's difference."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from locum.cohort.output import write_csv
from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import InputError, quoted_list
from locum.evidence.segmentation import connected_components
from locum.images.geometry import crop_or_pad
from locum.images.overlays import draw_masks, to_rgb, upscale
from locum.images.patches import SIDE_MULTIPLE, round_up_side
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.inference.sliding_window import Network
from locum.preprocessing.normalisation import with_channels
from locum.tasks.anomaly.config import DROPOUT_CHANNELS, AnomalyConfig, GeneratorNetwork, Postprocessing, Synthesis
from locum.tasks.anomaly.data import CONTRADICTION, NO_LESION, WITH_LESION, marked_healthy
from locum.tasks.anomaly.region import CroppedCase, load_cropped
from locum.tasks.anomaly.threshold_sweep import ThresholdSweep
from locum.tasks.contract import DynamicAxis, Gallery, Inference, Json, Predictor
from locum.tasks.masks import map_cell, structure_cells, volume_ml

SYNTHETIC = "SYNTHETIC: made by a network, not a scan of the patient"
LESION_COLUMNS = ("lesion", "voxels", "volume_ml", "x", "y", "z", "confidence")
BATCH_PIXELS = 2**18  # Over slices and samples.
MIN_PICTURE_SIDE = 192


def dropout_factors(plan: Synthesis, dropout: float) -> np.ndarray:
    """Give each channel's factor as samples × 1 × channels. They are seeded, and drop each channel equally often."""
    ranks = np.random.default_rng(plan.seed).permuted(np.indices((plan.samples, 1, DROPOUT_CHANNELS))[0], axis=0)
    kept = ranks >= min(round(dropout * plan.samples), plan.samples - 1)
    return kept / kept.mean()


def synthesise(
    networks: Sequence[Network], sources: np.ndarray, generator: GeneratorNetwork, plan: Synthesis
) -> tuple[np.ndarray, np.ndarray]:
    """Give the healthy image of sequences × slices × rows × columns, and its uncertainty as a standard deviation.

    Each network's own variance is averaged, so that a threshold chosen with one network holds for the ensemble.
    """
    (slices, rows, columns), context = sources.shape[1:], generator.context
    sides = [round_up_side(rows), round_up_side(columns)]
    padded = crop_or_pad(sources, np.array([-context, 0, 0]), np.array([slices + 2 * context, *sides]))
    kept = dropout_factors(plan, generator.dropout)
    batch_size = max(1, BATCH_PIXELS // plan.samples // math.prod(sides))
    total = np.zeros((3, slices, *sides), np.float32)
    for start in range(0, slices, batch_size):
        centres = range(start, min(start + batch_size, slices))
        batch = np.stack([padded[:, centre : centre + 2 * context + 1] for centre in centres])
        for network in networks:
            total[:, start : centres.stop] += network(batch, kept, np.array(plan.injection))
    healthy, variance, error = total[:, :, :rows, :columns] / len(networks)
    return healthy, np.sqrt(variance + error**2 if generator.predicts_error else variance)


def score_map(difference: np.ndarray, uncertainty: np.ndarray, region: np.ndarray, plan: Postprocessing) -> np.ndarray:
    """Turn real − healthy into a score from 0 to 1 within the region. All arrays are slices × rows × columns."""
    signed = {"bright": np.positive, "dark": np.negative, "either": np.abs}[plan.lesions](difference)
    score = np.tanh(signed.clip(0) / plan.saturation)
    if plan.gate == "hard":
        score = score * (uncertainty <= np.percentile(uncertainty[region], plan.gate_percentile))
    elif plan.gate == "soft":  # A voxel that is less certain than the median is weighted by its inverse variance.
        median = max(np.median(uncertainty[region]), 1e-12)
        score = score * (median / np.maximum(uncertainty, median)) ** 2
    score = ndimage.gaussian_filter(score * region, plan.smoothing)
    score = ndimage.grey_closing(score, (1, plan.closing, plan.closing))
    score = ndimage.grey_opening(score, (1, plan.opening, plan.opening))
    [box], central = ndimage.find_objects(region.view(np.uint8)), np.zeros_like(region)
    rims = (int((side.stop - side.start) * (1 - plan.central_share) / 2 + 1e-6) for side in box)
    central[*(slice(side.start + rim, side.stop - rim) for side, rim in zip(box, rims, strict=True))] = True
    return score.clip(0, 1) * (region & central)


def list_lesions(mask: np.ndarray, score: np.ndarray, target: Scan) -> list[Json]:
    """List a mask's components, most confident first. A centre is in RAS mm, or is a picture's column and row."""
    components, count = connected_components(mask)
    component, places, scores, rows = components[mask], np.argwhere(mask), score[mask], []
    for inside in (component == number for number in range(1, count + 1)):
        centre, voxels = places[inside].mean(axis=0), int(inside.sum())
        place = apply_affine(target.affine, centre) if target.kind == "volume" else centre[:0:-1]
        rows.append(
            {"voxels": voxels, "volume_ml": volume_ml(voxels, target)}
            | dict(zip("xyz", place.round(2).tolist(), strict=False))
            | {"confidence": round(float(scores[inside].max()), 4)}
        )
    rows.sort(key=lambda row: row["confidence"] or 0, reverse=True)
    return [{"lesion": number} | row for number, row in enumerate(rows, 1)]


@dataclass(frozen=True, eq=False)
class AnomalyMaps(Inference):
    case: CroppedCase  # The maps are on its grid.
    healthy: np.ndarray
    uncertainty: np.ndarray
    score: np.ndarray


def _gallery_ranks(count: int) -> dict[int, str]:
    ranks = {count - 1: "Best", 3 * count // 4: "Upper quartile", count // 2: "Median", count // 4: "Lower quartile"}
    return ranks | {min(1, count - 1): "Second worst", 0: "Worst"}


class AnomalyPredictor(Predictor):
    writes = ("mask", "score_map", "uncertainty_map", "lesions", "volume_ml", "lesion_table")
    extras = ("synthetic",)
    gallery = Gallery(
        "From left to right: the first source, the real target, the synthetic healthy target, their difference, the"
        " uncertainty, and the mask in orange with any reference outlined in blue.",
        _gallery_ranks,
    )

    def __init__(self, config: AnomalyConfig) -> None:
        target, *sources = config.preprocessing.columns
        self._config, self.reference_column = config, config.mask
        self.reads = [target, *sources, *filter(None, [config.roi])]
        self.title = f"Finding lesions in '{target}' by comparison with {quoted_list(sources)}"
        if config.network:
            side = DynamicAxis(SIDE_MULTIPLE)
            scans = (DynamicAxis(), len(sources), 2 * config.network.context + 1, side, side)
            self.input_shapes = [scans, (config.synthesis.samples, 1, DROPOUT_CHANNELS), ()]

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> AnomalyMaps:
        config = self._config
        case = load_cropped(row, config.preprocessing, config.region, config.roi, reference_column)
        if case.native_lesions.any() and marked_healthy(row, config.healthy):
            raise InputError(f"{row.place(reference_column)}: {CONTRADICTION}")
        healthy = uncertainty = np.zeros(case.grid.shape, np.float32)
        if (
            not config.network
            and config.preprocessing.channels[0].keeps_scale
            and not config.region.centres_quantitative
        ):
            healthy = healthy + np.median(case.scans[0][case.region])
        if config.network:
            healthy, uncertainty = synthesise(networks, case.scans[1:], config.network, config.synthesis)
        score = score_map(case.scans[0] - healthy, uncertainty, case.region, config.postprocessing)
        return AnomalyMaps(row, case.loaded.scans, case, healthy, uncertainty, score)

    def to_cells(self, inference: AnomalyMaps, stem: Path | None, extras: Collection[str]) -> Json:
        case, target, score = inference.case, inference.case.loaded.lead, inference.case.to_native(inference.score)
        lesions = list_lesions(mask := self._mask(score), score, target)
        cells: Json = {
            "mask": map_cell(mask.view(np.uint8), target, stem),
            "score_map": map_cell(score, target, stem, ".score"),
            "uncertainty_map": map_cell(case.to_native(inference.uncertainty), target, stem, ".uncertainty"),
            "lesions": len(lesions),
            "volume_ml": volume_ml(int(mask.sum()), target),
            "lesion_table": stem.with_name(f"{stem.name}.lesions.csv") if stem else lesions,
        }
        if stem:
            write_csv(cells["lesion_table"], lesions, LESION_COLUMNS)
        if "synthetic" in extras:  # Matching quantiles undoes any monotone scaling, and gives the target's own units.
            both = case.scans[0][case.region], with_channels(target.channels, 1)[0][case.native_region]
            scaled, native = (np.quantile(each.astype(np.float32), np.linspace(0, 1, 101)) for each in both)
            synthetic = case.to_native(np.interp(inference.healthy, scaled, native))
            cells["synthetic"] = map_cell(synthetic, target, stem, ".synthetic", SYNTHETIC)
        cells |= structure_cells(Mask.of_classes(mask.view(np.uint8), ["Lesion"], [[0]], target), target, stem)
        if case.unseen > self._config.region.max_unseen:
            unseen = f"{case.unseen:.0%} of the region was not searched, since a scan does not cover it."
            cells["warning"] = f"{cells.get('warning', '')} {unseen}".strip()
        return cells

    def assess(self, inference: AnomalyMaps) -> ThresholdSweep:
        case, target = inference.case, inference.case.loaded.lead
        voxel_size = (self._config.preprocessing.in_ml and target.voxel_mm3) or 1.0
        maps = case.to_native(inference.score), case.native_region, case.native_lesions, case.native_healthy
        return ThresholdSweep.of(*maps, voxel_size, self._config.thresholding.thresholds)

    def has_reference(self, row: Row, column: str) -> bool:
        return bool(row[column] or marked_healthy(row, self._config.healthy))

    def to_case(self, inference: AnomalyMaps, case: Case) -> Case:
        return replace(case, stratum=WITH_LESION if inference.case.native_lesions.any() else NO_LESION)

    def illustrate(self, inference: AnomalyMaps) -> np.ndarray:
        """Draw every step for the slice with the most lesion or, in a healthy scan, with the highest scores."""
        from matplotlib import colormaps

        case, lesions = inference.case, inference.case.from_native(inference.case.native_lesions)
        index = int((lesions if lesions.any() else inference.score).sum(axis=(1, 2)).argmax())
        factor = math.ceil(MIN_PICTURE_SIDE / max(case.grid.shape[1:]))
        maps = *case.scans[:2], inference.healthy, inference.uncertainty
        real, source, healthy, uncertainty = (upscale(each[index], factor) for each in maps)
        inside = case.region[index].repeat(factor, 0).repeat(factor, 1)[..., None]
        (low, high), most = np.percentile(real, (1, 99.5)), np.percentile(inference.uncertainty[case.region], 99)
        panels = [
            to_rgb(source[None], *np.percentile(source, (1, 99.5))),
            shown := to_rgb(real[None], low, high),
            inside * to_rgb(healthy[None], low, high),
            inside * colormaps["RdBu_r"](0.5 + (real - healthy) / max(high - low, 1e-6))[..., :3],
            inside * colormaps["viridis"](uncertainty / max(most, 1e-6))[..., :3],
            draw_masks(shown, lesions[index], self._mask(inference.score[index]), factor),
        ]
        return np.hstack(panels)

    def _mask(self, score: np.ndarray) -> np.ndarray:
        assert self._config.operating_point
        return score.astype(float) > self._config.operating_point.threshold  # The sweep compares in float64 too.
