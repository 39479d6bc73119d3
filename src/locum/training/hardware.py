"""Chooses the device, and the precision that is fastest on it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from locum.errors import InputError
from locum.networks.convolution import unstride_narrow_shortcuts

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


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
    """Say whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bf16(device: torch.device, precision: str) -> bool:
    return has_fast_bf16(device) if precision == "auto" else precision == "bf16"


def to_device(network: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to the device, with its filters in channels-last layout, which convolves fastest."""
    unstride_narrow_shortcuts(network)
    for parameter in network.to(device).parameters():
        if parameter.ndim in CHANNELS_LAST:
            parameter.data = parameter.data.to(memory_format=CHANNELS_LAST[parameter.ndim])
    return network


@contextmanager
def handle_oom() -> Iterator[None]:
    """Turn running out of memory into an error that names the remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise InputError(
            "Memory ran out. Free some, or use a larger device, and run the same command again: finished work is kept."
            " A smaller --width, --patch or --size needs a new --out."
        ) from error
