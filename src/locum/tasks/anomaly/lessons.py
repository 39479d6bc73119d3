"""The generator's batches and losses, and its adversary's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from locum.networks.translation import PatchGan
from locum.tasks.anomaly.architecture import WIDTH
from locum.tasks.anomaly.description import Architecture
from locum.tasks.anomaly.patches import HealthyPatches
from locum.tasks.anomaly.presets import L1_WEIGHT, Preset
from locum.tasks.anomaly.sampling import DROPOUT_CHANNELS
from locum.training.augmentation import move_patches, vary_sequences
from locum.training.loop import Batch, OptimizerSpec, TrainSpec
from locum.training.losses import adversarial_loss, laplace_scale_loss, masked_mean

WEIGHT_DECAY = 0.05
ERROR_WEIGHT = 0.2  # Of learning where the error is large, against the error itself.
GAN_MOMENTUM = 0.5
VALIDATION_BATCHES = 4


class Losses:
    """The adversary judges the image that the generator's own step has just made."""

    def __init__(self, plan: Architecture, adversary: nn.Module | None) -> None:
        self._plan, self._adversary = plan, adversary

    def of_generator(self, generator: nn.Module, batch: Batch, done: float) -> Tensor:
        sources, region = batch["sources"], batch["region"]
        chance = torch.rand(1, len(sources), DROPOUT_CHANNELS, device=sources.device)
        kept = (chance >= self._plan.dropout) / (1 - self._plan.dropout)
        made, _, expected_error = generator(sources, kept, sources.new_zeros(()))
        batch["made"], error = made.detach(), (made - batch["target"]).abs()
        loss = masked_mean(error, region)
        if self._plan.network == "light":
            loss = loss + ERROR_WEIGHT * masked_mean(laplace_scale_loss(expected_error, error.detach()), region)
        if self._adversary:
            loss = loss + adversarial_loss(self._adversary(self._pair(batch, made)), is_real=True) / L1_WEIGHT
        return loss

    def of_adversary(self, adversary: nn.Module, batch: Batch, done: float) -> Tensor:
        real, fake = (adversary(self._pair(batch, target)) for target in (batch["target"], batch["made"]))
        return (adversarial_loss(real, is_real=True) + adversarial_loss(fake, is_real=False)) / 2

    def _pair(self, batch: Batch, target: Tensor) -> Tensor:
        pair = torch.cat([batch["sources"][:, :, self._plan.context], (target * batch["region"])[:, None]], dim=1)
        return pair.contiguous(memory_format=torch.channels_last)


def lesson(
    generator: nn.Module,
    plan: Architecture,
    preset: Preset,
    training: HealthyPatches,
    validation: HealthyPatches,
    is_ct: Sequence[bool],
    *,
    has_adversary: bool,
    learning_rate: float,
) -> TrainSpec:
    """`is_ct` is for each source."""

    def augment(drawn: Batch) -> Batch:
        scans, region = move_patches(drawn["scans"], drawn["region"], (training.side,) * 2, 0, mirror=True)
        sources = vary_sequences(scans[:, 1:], is_ct) if preset.scaling == "tissue" else scans[:, 1:]
        return {"sources": sources, "target": scans[:, 0, plan.context], "region": region[:, 0]}

    def validation_error(device: torch.device) -> float:
        """The L1 error on the same patches each time, with no dropout."""
        random, errors = np.random.default_rng(0), []
        for _ in range(VALIDATION_BATCHES):
            drawn = validation.draw(random, preset.batch)
            rim = (drawn["region"].shape[-1] - validation.side) // 2
            scans, region = (torch.as_tensor(each[..., rim:-rim, rim:-rim], device=device) for each in drawn.values())
            kept = torch.ones(1, 1, DROPOUT_CHANNELS, device=device)
            made = generator(scans[:, 1:].float(), kept, kept.new_zeros(()))[0]
            errors.append(masked_mean((made - scans[:, 0, plan.context]).abs(), region[:, 0]).item())
        return float(np.mean(errors))

    def update(network: nn.Module, *, is_generator: bool) -> OptimizerSpec:
        loss = losses.of_generator if is_generator else losses.of_adversary
        if preset.pretrained and is_generator:
            return OptimizerSpec(network, loss, learning_rate, WEIGHT_DECAY, anneal=True)
        rate = learning_rate / 10 if preset.pretrained else learning_rate  # Else the adversary would soon always win.
        return OptimizerSpec(network, loss, rate, 0, anneal=preset.pretrained, momentum=GAN_MOMENTUM)

    adversary = PatchGan(plan.sources + 1, plan.width or WIDTH) if has_adversary else None
    losses = Losses(plan, adversary)
    updates = [update(generator, is_generator=True), *([update(adversary, is_generator=False)] if adversary else [])]
    return TrainSpec(lambda random: training.draw(random, preset.batch), augment, updates, generator, validation_error)
