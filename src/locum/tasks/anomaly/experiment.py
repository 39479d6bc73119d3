"""Binds the anomaly task to one study's settings and data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Cache
from locum.cohort.patients import Case, link_patients
from locum.cohort.preparation import pack_grids, unpack_grids
from locum.errors import InputError, Problems, error_location, quoted_list
from locum.images.patches import round_up_side
from locum.progress import Progress
from locum.tasks.anomaly import lessons
from locum.tasks.anomaly.architecture import build_generator, describe_network
from locum.tasks.anomaly.arms import CHANGES, HEALTHY_THRESHOLD, define_arms
from locum.tasks.anomaly.data import HEALTHY, SCORED, Data
from locum.tasks.anomaly.description import Architecture, Decision, Description, Method
from locum.tasks.anomaly.methods import describe_methods
from locum.tasks.anomaly.patches import HealthyPatches
from locum.tasks.anomaly.pictures import side_by_side
from locum.tasks.anomaly.postprocessing import Maps, find_maps
from locum.tasks.anomaly.predictor import title
from locum.tasks.anomaly.preparation import Cropped, crop, mask_on
from locum.tasks.anomaly.presets import PRESETS, VALIDATION_SHARE
from locum.tasks.anomaly.references import Reference
from locum.tasks.anomaly.scoring import AnomalyScorer
from locum.tasks.anomaly.settings import AnomalySettings
from locum.tasks.anomaly.trials import Trials
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Cohorts, Columns, Experiment, Json, Network, Tested
from locum.training.loop import TrainSpec
from locum.training.weights import IMAGENET, Weights, choose_start, get_weights

PATCH_SIDES = (32, 256)  # The least and the most.


class AnomalyExperiment(Experiment):
    helper, output_type = "generator", Trials
    picture_notes = (
        "From left to right: the first source, the real target, the synthetic healthy target, their difference, the"
        " uncertainty, and the mask in orange with any reference outlined in blue."
    )

    def __init__(self, settings: AnomalySettings, data: Data) -> None:
        self._settings, self._data, self._preset = settings, data, PRESETS[settings.preset]
        self.title = title(settings.target, settings.inputs)
        self.cohorts, self.left_out, self.notes = data.cohorts, data.left_out, data.notes
        self.arms = define_arms(self._preset, data)
        self.scorer = AnomalyScorer(settings.false_positives, in_mm=data.preparation.spacing is not None)
        pretrained = self._preset.pretrained
        standard = IMAGENET if pretrained else "none"
        self._source, encoder = choose_start(settings.weights, settings.encoder, standard, on_timm=pretrained)
        self._weights: Weights | None = None
        self._plan = Architecture(
            network="light" if pretrained else "plain",
            encoder=encoder,
            width=settings.width,
            sources=len(settings.inputs),
            context=int(pretrained and data.preparation.plane is not None),
            dropout=self._preset.dropout,
        )
        self.also_reads = Columns(masks=[data.mask, settings.roi])

    def _architecture(self, stage: Stage) -> Architecture:
        return self._plan.model_copy(update={"network": "uniform", "context": 0} if stage.kind == "uniform" else {})

    def _method(self, arm: Arm) -> Method:
        given = {"lesions": self._settings.lesions, "opening": self._settings.opening}
        return Method(**asdict(self._preset) | given | CHANGES.get(arm.name, {}))

    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        self._scans, self._regions, self._own = cache, cache.part("regions"), cache.part("references")
        problems = Problems()
        if any(stage.epochs for stage in stages):
            with problems.collecting(), error_location("--weights"):
                self._weights = get_weights(self._source)
                build_generator(self._plan, self._weights)
        cases, data = self.cohorts[SCORED], self._data
        recipe = ["anomaly", data.preparation.model_dump(), data.mask, self._settings.roi, self._preset.scaling]
        problems.add(*cache.fill("Preparing scans", cases, lambda case: recipe, self._prepared, progress))
        problems.raise_any()
        self._grids = {case: unpack_grids(cache.part("grids")[case]) for case in cases}  # Cropped, and own.
        self._healthy_areas = {case: np.array(cache.part("healthy")[case]) for case in cases}
        widths = [max(cropped.shape[1:]) for cropped, *_ in self._grids.values()]
        self._side = int(np.clip(round_up_side(self._preset.patch_share * np.median(widths)), *PATCH_SIDES))

    def _prepared(self, case: Case) -> dict[str, np.ndarray]:
        preparation = self._data.preparation
        aligned = preparation.read(case.row, self._data.mask, self._settings.roi)
        cropped = crop(case.row, aligned, preparation, self._preset.scaling)
        lesions = mask_on(aligned.mask, cropped.own_grid) if aligned.mask else np.zeros_like(cropped.own_region)
        healthy = Reference(lesions, cropped.own_grid, preparation.plane, aligned.lead.in_mm).healthy_slices(
            cropped.grid
        )
        return {
            SCANS: cropped.scans,
            "regions": cropped.region,
            "references": np.stack([cropped.own_region, lesions]),
            "grids": pack_grids(cropped.grid, cropped.own_grid, aligned.lead.in_mm),
            "healthy": np.count_nonzero(cropped.region, axis=(1, 2)) * healthy,
        }

    def _cropped(self, case: Case) -> Cropped:
        grid, own, _ = self._grids[case]
        return Cropped(np.array(self._scans[case]), np.array(self._regions[case]), grid, self._own[case][0], own, 0)

    def _reference(self, case: Case) -> Reference:
        _, own, in_mm = self._grids[case]
        return Reference(np.array(self._own[case][1]), own, self._data.preparation.plane, in_mm)

    def _split(self, cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
        """Those to train on, and those of the validation patients."""
        usable = [case for case in cases if self._healthy_areas[case].any()]
        patient = link_patients(usable).of if usable else {}
        if (count := len(set(patient.values()))) < 2:
            lacking = [case.row.case for case in cases if case not in patient]
            raise InputError(
                f"Training needs healthy slices of two patients, and a fold has those of {count}"
                + (f": {quoted_list(lacking)} have none inside their regions" if lacking else "")
                + ". Add healthy scans, or raise --folds."
            )
        held = np.random.default_rng(self._settings.seed).permutation(count)[: math.ceil(VALIDATION_SHARE * count)]
        return [case for case in usable if patient[case] not in held], [c for c in usable if patient[c] in held]

    def validation_cases(self) -> Sequence[Case]:
        return self._split(self.cohorts[HEALTHY])[1]

    def network(self, stage: Stage) -> nn.Module:
        return build_generator(self._architecture(stage), self._weights)

    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        plan, generator = self._architecture(stage), self.network(stage)
        if not stage.epochs:
            return TrainSpec.none_for(generator)
        fitted, validation = (
            HealthyPatches(
                self._scans, self._regions, {case: self._healthy_areas[case] for case in part}, self._side, plan.context
            )
            for part in self._split(training[HEALTHY])
        )
        is_ct = [each.is_ct for each in self._data.preparation.inputs[1:]]
        rate, has_adversary = self._settings.learning_rate or self._preset.learning_rate, stage.kind == "gan"
        return lessons.lesson(
            generator, plan, self._preset, fitted, validation, is_ct, has_adversary=has_adversary, learning_rate=rate
        )

    def _maps(self, arm: Arm, network: Network, cropped: Cropped) -> Maps:
        return find_maps([network], cropped, self._architecture(arm.stage), self._method(arm))

    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        outputs = []
        for case in cases:
            cropped, uses_masks = self._cropped(case), arm.name != HEALTHY_THRESHOLD
            score = self._maps(arm, network, cropped).score
            outputs.append(self._reference(case).trials(score, cropped, masks_set_threshold=uses_masks))
        return outputs

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        ranks = {count - 1: "Best", 3 * count // 4: "Upper quartile", count // 2: "Median"}
        return ranks | {count // 4: "Lower quartile", min(1, count - 1): "Second worst", 0: "Worst"} if is_saved else {}

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        assert tested.network
        cropped = self._cropped(tested.case)
        maps = self._maps(arm, tested.network, cropped)
        lesions = cropped.from_own_grid(self._reference(tested.case).lesions)
        return side_by_side(cropped, maps, maps.score > tested.decision["threshold"], lesions)

    def describe_model(self, arm: Arm, decision: Json) -> Json:
        return Description(
            mask=self._data.mask or "mask",
            healthy=self._settings.healthy,
            roi=self._settings.roi,
            preparation=self._data.preparation,
            scaling=self._preset.scaling,
            architecture=self._architecture(arm.stage),
            method=self._method(arm),
            false_positives=self._settings.false_positives,
            decision=Decision(**decision),
        ).model_dump(mode="json")

    def choices(self, stages: Sequence[Stage]) -> Json:
        return {
            "preset": asdict(self._preset),
            "preparation": self._data.preparation.model_dump(),
            "generator": {"weights": self._source, "architecture": self._plan.model_dump(), "patch": self._side},
        }

    def methods(self, stages: Sequence[Stage]) -> str:
        network = describe_network(self._plan, self._source) if any(stage.epochs for stage in stages) else None
        return describe_methods(self._settings, self._data, network, self._side)
