"""A saved network, run by PyTorch."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from locum.errors import InputError
from locum.networks.arrays import as_function
from locum.tasks.contract import Json, Network, Task
from locum.training.hardware import find_device, handle_oom, to_device, uses_bf16


def read_network(task: Task, description: Json, file: Path) -> nn.Module:
    try:
        network = task.network(description)
        network.load_state_dict(load_file(file))
    except (OSError, SafetensorError, RuntimeError, AssertionError, ValueError, MemoryError) as error:
        raise InputError(f"{file} is missing, damaged or from another model. Copy the model folder again.") from error
    return network.eval()


def load_network(task: Task, description: Json, file: Path, device: str, precision: str = "fp32") -> Network:
    found = find_device(device)
    network = to_device(read_network(task, description, file), found)
    return handle_oom()(as_function(network, bf16=uses_bf16(found, precision)))
