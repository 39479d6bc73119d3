"""Chooses the device, and the precision that is fastest on it."""

import logging
import re

import torch
from lightning_fabric import Fabric

from locum.errors import InputError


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


def make_fabric(device_name: str, precision: str = "auto") -> Fabric:
    device = find_device(device_name)
    use_bf16 = has_fast_bf16(device) if precision == "auto" else precision == "bf16"
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    return Fabric(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        precision="bf16-mixed" if use_bf16 else "32-true",
    )


def describe(fabric: Fabric) -> str:
    device = fabric.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    threads = f" with {torch.get_num_threads()} thread(s)" if device.type == "cpu" else ""
    return f"{name}{threads} in {'bf16' if 'bf16' in fabric.strategy.precision.precision else 'fp32'}"
