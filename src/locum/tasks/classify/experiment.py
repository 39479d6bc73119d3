"""Binds the classify task to one study's settings and data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Cache
from locum.cohort.patients import Case
from locum.cohort.table import LeftOut
from locum.errors import Problems, error_location
from locum.progress import Progress
from locum.tasks.arms import Arm, Stage
from locum.tasks.classify import lessons
from locum.tasks.classify.architecture import Blueprint, build_classifier
from locum.tasks.classify.arms import define_arms
from locum.tasks.classify.data import LABELLED, PRETRAINING, TAUGHT, TEACHER, Data
from locum.tasks.classify.description import Decision, Description
from locum.tasks.classify.methods import describe_methods
from locum.tasks.classify.predictor import mean_logits, title
from locum.tasks.classify.preparation import Preparation
from locum.tasks.classify.presets import PRESETS, Schedule
from locum.tasks.classify.saliency import contact_sheet, occlusion_map
from locum.tasks.classify.scoring import ClassifyScorer
from locum.tasks.classify.settings import ClassifySettings
from locum.tasks.contract import Cohorts, Columns, Experiment, Json, Network, Tested
from locum.training.loop import TrainSpec
from locum.training.weights import is_model

WORST_SHOWN = 8


class ClassifyExperiment(Experiment):
    output_type = np.ndarray
    picture_notes = (
        "These are the saved arm's worst results. Each picture shows slices or frames as the network saw them and,"
        " below, where it looked: covering the orange places weakens its answer most."
    )

    def __init__(self, settings: ClassifySettings, data: Data) -> None:
        self._settings, self._data, self._preset = settings, data, PRESETS[settings.preset]
        self.title = title(settings.label, settings.inputs)
        self.cohorts, self.left_out, self.notes = data.cohorts, data.left_out, data.notes
        crops = [each.crop for each in (data.student, data.teacher) if each]
        self.also_reads = Columns([crop.roi for crop in crops], cells=[crop.centre for crop in crops])
        if settings.weights and is_model(settings.weights):
            self._preset = replace(self._preset, pretrains=False)
        self.arms = define_arms(self._preset, data, separate_unlabelled=settings.unlabelled is not None)
        self.scorer = ClassifyScorer(data.classes)
        self._teachers_own = {*data.cohorts.get(TEACHER, []), *data.partners.values()}

        blueprint = partial(Blueprint.of, depth=settings.depth, classes=len(data.classes))
        network = settings.network or self._preset.network
        self._student = blueprint(network, settings.weights, settings.encoder, settings.width, scans=data.student)
        self._teacher = None
        if data.teacher and not data.trained_teacher:
            network = settings.teacher_network or self._preset.teacher_network
            self._teacher = blueprint(
                network, settings.teacher_weights, settings.teacher_encoder, settings.teacher_width, scans=data.teacher
            )
        for each in filter(None, (self._student, self._teacher)):
            each.architecture.turned = self._preset.augments and each.architecture.kind == "volume"
        if saved := data.trained_teacher:
            self._teacher = Blueprint(
                saved.described.architecture, str(settings.teacher_model), class_order=saved.class_order
            )

    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        self._cache = cache
        problems = Problems()
        self._student.architecture.projected = self._preset.projected
        if self._teacher and self._settings.distil == "features":
            self._student.architecture.projected = build_classifier(self._teacher.architecture).head.in_features
        for role in dict.fromkeys(stage.kind == "teacher" for stage in stages):
            with problems.collecting(), error_location("--teacher-weights" if role else "--weights"):
                self._blueprint(is_teacher=role).fetch()

        used = dict.fromkeys(case for stage in stages for name in stage.cohorts for case in self.cohorts[name])
        problems.add(*cache.fill("Preparing scans", list(used), self._recipe, self._prepared, progress))
        problems.raise_any()
        unused = [case for case in self.cohorts[PRETRAINING] if case not in used and case.stratum is None]
        self.left_out += [
            LeftOut(case.row, "the cases", "no label, and no arm that needs none")
            for case in unused
            if case.row.table == self.cohorts[LABELLED][0].row.table
        ]

    def network(self, stage: Stage) -> nn.Module:
        return self._blueprint(is_teacher=stage.kind == "teacher").build()

    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        blueprint = self._blueprint(is_teacher=stage.kind == "teacher")
        pupil = lessons.Pupil(
            blueprint.build(), blueprint.architecture, self._schedule(stage.kind), self._preset.augments
        )
        if stage.start:
            pupil.classifier.load_state_dict(trained[stage.start].state_dict())
        cases = training[stage.cohorts[0]]
        if not stage.epochs:
            return TrainSpec.none_for(pupil.classifier)
        if stage.kind == "pretrain":
            return lessons.pretraining(pupil, cases, self._cache)
        if stage.kind in ("distil", "self_train", "smooth"):
            return self._distillation(stage, pupil, training, trained)
        return lessons.supervised(pupil, cases, self._cache)

    def _distillation(
        self, stage: Stage, pupil: lessons.Pupil, training: Cohorts, trained: Mapping[Stage, nn.Module]
    ) -> TrainSpec:
        labelled, partners = training[LABELLED], self._data.partners
        unlabelled = [case for case in training.get(TAUGHT, []) if case not in self._teachers_own]
        on_features = stage.kind == "distil" and self._settings.distil == "features"

        def opinions(about: Sequence[Case], seen: Sequence[Case]) -> dict[Case, np.ndarray]:
            assert stage.teacher
            outputs = lessons.opinions_of(trained[stage.teacher], seen, self._cache, on_features=on_features)
            return dict(zip(about, outputs, strict=True))

        paired = [case for case in (*labelled, *unlabelled) if case in partners]
        if stage.kind == "smooth":
            targets = lessons.smoothed_targets(len(self._data.classes))
        elif stage.kind == "self_train":
            targets = lessons.own_targets(opinions(paired, paired))
        elif self._settings.teacher_cases:
            targets = lessons.same_label_targets(opinions(training[TEACHER], training[TEACHER]))
        else:
            targets = lessons.own_targets(opinions(paired, [partners[case] for case in paired]))
        loss = lessons.DistillationLoss(self._settings.alpha, on_features)
        return lessons.distillation(pupil, labelled, unlabelled, targets, loss, self._cache)

    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        return lessons.infer(network, cases, self._cache)

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        return dict.fromkeys(range(min(count, WORST_SHOWN)), "") if is_saved else {}

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        assert tested.network
        prepared = np.array(self._cache[tested.case])
        return contact_sheet(prepared, occlusion_map(prepared, partial(mean_logits, [tested.network])))

    def describe_model(self, arm: Arm, decision: Json) -> Json:
        is_teacher = arm.cohort == TEACHER
        return Description(
            label=(is_teacher and self._settings.teacher_label) or self._settings.label,
            classes=self._data.classes,
            preparation=self._preparation(is_teacher=is_teacher),
            architecture=self._blueprint(is_teacher=is_teacher).architecture,
            decision=Decision(**decision),
        ).model_dump(mode="json")

    def choices(self, stages: Sequence[Stage]) -> Json:
        chosen: Json = {"schedules": {stage.kind: asdict(self._schedule(stage.kind)) for stage in stages}}
        for role in dict.fromkeys(stage.kind == "teacher" for stage in stages):
            chosen["teacher" if role else "student"] = {
                "weights": self._blueprint(is_teacher=role).source,
                "architecture": self._blueprint(is_teacher=role).architecture.model_dump(),
                "preparation": self._preparation(is_teacher=role).model_dump(),
            }
        return chosen

    def methods(self, stages: Sequence[Stage]) -> str:
        schedules = {stage.kind: self._schedule(stage.kind) for stage in stages}
        teacher = self._teacher.describe() if self._teacher else ""
        return describe_methods(self._settings, self._data, schedules, self._student.describe(), teacher)

    def _recipe(self, case: Case) -> Any:
        spacing = case in self._data.uncropped and self._preset.pretraining_spacing
        return "classify", self._preparation(is_teacher=case in self._teachers_own).model_dump(), spacing

    def _prepared(self, case: Case) -> dict[str, np.ndarray]:
        preparation = self._preparation(is_teacher=case in self._teachers_own)
        scans = preparation.crop.cleaned(preparation.read(case.row))
        if case in self._data.uncropped and self._preset.pretraining_spacing:
            return {SCANS: preparation.uncropped(case.row, scans, self._preset.pretraining_spacing)}
        return {SCANS: preparation.prepare(case.row, scans)}

    def _preparation(self, *, is_teacher: bool) -> Preparation:
        return self._data.teacher if is_teacher and self._data.teacher else self._data.student

    def _blueprint(self, *, is_teacher: bool) -> Blueprint:
        return self._teacher if is_teacher and self._teacher else self._student

    def _schedule(self, kind: str) -> Schedule:
        schedule = self._preset.schedule(kind)
        rate = {"teacher": self._settings.teacher_learning_rate, "pretrain": None}.get(
            kind, self._settings.learning_rate
        )
        return replace(schedule, learning_rate=rate or schedule.learning_rate)
