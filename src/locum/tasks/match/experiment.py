"""Binds the match task to one study's settings and data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Cache
from locum.cohort.patients import Case
from locum.errors import InputError, Problems, error_location
from locum.progress import Progress
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Cohorts, Columns, Experiment, Json, Network, Tested
from locum.tasks.match import pictures
from locum.tasks.match.architecture import build_network
from locum.tasks.match.arms import define_arms
from locum.tasks.match.crops import Crops
from locum.tasks.match.data import LABELLED, PAIRS, SYNTHETIC, UNLABELLED, read_data
from locum.tasks.match.description import Architecture, Description
from locum.tasks.match.features import finder
from locum.tasks.match.lessons import keypoint_lesson, pretraining_lesson
from locum.tasks.match.methods import describe_methods
from locum.tasks.match.pairs import PHOTOGRAPHS, POINTS, Pair, read_pair
from locum.tasks.match.predictor import TITLE, assess_pair
from locum.tasks.match.preparation import Retina, read_photographs, resized
from locum.tasks.match.presets import PRESETS, ROOTSIFT_RATIO
from locum.tasks.match.scoring import Output
from locum.tasks.match.settings import MatchSettings
from locum.tasks.match.synthetic import KINDS, second_visit
from locum.tasks.match.transform import Transform
from locum.tasks.settings import flag
from locum.training.loop import TrainSpec, seed_from
from locum.training.weights import Weights, load_pretrained, read_weights, saved_description, weights_file

if TYPE_CHECKING:
    from locum.networks.swin import Pretrainer, SwinRetina

PICTURE_SIDE = 640


class MatchExperiment(Experiment):
    title, ensembles, output_type = TITLE, False, Output
    picture_notes = "The squares alternate between the two photographs. Where the fit is right, vessels run unbroken."

    def __init__(self, settings: MatchSettings, problems: Problems, progress: Progress) -> None:
        preset = PRESETS[settings.preset]
        self._saved = saved = settings.teacher_model and Description(**saved_description(settings.teacher_model))
        method = preset.method.model_copy(update={"side": settings.side or (saved or preset).method.side})
        if saved and (
            saved.architecture.network == "rootsift"
            or (saved.method.enhancement, saved.architecture.descriptor) != (method.enhancement, preset.descriptor)
        ):
            problems.add("--teacher-model is RootSIFT, or is of the other --preset. Give a network of this preset.")
        self._settings, self._method = settings, method
        self._preset = replace(preset, method=method, crop=settings.patch or preset.crop)
        self._data = data = read_data(settings, method.side, problems, progress)
        self.cohorts, self.left_out, self.notes, self.scorer = data.cohorts, data.left_out, data.notes, data.scorer
        self.arms = define_arms(self._preset, data, trained_teacher=bool(saved))
        self.has_test_set = data.scored == PAIRS
        self.notice = "" if self.has_test_set or settings.folds == 1 else SYNTHETIC
        self.also_reads = Columns(
            [settings.vessels or "vessels"], [settings.keypoints or "keypoints", POINTS], ["scale"]
        )
        self._weights: dict[str, Weights] = {}

    def _architecture(self, stage: Stage) -> Architecture:
        settings, preset = self._settings, self._preset
        if self._saved and stage.kind == "teacher":
            return self._saved.architecture
        is_transformer = stage.stream == "student"
        return Architecture(
            network={"student": "transformer", "teacher": "cnn"}.get(stage.stream, "rootsift"),
            light=preset.light,
            width=settings.width if is_transformer else settings.teacher_width or preset.teacher_width,
            kernels=settings.kernels if stage.kind == "teacher" else [],
            dropout=settings.dropout if is_transformer and stage.kind != "no_dropout" else 0,
            descriptor=preset.descriptor,
        )

    def _description(self, stage: Stage) -> Description:
        ratio = ROOTSIFT_RATIO if stage.kind == "rootsift" else self._method.ratio
        return Description(
            architecture=self._architecture(stage), method=self._method.model_copy(update={"ratio": ratio})
        )

    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        self._images, problems = cache, Problems()
        for stage in (stage for stage in stages if stage.epochs and stage.kind != "plain_cnn"):
            option = "teacher_weights" if stage.stream == "teacher" else "weights"
            if (source := getattr(self._settings, option) or "none").lower() != "none":
                with problems.collecting(), error_location(flag(option)):
                    if not Path(source).is_file():
                        raise InputError("name the network-0.safetensors of a match model, or 'none'.")
                    self._weights[stage.name] = read_weights(Path(source))
                    self.network(stage)
        if self._settings.teacher_model:
            self._weights["teacher"] = read_weights(weights_file(self._settings.teacher_model))

        def prepared(case: Case) -> dict[str, np.ndarray]:
            return {SCANS: Retina.of(self._photograph(case), self._method.side).enhanced(self._method.enhancement)}

        cases = [*self.cohorts[LABELLED], *self.cohorts[UNLABELLED]]
        recipe = ["match", self._method.side, self._method.enhancement]
        problems.add(*cache.fill("Preparing photographs", cases, lambda case: recipe, prepared, progress))
        problems.raise_any()

    def _photograph(self, case: Case) -> np.ndarray:
        [scan] = read_photographs(case.row, self._settings.inputs).values()
        return scan.array

    def network(self, stage: Stage) -> nn.Module:
        network = build_network(self._architecture(stage))
        if stage.name in self._weights:
            load_pretrained(network, self._weights[stage.name])
        if stage.kind != "pretrain":
            return network
        from locum.networks.swin import Pretrainer

        return Pretrainer(cast("SwinRetina", network))

    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        network, preset = self.network(stage), self._preset
        if not stage.epochs:
            return TrainSpec.none_for(network)
        cases = [*training[LABELLED], *training[UNLABELLED]]
        crops = Crops(self._images, cases, self._data.keypoints, preset.crop, preset.views)
        rate = self._settings.learning_rate or preset.learning_rates[stage.stream]
        if stage.kind == "pretrain":
            return pretraining_lesson(network, crops, preset, rate)
        if stage.start:
            encoder = cast("Pretrainer", trained[stage.start]).network.unetr.swinViT
            cast("SwinRetina", network).unetr.swinViT.load_state_dict(encoder.state_dict())
        return keypoint_lesson(network, trained[stage.teacher] if stage.teacher else None, crops, preset, rate)

    def _pair(self, case: Case) -> Pair:
        if self.has_test_set:
            return read_pair(case.row)
        random = np.random.default_rng(seed_from(self._settings.seed, case.row.case))
        return second_visit(self._photograph(case), KINDS[case.stratum or 0], random)

    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        described = self._description(arm.stage)
        find = finder(network, described)
        return [assess_pair(self._pair(case), find, described) for case in cases]

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        return {count // 2: "Median", 0: "Worst"}

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        scans, transform = self._pair(tested.case).scans, tested.output.registration.transform
        (fixed, to_fixed), (moving, to_moving) = (
            resized(pictures.for_show(scans[name].array), PICTURE_SIDE / max(scans[name].shape)) for name in PHOTOGRAPHS
        )
        as_given = Transform.projective(np.eye(3), np.zeros(2))
        onto = transform.between(np.linalg.inv(to_moving), to_fixed) if transform else as_given
        return pictures.checkerboard(fixed, pictures.warped(moving, onto, fixed.shape)) / 255

    def describe_model(self, arm: Arm, decision: Json) -> Json:
        return self._description(arm.stage).model_dump(mode="json")

    def choices(self, stages: Sequence[Stage]) -> Json:
        preset = asdict(self._preset) | {"method": self._method.model_dump()}
        return {"preset": preset} | {stage.name: self._architecture(stage).model_dump() for stage in stages}

    def methods(self, stages: Sequence[Stage]) -> str:
        return describe_methods(self._settings, self._preset, stages)
