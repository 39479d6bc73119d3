"""The training loop of every stage of every task."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from locum.errors import InputError
from locum.training.hardware import to_device
from locum.training.processes import all_reduce_sum

Batch = dict[str, Tensor]  # Each has a row for each example.
Loss = Callable[[nn.Module, Batch, float], Tensor]  # Of the network, a batch and the share of the stage done.
WARM_UP = 0.1
VALIDATIONS = 10


@dataclass(frozen=True)
class OptimizerSpec:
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
class TrainSpec:
    """What a stage does at each step: draw a batch, augment it, and apply each update in turn (a GAN has two)."""

    draw: Callable[[np.random.Generator], Mapping[str, np.ndarray]]
    augment: Callable[[Batch], Batch]
    updates: Sequence[OptimizerSpec]
    result: nn.Module
    validation_error: Callable[[torch.device], float] | None = None  # If given, the weights with the least are kept.
    notes: Sequence[str] = ()  # Sentences for the methods, on what was decided from this fold's cases.

    @classmethod
    def none_for(cls, network: nn.Module) -> "TrainSpec":
        return cls(lambda random: {}, lambda batch: batch, [], network)


def seed_from(*parts: str | int) -> int:
    """A seed that depends on the parts alone, in any process."""
    return zlib.crc32(repr(parts).encode())


class Trainer:
    """A lesson under way. All chance follows from the seed, the step and the process, so its `state` is all of it."""

    def __init__(self, lesson: TrainSpec, steps: int, seed: int, fabric: Fabric) -> None:
        self.lesson, self.steps, self.losses = lesson, steps, list[float]()
        self._seed, self._fabric = seed, fabric
        lesson.result.to(fabric.device)
        self._learners = [_set_up(update, fabric) for update in lesson.updates]
        self._least, self._best = math.inf, dict[str, Tensor]()
        self.parts = 1  # That a batch is taken in, to fit the device's memory.
        self.waited = 0.0  # For batches, in seconds.

    def __iter__(self) -> Iterator[float]:
        """Takes the steps that are left, yielding the first update's loss after each."""
        for step, batch in self._batches():
            self.losses.append(self._take(step, batch))
            if (step + 1) * VALIDATIONS // self.steps > step * VALIDATIONS // self.steps:
                self._validate()
            yield self.losses[-1]
        if self._best:
            self.lesson.result.load_state_dict(self._best)

    def _batches(self) -> Iterator[tuple[int, Batch]]:
        """Each is drawn while the step before it is taken, and is augmented on the device."""
        device, rank, steps = self._fabric.device, self._fabric.global_rank, range(len(self.losses), self.steps)

        def draw(step: int) -> tuple[int, Batch]:
            random = np.random.default_rng([self._seed, step, rank])
            seed = int(random.integers(2**63))
            drawn = {name: torch.as_tensor(array) for name, array in self.lesson.draw(random).items()}
            return seed, {name: each.pin_memory() if device.type == "cuda" else each for name, each in drawn.items()}

        select_gpu = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
        with ThreadPoolExecutor(1, initializer=select_gpu) as pool:
            coming = [pool.submit(draw, step) for step in steps[:1]]
            for step in steps:
                began = perf_counter()
                seed, drawn = coming.pop().result()
                self.waited += perf_counter() - began
                if step + 1 in steps:
                    coming.append(pool.submit(draw, step + 1))
                torch.manual_seed(seed)
                moved = {name: each.to(device, non_blocking=each.is_pinned()) for name, each in drawn.items()}
                yield step, self.lesson.augment(moved)

    def _learn(self, step: int, batch: Batch) -> list[Tensor]:
        """Each update's loss. The parts' gradients add up, so the batch is as large however little memory there is."""
        parts = [{name: each[part :: self.parts] for name, each in batch.items()} for part in range(self.parts)]
        losses = []
        for update, (network, optimiser) in zip(self.lesson.updates, self._learners, strict=True):
            optimiser.param_groups[0]["lr"] = update.rate_at(step, self.steps)
            optimiser.zero_grad()
            shares = []
            for part in parts:
                with self._fabric.autocast():  # For a frozen teacher that the loss runs.
                    share = update.loss(network, part, step / self.steps) / self.parts
                self._fabric.backward(share)
                shares.append(share.detach().float())
            optimiser.step()
            losses.append(torch.stack(shares).sum())
        return losses

    def _take(self, step: int, batch: Batch) -> float:
        fabric, losses = self._fabric, None
        while losses is None:
            try:
                losses = self._learn(step, batch)
            except torch.OutOfMemoryError:
                # Several processes would fall out of step with each other.
                if fabric.world_size > 1 or 2 * self.parts > min(map(len, batch.values())):
                    raise
                self.parts *= 2
        means = (all_reduce_sum(fabric, torch.stack(losses)) / fabric.world_size).tolist()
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


def _set_up(update: OptimizerSpec, fabric: Fabric) -> tuple[nn.Module, torch.optim.Optimizer]:
    network = to_device(update.network, fabric.device).train()
    optimiser = torch.optim.AdamW(
        network.parameters(),
        update.learning_rate,
        (update.momentum, 0.999),
        weight_decay=update.weight_decay,
        fused=True,
    )
    return fabric.setup(network, optimiser)
