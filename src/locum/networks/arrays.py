"""Wraps a module as a function from NumPy arrays to NumPy arrays, which is all that prediction needs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn


def as_function(network: nn.Module, *, bf16: bool = False) -> Callable[..., list[np.ndarray]]:
    """Put the network in evaluation mode, and give a function that runs it on its device. Arrays come out in fp32."""
    network.eval()
    device = next(iter(network.state_dict().values())).device

    def function(*arrays: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            outputs = network(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))
        return [output.float().cpu().numpy() for output in outputs]

    return function
