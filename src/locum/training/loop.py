"""The training loop of every stage of every task."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from locum.errors import InputError
from locum.training.config import Optimizer
from locum.training.hardware import to_device

if TYPE_CHECKING:
    from lightning_fabric import Fabric

Batch = dict[str, Tensor]  # Each tensor has a row for each example.
Loss = Callable[[nn.Module, Batch, float], Tensor]  # It takes the network, a batch and the share of the stage done.


@dataclass(frozen=True)
class OptimizerSpec:
    """One network that AdamW trains on one loss."""

    network: nn.Module
    loss: Loss
    plan: Optimizer

    def learning_rate(self, step: int, steps: int) -> float:
        """Give the rate at a step: constant, or a linear warm-up and then a cosine decay."""
        factor = min((step + 1) / (self.plan.warm_up * steps), (1 + math.cos(math.pi * step / steps)) / 2)
        return self.plan.learning_rate * (factor if self.plan.cosine_decay else 1)


@dataclass(frozen=True)
class Memory:
    """What a stage carries from step to step besides its weights. Checkpoints hold it.

    `TrainSpec.augment` and the losses may read it. `TrainSpec.draw` may not, since it runs a step ahead.
    """

    state: Tensor
    reads: Sequence[str]  # The entries of a batch that `update` needs. Each has one shape in every process.
    update: Callable[[Batch], None]  # Changes `state` in place after a step, given the batches of all processes.


@dataclass(frozen=True)
class TrainSpec:
    """What a stage does at each step: draw a batch, augment it, and step each optimiser in turn (a GAN has two)."""

    draw: Callable[[np.random.Generator], Mapping[str, np.ndarray]]
    augment: Callable[[Batch], Batch]
    optimizers: Sequence[OptimizerSpec]
    result: nn.Module  # The network that the stage stores.
    validation_error: Callable[[torch.device], float] | None = None  # If given, the weights with the lowest are kept.
    validations: int = 0  # How often that error is measured.
    notes: Sequence[str] = ()  # Sentences for the methods paragraph, on what was decided from this fold's cases.
    memory: Memory | None = None
    finish: Callable[[torch.device], None] | None = None  # Completes `result` once it has its final weights.


def seed_from(*parts: str | int) -> int:
    """Give a seed that depends on the parts alone, in any process."""
    return zlib.crc32(repr(parts).encode())


class Trainer:
    """Runs a `TrainSpec`. Randomness follows from the seed, the step and the rank, so a checkpoint needs none of it."""

    def __init__(self, spec: TrainSpec, steps: int, seed: int, fabric: "Fabric") -> None:
        self.spec, self.steps, self.losses = spec, steps, list[float]()
        self._seed, self._fabric = seed, fabric
        spec.result.to(fabric.device)
        self._prepared = [_set_up(each, fabric) for each in spec.optimizers]
        self._lowest_error, self._best = math.inf, dict[str, Tensor]()
        self.micro_batches = 1  # A batch is split into this many if it does not fit the device's memory.
        self.waited = 0.0  # The seconds spent waiting for batches.

    def __iter__(self) -> Iterator[float]:
        """Take the steps that are left, and yield the first optimiser's loss after each."""
        for step, batch in self._batches():
            self.losses.append(self._step(step, batch))
            if memory := self.spec.memory:
                memory.update({name: self._gathered(batch[name]) for name in memory.reads})
            if (step + 1) * self.spec.validations // self.steps > step * self.spec.validations // self.steps:
                self._validate()
            yield self.losses[-1]
        if self._best:
            self.spec.result.load_state_dict(self._best)
        if self.spec.finish:
            self.spec.finish(self._fabric.device)

    def _gathered(self, rows: Tensor) -> Tensor:
        """Join the rows of every process, so that all keep the same memory and the first can save it."""
        if self._fabric.world_size == 1:
            return rows
        parts = [torch.empty_like(rows) for _ in range(self._fabric.world_size)]
        torch.distributed.all_gather(parts, rows)  # Fabric's own goes through a function that PyTorch has deprecated.
        return torch.cat(parts)

    def _batches(self) -> Iterator[tuple[int, Batch]]:
        """Yield augmented batches. A thread draws each one during the step before it."""
        device, rank, steps = self._fabric.device, self._fabric.global_rank, range(len(self.losses), self.steps)

        def draw(step: int) -> tuple[int, Batch]:
            random = np.random.default_rng([self._seed, step, rank])
            seed = int(random.integers(2**63))
            drawn = {name: torch.as_tensor(array) for name, array in self.spec.draw(random).items()}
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
                yield step, self.spec.augment(moved)

    def _optimise(self, step: int, batch: Batch) -> list[Tensor]:
        """Step each optimiser, and give their losses. The gradients of micro-batches are accumulated."""
        count = self.micro_batches
        parts = [{name: each[part::count] for name, each in batch.items()} for part in range(count)]
        losses = []
        for spec, (network, optimiser) in zip(self.spec.optimizers, self._prepared, strict=True):
            optimiser.param_groups[0]["lr"] = spec.learning_rate(step, self.steps)
            optimiser.zero_grad()
            shares = []
            for part in parts:
                with self._fabric.autocast():  # The loss may run a frozen teacher.
                    share = spec.loss(network, part, step / self.steps) / count
                self._fabric.backward(share)
                shares.append(share.detach().float())
            optimiser.step()
            losses.append(torch.stack(shares).sum())
        return losses

    def _step(self, step: int, batch: Batch) -> float:
        fabric, losses = self._fabric, None
        while losses is None:
            try:
                losses = self._optimise(step, batch)
            except torch.OutOfMemoryError:
                # Several processes would fall out of step with each other.
                if fabric.world_size > 1 or 2 * self.micro_batches > min(map(len, batch.values())):
                    raise
                self.micro_batches *= 2
        means = (fabric.strategy.all_reduce(torch.stack(losses), reduce_op="sum") / fabric.world_size).tolist()
        if not all(map(math.isfinite, means)):
            raise InputError(
                f"the loss is not finite at step {step + 1}. Go on with --precision fp32, or start a new --out with a"
                " lower learning rate."
            )
        return means[0]

    def _validate(self) -> None:
        if self.spec.validation_error:
            self.spec.result.eval()
            with torch.no_grad(), self._fabric.autocast():
                error = self.spec.validation_error(self._fabric.device)
            self.spec.result.train()
            if error <= self._lowest_error:
                self._lowest_error, self._best = error, deepcopy(self.spec.result.state_dict())

    def state(self) -> dict[str, Tensor]:
        """Give everything that a checkpoint must hold."""
        state = {"losses": torch.tensor([self._lowest_error, *self.losses], dtype=torch.float64)}
        state |= _prefixed("best", self._best) | ({"memory": self.spec.memory.state} if self.spec.memory else {})
        for number, (spec, (_, optimiser)) in enumerate(zip(self.spec.optimizers, self._prepared, strict=True)):
            state |= _prefixed(f"network {number}", spec.network.state_dict())
            for name, parameter in spec.network.named_parameters():
                state |= _prefixed(f"optimiser {number} {name}", optimiser.state.get(parameter, {}))
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            part, _, name = key.rpartition("/")
            parts[part][name] = tensor
        (self._lowest_error, *self.losses), self._best = state["losses"].tolist(), parts["best"]
        if self.spec.memory:
            self.spec.memory.state.copy_(state["memory"])
        for number, (spec, (_, optimiser)) in enumerate(zip(self.spec.optimizers, self._prepared, strict=True)):
            spec.network.load_state_dict(parts[f"network {number}"])
            for name, parameter in spec.network.named_parameters():
                # The fused optimiser needs each moment laid out in memory as its parameter is.
                for key, saved in parts[f"optimiser {number} {name}"].items():
                    moment = saved.to(parameter.device) if key == "step" else torch.empty_like(parameter)
                    optimiser.state[parameter][key] = moment.copy_(saved)


def _prefixed(part: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}/{name}": tensor for name, tensor in tensors.items()}


def _set_up(each: OptimizerSpec, fabric: "Fabric") -> tuple[nn.Module, torch.optim.Optimizer]:
    network, plan = to_device(each.network, fabric.device).train(), each.plan
    optimiser = torch.optim.AdamW(
        network.parameters(), plan.learning_rate, (plan.momentum, 0.999), weight_decay=plan.weight_decay, fused=True
    )
    return fabric.setup(network, optimiser)
