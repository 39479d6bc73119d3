"""Chooses the device, and the precision that is fastest on it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy

from locum.errors import InputError
from locum.training.processes import launched

PATIENCE = timedelta(days=2)  # The first process may wait for another job's stage. A dead peer is noticed at once.


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"--device {name} is unknown. Choose auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[device.type]
    if (device.index or 0) >= count:
        raise InputError(f"--device {name} is not available on this machine. Leave --device out.")
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Only instructions count: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def make_fabric(device_name: str, precision: str = "auto", *, alone: bool = False) -> Fabric:
    """Joins the other processes, if torchrun or srun started any and it is not to work `alone`."""
    device, (processes, nodes) = find_device(device_name), (1, 1) if alone else launched()
    use_bf16 = has_fast_bf16(device) if precision == "auto" else precision == "bf16"
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    options: dict[str, Any] = {"devices": [device.index or 0] if device.type == "cuda" else 1}
    if processes > 1:
        if device.type != "cpu" and (device.index is not None or processes // nodes > torch.cuda.device_count()):
            raise InputError("Each process needs a GPU of its own, and must see all of its node's. Leave out --device.")
        # Some stages leave a head unused, and a GAN runs its adversary twice before one backward pass.
        strategy = DDPStrategy(timeout=PATIENCE, find_unused_parameters=True, broadcast_buffers=False)
        options = {"devices": processes // nodes, "num_nodes": nodes, "strategy": strategy}
    fabric = Fabric(accelerator=device.type, precision="bf16-mixed" if use_bf16 else "32-true", **options)
    fabric.launch()
    return fabric


@contextmanager
def minding_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise InputError(
            "Memory ran out. Free some, or use a larger device, and run the same command again: finished work is kept."
            " A smaller --width, --patch, --crop or --size needs a new --out."
        ) from error


def describe(fabric: Fabric) -> str:
    device = fabric.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    threads = f" with {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
    name = f"{fabric.world_size} × {name}" if fabric.world_size > 1 else name
    return f"{name}{threads} in {'bf16' if 'bf16' in fabric.strategy.precision.precision else 'fp32'}"
