"""Loads a saved network into PyTorch."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from locum.errors import InputError
from locum.inference.sliding_window import Network
from locum.model.manifest import ModelFolder
from locum.networks.arrays import as_function
from locum.training.hardware import find_device, handle_oom, to_device, uses_bf16


def read_network(model: ModelFolder, file: Path) -> nn.Module:
    """Build the model's network, and fill every one of its tensors from a file."""
    try:
        network, stored = model.task.network(model.config), load_file(file)
        network.load_state_dict({name: stored[name] for name in network.state_dict()})
    except (OSError, SafetensorError, RuntimeError, AssertionError, KeyError, ValueError, MemoryError) as error:
        raise InputError(f"{file} is missing, damaged or from another model. Copy the model folder again.") from error
    return network.eval()


def load_network(model: ModelFolder, file: Path, device: str, precision: str) -> Network:
    """Give a saved network as a function of arrays, which runs on this device."""
    found = find_device(device)
    return handle_oom()(as_function(to_device(read_network(model, file), found), bf16=uses_bf16(found, precision)))
