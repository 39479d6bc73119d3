"""The training loop of every stage of every task."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from locum.errors import InputError
from locum.training.processes import summed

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
    notes: Sequence[str] = ()  # Sentences for the methods, on what was decided from this fold's cases.

    @classmethod
    def none_for(cls, network: nn.Module) -> "Lesson":
        return cls(lambda random: {}, lambda batch: batch, [], network)


def seed_from(*parts: str | int) -> int:
    """A seed that depends on the parts alone, in any process."""
    return zlib.crc32(repr(parts).encode())


class Training:
    """A lesson under way. All chance follows from the seed, the step and the process, so its `state` is all of it."""

    def __init__(self, lesson: Lesson, steps: int, seed: int, fabric: Fabric) -> None:
        self.lesson, self.steps, self.losses = lesson, steps, list[float]()
        self._seed, self._fabric = seed, fabric
        lesson.result.to(fabric.device)
        self._learners = [_set_up(update, fabric) for update in lesson.updates]
        self._least, self._best = math.inf, dict[str, Tensor]()

    def __iter__(self) -> Iterator[float]:
        """Takes the steps that are left, yielding the first update's loss after each."""
        for step in range(len(self.losses), self.steps):
            self.losses.append(self._take(step))
            if (step + 1) * VALIDATIONS // self.steps > step * VALIDATIONS // self.steps:
                self._validate()
            yield self.losses[-1]
        if self._best:
            self.lesson.result.load_state_dict(self._best)

    def _take(self, step: int) -> float:
        lesson, fabric = self.lesson, self._fabric
        random = np.random.default_rng([self._seed, step, fabric.global_rank])
        torch.manual_seed(int(random.integers(2**63)))
        batch = {name: torch.as_tensor(array, device=fabric.device) for name, array in lesson.draw(random).items()}
        augmented = lesson.augment(batch)
        losses = []
        for update, (network, optimiser) in zip(lesson.updates, self._learners, strict=True):
            optimiser.param_groups[0]["lr"] = update.rate_at(step, self.steps)
            optimiser.zero_grad()
            with fabric.autocast():  # For a frozen teacher that the loss runs.
                loss = update.loss(network, augmented, step / self.steps)
            fabric.backward(loss)
            optimiser.step()
            losses.append(loss.detach().float())
        means = (summed(fabric, torch.stack(losses)) / fabric.world_size).tolist()
        if not all(map(math.isfinite, means)):
            raise InputError(
                f"the loss is not finite at step {step + 1}. Go on with --precision fp32, or start a new --out with a"
                " lower learning rate."
            )
        return means[0]

    def _validate(self) -> None:
        if self.lesson.validation_error:
            self.lesson.result.eval()
            with torch.no_grad(), self._fabric.autocast():
                error = self.lesson.validation_error(self._fabric.device)
            self.lesson.result.train()
            if error <= self._least:
                self._least, self._best = error, deepcopy(self.lesson.result.state_dict())

    def state(self) -> dict[str, Tensor]:
        state = {"losses": torch.tensor([self._least, *self.losses], dtype=torch.float64)}
        state |= _within("best", self._best)
        for number, (update, (_, optimiser)) in enumerate(zip(self.lesson.updates, self._learners, strict=True)):
            state |= _within(f"network {number}", update.network.state_dict())
            for name, parameter in update.network.named_parameters():
                state |= _within(f"optimiser {number} {name}", optimiser.state.get(parameter, {}))
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            part, _, name = key.rpartition("/")
            parts[part][name] = tensor
        (self._least, *self.losses), self._best = state["losses"].tolist(), parts["best"]
        for number, (update, (_, optimiser)) in enumerate(zip(self.lesson.updates, self._learners, strict=True)):
            update.network.load_state_dict(parts[f"network {number}"])
            for name, parameter in update.network.named_parameters():
                # The fused optimiser needs each moment laid out in memory as its parameter is.
                for key, saved in parts[f"optimiser {number} {name}"].items():
                    moment = saved.to(parameter.device) if key == "step" else torch.empty_like(parameter)
                    optimiser.state[parameter][key] = moment.copy_(saved)


def _within(part: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}/{name}": tensor for name, tensor in tensors.items()}


def placed(network: nn.Module, device: torch.device) -> nn.Module:
    """On the device, with its filters in the layout that convolves fastest."""
    for parameter in network.to(device).parameters():
        if parameter.ndim in CHANNELS_LAST:
            parameter.data = parameter.data.to(memory_format=CHANNELS_LAST[parameter.ndim])
    return network


def _set_up(update: Update, fabric: Fabric) -> tuple[nn.Module, torch.optim.Optimizer]:
    network = placed(update.network, fabric.device).train()
    optimiser = torch.optim.AdamW(
        network.parameters(),
        update.learning_rate,
        (update.momentum, 0.999),
        weight_decay=update.weight_decay,
        fused=True,
    )
    return fabric.setup(network, optimiser)
