"""The processes that torchrun or srun started for one command."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from lightning_fabric import Fabric
from torch import Tensor

from locum.errors import InputError


def launched() -> tuple[int, int]:
    """The processes, and their nodes. SLURM sets a step's counts only under srun, unlike a job's."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        processes = int(os.environ["WORLD_SIZE"])
        return processes, processes // int(os.environ["LOCAL_WORLD_SIZE"])
    if os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):  # A shell, which Fabric too takes for one process.
        return 1, 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def is_first() -> bool:
    return launched()[0] == 1 or int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == 0


def summed(fabric: Fabric, values: Tensor) -> Tensor:
    return fabric.strategy.all_reduce(values, reduce_op="sum")


def in_any(fabric: Fabric, *flags: bool) -> list[bool]:
    """Whether each flag is raised in any process, so that all act alike."""
    if fabric.world_size == 1:
        return list(flags)
    return (summed(fabric, torch.tensor(flags, dtype=torch.float32, device=fabric.device)) > 0).tolist()


def by_first(fabric: Fabric, work: Callable[[], object]) -> None:
    """The first process does the work, and the others wait for it."""
    if fabric.is_global_zero:
        work()
    fabric.barrier()


@contextmanager
def minding_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        raise InputError(
            "Another process of this job stopped, or cannot be reached; its own log says why. Run the same command"
            " again to resume."
        ) from error
