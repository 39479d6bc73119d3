"""The batches and the loss of each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from locum.cohort.patients import Case
from locum.cohort.preparation import Preparation
from locum.networks.unet import Segmenter, UNet, resized
from locum.tasks.segment.labels import UNKNOWN
from locum.tasks.segment.patches import Patches
from locum.tasks.segment.presets import TRANSFER_WEIGHT
from locum.tasks.segment.standins import STAND_IN_CHANCE
from locum.training.augmentation import fade_lesions, move_patches, vary_sequences
from locum.training.loop import Batch, OptimizerSpec, TrainSpec
from locum.training.losses import dice_ce_loss, layer_distillation_loss

WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Reading:
    """The columns that a network reads, and the chance that it trains without each."""

    columns: Sequence[str]
    drops: Sequence[float]


@dataclass(frozen=True)
class Teaching:
    """A frozen teacher that looks at the very patches the student gets, wherever a case has all its scans."""

    teacher: UNet
    sides: Sequence[int]  # Of a patch, as the teacher sees it.
    columns: Sequence[str]
    layers: tuple[int, ...]
    stand_ins: Mapping[str, str]  # For a column of the student's, the teacher's that it sometimes gets instead.
    share: float = 1  # Of each batch, that the teacher looks at.

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        outputs = network(batch["scans"], self.layers)
        loss = dice_ce_loss(outputs[0], batch["labels"], UNKNOWN)
        taught = batch["taught"] & (batch["taught"].cumsum(0) <= self.share * len(batch["taught"]))
        if taught.any():
            theirs = self.teacher(resized(batch["teacher_scans"][taught], self.sides), self.layers)
            theirs = [resized(layer, ours.shape[-2:]) for layer, ours in zip(theirs, outputs, strict=True)]
            loss = loss + TRANSFER_WEIGHT * layer_distillation_loss([each[taught] for each in outputs], theirs)
        return loss


def segmentation_loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
    return dice_ce_loss(network(batch["scans"])[0], batch["labels"], UNKNOWN)


def lesson(
    segmenter: Segmenter,
    reading: Reading,
    teaching: Teaching | None,
    patches: Patches,
    preparation: Preparation,
    *,
    batch: int,
    learning_rate: float,
) -> TrainSpec:
    """`preparation` is that of the cache, which holds every column."""
    own = preparation.only(reading.columns)
    ours = preparation.channels_of(reading.columns)
    theirs = preparation.channels_of(teaching.columns) if teaching else []
    channels = list(dict.fromkeys(ours + theirs))
    is_ct = [each.is_ct for each in preparation.inputs for _ in range(each.channels)]

    def show(case: Case, column: str, random: np.random.Generator) -> str:
        other = teaching.stand_ins.get(column) if teaching else None
        return other if other and case.row[other] and random.random() < STAND_IN_CHANCE else column

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        cases, drawn = patches.draw(random, batch, channels)
        has = np.array([[bool(case.row[column]) for column in reading.columns] for case in cases])
        given = has & (random.random(has.shape) >= reading.drops)
        given = np.where(given.any(axis=1, keepdims=True), given, has)
        shown = [preparation.channels_of([show(case, column, random) for column in own.columns]) for case in cases]
        return drawn | {
            "shown": np.array([[channels.index(channel) for channel in each] for each in shown]),
            "given": np.repeat(given, [each.channels for each in own.inputs], axis=1),
            "taught": np.array([bool(teaching and all(case.row[each] for each in teaching.columns)) for case in cases]),
        }

    def augment(drawn: Batch) -> Batch:
        mirror, sides = bool(segmenter.mirrors), segmenter.enlarged(patches.sides)
        scans, labels = move_patches(drawn["scans"], drawn["labels"], patches.sides, UNKNOWN, mirror=mirror, onto=sides)
        # The student's own come first, so that they vary just as the baseline's do.
        varied = []
        for part in (part for part in (slice(len(ours)), slice(len(ours), None)) if channels[part]):
            kinds = [is_ct[each] for each in channels[part]]
            varied.append(
                vary_sequences(fade_lesions(scans[:, part], (labels > 0) & (labels != UNKNOWN), kinds), kinds)
            )
        scans = torch.cat(varied, dim=1)
        return {
            "scans": scans[torch.arange(len(scans))[:, None], drawn["shown"]] * drawn["given"][:, :, None, None, None],
            "labels": labels,
            "teacher_scans": scans[:, [channels.index(channel) for channel in theirs]],
            "taught": drawn["taught"],
        }

    update = OptimizerSpec(segmenter.unet, teaching or segmentation_loss, learning_rate, WEIGHT_DECAY, anneal=True)
    notes = [
        f"In folds where the two looked alike around lesions, the student got '{other}' in place of '{column}' in"
        f" {STAND_IN_CHANCE:.0%} of its training patches."
        for column, other in (teaching.stand_ins if teaching else {}).items()
    ]
    return TrainSpec(draw, augment, [update], segmenter, notes=notes)
