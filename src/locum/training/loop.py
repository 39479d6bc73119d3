"""The training loop of every stage of every task."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from locum.errors import InputError

Batch = Mapping[str, Tensor]
Loss = Callable[[nn.Module, Batch, float], Tensor]  # Of the network, a batch and the share of the stage done.
WARM_UP = 0.1
VALIDATIONS = 10
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Update:
    """One network learning from one loss, with AdamW (Adam, at no weight decay)."""

    network: nn.Module
    loss: Loss
    learning_rate: float
    weight_decay: float
    anneal: bool  # Warm up and follow a cosine down, or keep the rate constant.
    momentum: float = 0.9

    def rate_at(self, step: int, steps: int) -> float:
        if not self.anneal:
            return self.learning_rate
        return self.learning_rate * min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)


@dataclass(frozen=True)
class Lesson:
    """What a stage does at each step: draw a batch, augment it, and apply each update in turn (a GAN has two)."""

    draw: Callable[[np.random.Generator], Mapping[str, np.ndarray]]
    augment: Callable[[Batch], Batch]
    updates: Sequence[Update]
    result: nn.Module
    validation_error: Callable[[torch.device], float] | None = None  # If given, the weights with the least are kept.

    @classmethod
    def none_for(cls, network: nn.Module) -> "Lesson":
        return cls(lambda random: {}, lambda batch: batch, [], network)


def seed_from(*parts: str | int) -> int:
    """A seed that depends on the parts alone, in any process."""
    return zlib.crc32(repr(parts).encode())


def take_steps(lesson: Lesson, steps: int, seed: int, fabric: Fabric) -> Iterator[float]:
    """Trains, yielding the first update's loss after each step. All chance follows from `seed` and the step."""
    learners = [_set_up(update, fabric) for update in lesson.updates]
    least, best = math.inf, None
    for step in range(steps):
        random = np.random.default_rng([seed, step])
        torch.manual_seed(int(random.integers(2**63)))
        batch = {name: torch.as_tensor(array, device=fabric.device) for name, array in lesson.draw(random).items()}
        augmented = lesson.augment(batch)
        losses = []
        for update, (network, optimiser) in zip(lesson.updates, learners, strict=True):
            optimiser.param_groups[0]["lr"] = update.rate_at(step, steps)
            optimiser.zero_grad()
            with fabric.autocast():  # For a frozen teacher that the loss runs.
                loss = update.loss(network, augmented, step / steps)
            fabric.backward(loss)
            optimiser.step()
            losses.append(loss.item())
        if not all(map(math.isfinite, losses)):
            raise InputError(f"the loss is not finite at step {step + 1}. Lower the learning rate, or use fp32.")
        if lesson.validation_error and (step + 1) * VALIDATIONS // steps > step * VALIDATIONS // steps:
            lesson.result.eval()
            with torch.no_grad(), fabric.autocast():
                error = lesson.validation_error(fabric.device)
            lesson.result.train()
            if error <= least:
                least, best = error, deepcopy(lesson.result.state_dict())
        yield losses[0]
    if best:
        lesson.result.load_state_dict(best)


def _set_up(update: Update, fabric: Fabric) -> tuple[nn.Module, torch.optim.Optimizer]:
    network = update.network.to(fabric.device).train()
    for parameter in network.parameters():
        if parameter.ndim in CHANNELS_LAST:
            parameter.data = parameter.data.to(memory_format=CHANNELS_LAST[parameter.ndim])
    optimiser = torch.optim.AdamW(
        network.parameters(),
        update.learning_rate,
        (update.momentum, 0.999),
        weight_decay=update.weight_decay,
        fused=True,
    )
    return fabric.setup(network, optimiser)
