"""A module as a function from arrays to arrays, which is all that prediction knows of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn


def as_function(network: nn.Module) -> Callable[..., list[np.ndarray]]:
    """Runs in fp32 wherever the network is, so that a result does not depend on the hardware's bf16."""
    network.eval()
    device = next(iter(network.state_dict().values())).device

    def function(*arrays: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode():
            outputs = network(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))
        return [output.cpu().numpy() for output in outputs]

    return function
