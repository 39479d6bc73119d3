"""Binds the segment task to one study's settings and data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Any, cast

import numpy as np
from torch import nn

from locum.cohort.cache import SCANS, Cache
from locum.cohort.patients import Case
from locum.cohort.preparation import Grid, pack_grids, unpack_grids
from locum.cohort.table import LeftOut
from locum.errors import InputError, Problems, error_location
from locum.images.geometry import regrid
from locum.networks.arrays import as_function
from locum.networks.unet import Segmenter
from locum.progress import Progress
from locum.tasks.arms import Arm, Stage
from locum.tasks.contract import Cohorts, Columns, Experiment, Json, Network, Tested
from locum.tasks.segment import lessons
from locum.tasks.segment.architecture import build_segmenter, describe_network
from locum.tasks.segment.arms import define_arms
from locum.tasks.segment.data import LABELLED, PARTIAL, TAUGHT, TEACHER, TEACHER_SCORED, Data
from locum.tasks.segment.description import Architecture, Decision, Description
from locum.tasks.segment.labels import UNKNOWN
from locum.tasks.segment.layout import ENLARGEMENTS
from locum.tasks.segment.methods import describe_methods
from locum.tasks.segment.overlays import overlay
from locum.tasks.segment.patches import Patches, Source, can_mirror
from locum.tasks.segment.postprocessing import Guess, harmless_decision
from locum.tasks.segment.predictor import title
from locum.tasks.segment.presets import PRESETS, TRANSFERS, transferred_layers
from locum.tasks.segment.scoring import Output, SegmentScorer
from locum.tasks.segment.settings import SegmentSettings
from locum.tasks.segment.standins import find_stand_ins
from locum.tasks.segment.windows import probabilities
from locum.training.loop import TrainSpec
from locum.training.weights import (
    IMAGENET,
    Weights,
    choose_start,
    get_weights,
    load_pretrained,
    read_weights,
    safetensors_bytes,
    weights_file,
)

CONTEXT = 1
PAPERS_NETWORKS = {"student": "plain", "teacher": "fused"}
OPTIONAL_DROP = 0.5
LEAST_LABELLED_SHARE = 0.3  # Of a batch, however many cases the teacher labels.
MOST_PARTIAL_SHARE = 0.25
TAUGHT_SHARE = 0.5  # Of a batch. Looking at all of it would make the teacher a third of the student's step.


@dataclass
class _Role:
    """The student's network, or the teacher's, as it is before any training."""

    reading: lessons.Reading
    architecture: Architecture
    source: str
    weights: Weights | None = None


@dataclass(frozen=True)
class _Geometry:
    prepared: Grid
    own: Grid
    in_mm: bool


class SegmentExperiment(Experiment):
    output_type = Output
    picture_notes = (
        "The reference is outlined in blue, and the prediction is orange, on the slices with most of either."
    )

    def __init__(self, settings: SegmentSettings, data: Data) -> None:
        self._settings, self._data, self._preset = settings, data, PRESETS[settings.preset]
        self._preparation = data.layout.preparation
        self.title = title(settings.mask, settings.inputs)
        self.cohorts, self.left_out, self.notes = data.cohorts, data.left_out, data.notes
        self.arms = define_arms(self._preset, data)
        self.scorer = SegmentScorer(data.labels, in_mm=self._preparation.spacing is not None)
        self.also_reads = Columns(masks=[settings.mask])

        drops = [0.0] * len(settings.inputs) + [OPTIONAL_DROP] * len(settings.optional_inputs)
        reading = lessons.Reading(settings.inputs + settings.optional_inputs, drops)
        self._roles = {"student": self._role("student", reading, settings.weights, settings.encoder)}
        reading = lessons.Reading(settings.teacher_inputs, [0.0] * len(settings.teacher_inputs))
        if data.trained_teacher:
            self._roles["teacher"] = _Role(reading, data.trained_teacher.architecture, str(settings.teacher_model))
        elif settings.teacher_inputs:
            inherited = settings.weights if self._preset.pretrained and not settings.teacher_encoder else None
            weights, encoder = settings.teacher_weights or inherited, settings.teacher_encoder or settings.encoder
            self._roles["teacher"] = self._role("teacher", reading, weights, encoder)

    def _role(self, name: str, reading: lessons.Reading, weights: str | None, encoder: str | None) -> _Role:
        layout, pretrained = self._data.layout, self._preset.pretrained
        source, encoder = choose_start(weights, encoder, IMAGENET if pretrained else "none", on_timm=pretrained)
        architecture = Architecture(
            network="light" if pretrained else PAPERS_NETWORKS[name],
            encoder=encoder,
            width=self._settings.width,
            channels=[each.channels for each in self._preparation.only(reading.columns).inputs],
            outputs=len(self._data.labels.values) + 1,
            volumetric=layout.dimensions == "3d",
            context=CONTEXT if layout.dimensions == "slices" else 0,
            patch=layout.patch,
            enlargement=ENLARGEMENTS[name] if layout.enlarges and pretrained and not self._settings.width else 1,
        )
        return _Role(reading, architecture, source)

    def prepare(self, stages: Sequence[Stage], cache: Cache, progress: Progress) -> None:
        self._scans, self._masks, self._references = cache, cache.part("masks"), cache.part("references")
        problems = Problems()
        for name in dict.fromkeys(stage.stream for stage in stages if stage.epochs):
            role = self._roles[name]
            with problems.collecting(), error_location("--teacher-weights" if name == "teacher" else "--weights"):
                role.weights = get_weights(role.source)
                build_segmenter(role.architecture, role.weights)
        encoders = {(role.architecture.encoder, role.architecture.width) for role in self._roles.values()}
        if len(encoders) > 1 and any(stage.kind in TRANSFERS.keys() - {"m1"} for stage in stages):
            problems.add("The student matches the teacher's layers, so both need one kind of encoder. Name the same.")

        trained_on = {case for stage in stages for name in stage.cohorts for case in self.cohorts[name]}
        cases = dict.fromkeys(case for cohort in self.cohorts.values() for case in cohort)
        needed = [case for case in cases if case in trained_on or case.stratum is not None]
        recipe = ["segment", self._preparation.model_dump(), self._settings.mask, self._data.labels.model_dump()]
        problems.add(
            *cache.fill("Preparing scans", needed, lambda case: [recipe, case.stratum], self._prepared, progress)
        )
        problems.raise_any()
        self._geometry = {case: _Geometry(*unpack_grids(cache.part("grids")[case])) for case in needed}
        unused = [case for case in cases if case not in self._geometry]
        self.left_out += [LeftOut(case.row, "the cases", "no mask, and no arm that needs none") for case in unused]

    def _prepared(self, case: Case) -> dict[str, np.ndarray]:
        row, column = case.row, self._settings.mask
        aligned = self._preparation.read(row, None if case.stratum is None else column)
        own, grid = Grid.of(aligned.lead), self._preparation.grid(aligned.lead)
        arrays = {SCANS: self._preparation.prepare(row, aligned), "grids": pack_grids(grid, own, aligned.lead.in_mm)}
        if aligned.mask:
            arrays["references"] = self._data.labels.classes(aligned.mask, own.affine, own.shape)
            arrays["masks"] = self._data.labels.classes(aligned.mask, grid.affine, grid.shape)
            if (arrays["masks"] == UNKNOWN).all():
                raise InputError(f"{row.place(column)}: the drawn slices fall between the scan's. Draw on the scan's.")
        return arrays

    def network(self, stage: Stage) -> Segmenter:
        role = self._roles[stage.stream]
        segmenter = build_segmenter(role.architecture, role.weights)
        if not stage.epochs:
            load_pretrained(segmenter, read_weights(weights_file(role.source)))
        return segmenter

    def lesson(self, stage: Stage, training: Cohorts, trained: Mapping[Stage, nn.Module]) -> TrainSpec:
        role, labelled = self._roles[stage.stream], training[stage.cohorts[0]]
        segmenter = self.network(stage)
        if not stage.epochs:
            return TrainSpec.none_for(segmenter)
        annotated = dict.fromkeys([*self.cohorts[LABELLED], *self.cohorts.get(TEACHER, [])])
        segmenter.mirrors.fill_(can_mirror((self._masks[case] for case in annotated), role.architecture.outputs))

        sources, teaching = [Source(labelled, self._masks, 1)], None
        if partial := training.get(PARTIAL):
            share = min(len(partial) / len(labelled), MOST_PARTIAL_SHARE / (1 - MOST_PARTIAL_SHARE))
            sources.append(Source(partial, self._masks, share))
        if stage.teacher and (taught := training[TAUGHT]):
            share = min(len(taught) / len(labelled), 1 / LEAST_LABELLED_SHARE - 1)
            sources.append(Source(taught, self._labels_from(stage.teacher, trained[stage.teacher], training), share))
        if stage.teacher and stage.kind != "self_train":
            teaching = self._teaching(stage.kind, cast(Segmenter, trained[stage.teacher]), labelled)

        patches = Patches(self._scans, sources, role.architecture)
        rate = self._settings.learning_rate or self._preset.learning_rates[stage.stream]
        return lessons.lesson(
            segmenter, role.reading, teaching, patches, self._preparation, batch=stage.batch, learning_rate=rate
        )

    def _teaching(self, kind: str, teacher: Segmenter, labelled: Sequence[Case]) -> lessons.Teaching:
        teacher.eval().requires_grad_(False)
        theirs, sides = self._settings.teacher_inputs, teacher.enlarged(self._data.layout.patch[1:])
        if kind in TRANSFERS:
            layers = transferred_layers(kind, len(teacher.unet.encoder.widths))
            return lessons.Teaching(teacher.unet, sides, theirs, layers, {})
        own = self._roles["student"].reading.columns
        stand_ins = find_stand_ins(own, theirs, labelled, self._preparation, self._scans, self._masks)
        return lessons.Teaching(teacher.unet, sides, theirs, (), stand_ins, TAUGHT_SHARE)

    def _labels_from(self, stage: Stage, network: nn.Module, training: Cohorts) -> Cache:
        """Masks for the cases that have none. Arms that share a teacher share these too."""
        role, classes = self._roles[stage.stream], len(self._data.labels.values)
        decision = harmless_decision((self._masks[case] for case in training[LABELLED]), classes)
        weights = sha256(safetensors_bytes(network.state_dict())).hexdigest()
        recipe = [weights, role.architecture.model_dump(), decision.model_dump()]

        def labelled(case: Case) -> dict[str, np.ndarray]:
            return {"labels": Guess.of(self._probabilities(role, as_function(network), case)).mask(decision)}

        masks = Cache(self._scans.folder, self._scans.contents, "labels")
        for case in training[TAUGHT]:
            masks.store(case, [self._scans.entries[case].name, *recipe], labelled)
        return masks

    def _probabilities(self, role: _Role, network: Network, case: Case, withheld: Sequence[str] = ()) -> np.ndarray:
        scans = self._scans[case][self._preparation.channels_of(role.reading.columns)]
        scans[self._preparation.only(role.reading.columns).channels_of(withheld)] = 0
        return probabilities([network], scans, role.architecture)

    def outputs(self, arm: Arm, network: Network, cases: Sequence[Case]) -> Sequence[Any]:
        role, given = self._roles[arm.stage.stream], self._data.combinations.get(arm.cohort, ())
        optional = [] if arm.cohort == TEACHER_SCORED else self._settings.optional_inputs
        outputs = []
        for case in cases:
            found = self._probabilities(role, network, case, [column for column in optional if column not in given])
            geometry, reference = self._geometry[case], np.array(self._references[case])
            guess = Guess.of(found, geometry.prepared, geometry.own)
            outputs.append(Output.of(guess, reference, geometry.own, len(found), in_mm=geometry.in_mm))
        return outputs

    def gallery(self, count: int, *, is_saved: bool) -> Mapping[int, str]:
        return {count - 1: "Best", count // 2: "Median", 0: "Worst"}

    def illustrate(self, arm: Arm, tested: Tested) -> np.ndarray:
        case, geometry = tested.case, self._geometry[tested.case]
        mask = tested.output.unpack()[0].mask(Decision(**tested.decision))
        predicted = regrid(mask, geometry.own.affine, geometry.prepared.affine, geometry.prepared.shape, outside=0)
        shown = self._preparation.channels_of(self._roles[arm.stage.stream].reading.columns[:1])
        return overlay(self._scans[case][shown], np.array(self._masks[case]), predicted)

    def describe_model(self, arm: Arm, decision: Json) -> Json:
        role = self._roles[arm.stage.stream]
        preparation = self._preparation.only(role.reading.columns)
        return Description(
            mask=self._settings.mask,
            labels=self._data.labels,
            optional=[] if arm.cohort == TEACHER_SCORED else preparation.columns[len(self._settings.inputs) :],
            preparation=preparation,
            architecture=role.architecture,
            decision=Decision(**decision),
        ).model_dump(mode="json")

    def choices(self, stages: Sequence[Stage]) -> Json:
        roles = {stage.stream: self._roles[stage.stream] for stage in stages}
        return {
            "preset": asdict(self._preset),
            "preparation": self._preparation.model_dump(),
            "labels": self._data.labels.model_dump(),
        } | {
            name: {"weights": role.source, "architecture": role.architecture.model_dump()}
            for name, role in roles.items()
        }

    def methods(self, stages: Sequence[Stage]) -> str:
        networks = {name: describe_network(role.architecture, role.source) for name, role in self._roles.items()}
        return describe_methods(self._settings, self._data, stages, networks)
