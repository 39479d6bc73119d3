"""The batches and the loss of each stage."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.tasks.match.augmentation import add_disease, vary_quality
from locum.tasks.match.crops import Crops
from locum.tasks.match.losses import (
    Likeness,
    at_points,
    blurred_points,
    carried,
    expansion,
    soft_dice,
    strongest_points,
)
from locum.tasks.match.presets import Preset
from locum.training.loop import Batch, Loss, OptimizerSpec, TrainSpec
from locum.training.losses import masked_mean

POINTS_A_PIXEL = 1 / 400  # Detections that are described, for each pixel of a crop.
WEIGHT_DECAY = 0.05
HOLE, HOLE_SHARE = 16, 0.3  # In pre-training.


@dataclass(frozen=True)
class KeypointLoss:
    """SuperRetina's: detector, consistency and descriptor. A teacher adds a second detector and descriptor loss."""

    contrastive: bool
    teacher: nn.Module | None

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        outputs = network(torch.cat([batch["first"], batch["second"]]))
        theirs = self.teacher(batch["first"]) if self.teacher else None
        with torch.autocast(batch["first"].device.type, enabled=False):  # bf16 cannot hold a pixel's coordinates.
            return self._of_outputs(outputs, theirs, batch)

    def _of_outputs(self, outputs: list[Tensor], theirs: list[Tensor] | None, batch: Batch) -> Tensor:
        heat, second_heat = outputs[0].float().sigmoid().chunk(2)
        descriptors, second_descriptors = outputs[1].chunk(2)
        side, affine, given = heat.shape[3], batch["affine"], batch["keypoints"]

        places = torch.cartesian_prod(*[torch.arange(side, device=heat.device).float()] * 2).flip(1)
        there = at_points(torch.cat([second_heat, batch["second"] != 0], 1), carried(places[None], affine), side)
        heat_there, seen_there = there.transpose(1, 2).unflatten(2, (side, side)).chunk(2, dim=1)
        seen = batch["first"] != 0
        shared = seen & (seen_there > 0.99)

        points, is_clear = strongest_points((heat * shared).detach(), round(POINTS_A_PIXEL * side**2))
        counted = is_clear & (at_points(shared, points, side)[..., 0] > 0.5)
        partners = at_points(second_descriptors, carried(points, affine), side)
        likeness = Likeness.of(at_points(descriptors, points, side), partners, counted)

        with torch.no_grad():
            found = expansion(points, at_points(heat.minimum(heat_there), points, side)[..., 0], likeness, given)
            is_label = torch.cat([torch.ones_like(given[..., 0]), found], dim=1)
            labels = blurred_points(torch.cat([given, points], dim=1), is_label, side) * seen
        detector = soft_dice(heat, labels) + soft_dice(heat * shared, heat_there * shared)
        loss = masked_mean(detector, batch["labelled"]) + self._descriptor_loss(likeness)
        if theirs:
            anchored = Likeness.of(at_points(theirs[1], points, side), partners, counted)
            loss = loss + soft_dice(heat, theirs[0].float().sigmoid()).mean() + self._descriptor_loss(anchored)
        return loss

    def _descriptor_loss(self, likeness: Likeness) -> Tensor:
        return likeness.contrastive() if self.contrastive else likeness.triplet()


def keypoint_lesson(
    network: nn.Module, teacher: nn.Module | None, crops: Crops, preset: Preset, rate: float
) -> TrainSpec:
    def augment(drawn: Batch) -> Batch:
        views = torch.cat([drawn["first"], drawn["second"]])
        first, second = (vary_quality(add_disease(views) if preset.diseased else views)).chunk(2)
        return {**drawn, "first": first, "second": second}

    loss = KeypointLoss(preset.contrastive, teacher and teacher.eval().requires_grad_(False))
    return TrainSpec(partial(crops.draw, batch=preset.batch), augment, [_update(network, loss, preset, rate)], network)


def pretraining_lesson(pretrainer: nn.Module, crops: Crops, preset: Preset, rate: float) -> TrainSpec:
    """Inpainting, and telling how many quarter turns a crop was given."""

    def augment(drawn: Batch) -> Batch:
        upright = drawn["first"]
        turns = torch.randint(4, (len(upright),), device=upright.device)
        whole = torch.stack([crop.rot90(count, (1, 2)) for crop, count in zip(upright, turns.tolist(), strict=True)])
        holes = (torch.rand_like(whole[..., ::HOLE, ::HOLE]) < HOLE_SHARE).float()
        return {"whole": whole, "holes": functional.interpolate(holes, scale_factor=HOLE), "turns": turns}

    def loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
        filled, turns = network(batch["whole"] * (1 - batch["holes"]))
        return functional.l1_loss(filled.float(), batch["whole"]) + functional.cross_entropy(turns, batch["turns"])

    draw = partial(crops.draw, batch=preset.batch, upright=True)
    return TrainSpec(draw, augment, [_update(pretrainer, loss, preset, rate)], pretrainer)


def _update(network: nn.Module, loss: Loss, preset: Preset, rate: float) -> OptimizerSpec:
    is_papers = bool(preset.epochs)
    return OptimizerSpec(network, loss, rate, 0 if is_papers else WEIGHT_DECAY, anneal=not is_papers)
