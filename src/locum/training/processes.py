"""Distributed training: one process, or as many as torchrun or srun started."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy

from locum.errors import InputError
from locum.training.hardware import find_device, uses_bf16

TIMEOUT = timedelta(days=2)  # The first process may wait for another job's stage. A dead peer is noticed at once.


def count_processes() -> tuple[int, int]:
    """Give the number of processes and of nodes. SLURM's counts are those of the step, which only srun sets."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        processes = int(os.environ["WORLD_SIZE"])
        return processes, processes // int(os.environ["LOCAL_WORLD_SIZE"])
    if os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):  # Fabric too takes a shell for one process.
        return 1, 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def make_fabric(device_name: str, precision: str = "auto", *, alone: bool = False) -> Fabric:
    """Set up the device and the precision, and join any other processes unless `alone` is set."""
    device, (processes, nodes) = find_device(device_name), (1, 1) if alone else count_processes()
    torch.backends.cudnn.benchmark = device.type == "cuda"  # A stage's batches all have one shape.
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    options: dict[str, Any] = {"devices": [device.index or 0] if device.type == "cuda" else 1}
    if processes > 1:
        if device.type != "cpu" and (device.index is not None or processes // nodes > torch.cuda.device_count()):
            raise InputError("Each process needs a GPU of its own, and must see all of its node's. Leave out --device.")
        # Some stages leave a head unused, and a GAN runs its discriminator twice before one backward pass.
        strategy = DDPStrategy(timeout=TIMEOUT, find_unused_parameters=True, broadcast_buffers=False)
        options = {"devices": processes // nodes, "num_nodes": nodes, "strategy": strategy}
    options["precision"] = "bf16-mixed" if uses_bf16(device, precision) else "32-true"
    fabric = Fabric(accelerator=device.type, **options)
    fabric.launch()
    return fabric


def describe_hardware(fabric: Fabric) -> str:
    device = fabric.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    threads = f" with {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
    name = f"{fabric.world_size} × {name}" if fabric.world_size > 1 else name
    return f"{name}{threads} in {'bf16' if 'bf16' in fabric.strategy.precision.precision else 'fp32'}"


def is_rank_zero() -> bool:
    return count_processes()[0] == 1 or int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == 0


def any_process(fabric: Fabric, *flags: bool) -> list[bool]:
    """Say for each flag whether any process has set it, so that all act alike."""
    if fabric.world_size == 1:
        return list(flags)
    own = torch.tensor(flags, dtype=torch.float32, device=fabric.device)
    return (fabric.strategy.all_reduce(own, reduce_op="sum") > 0).tolist()


def run_on_rank_zero(fabric: Fabric, work: Callable[[], object]) -> None:
    """Do the work in the first process, while the others wait for it."""
    if fabric.is_global_zero:
        work()
    fabric.barrier()


@contextmanager
def handle_lost_process() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        raise InputError(
            "Another process of this job stopped, or cannot be reached; its own log says why. Run the same command"
            " again to resume."
        ) from error
