"""A GPU in name only. The CPU does the arithmetic, but tensors obey CUDA's rules on where they may meet."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
ANSWERS = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
MOVES = (Tensor.to, Tensor.cpu, torch.as_tensor)
MAY_CROSS = (Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type)


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda"))


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.convolutions = {"cpu": 0, "cuda": 0}

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **options or {})
        given = tensors_in((arguments, options))
        there = any(map(is_there, given))
        if there and function in ANSWERS:
            return ANSWERS[function]
        if there:
            self._require_allowed(function, arguments, given)
        if function in (torch.conv2d, torch.conv3d):
            self.convolutions["cuda" if there else "cpu"] += 1

        named = [torch.device(each).type for each in tree_leaves((arguments, options)) if is_device(each)]
        if named:
            arguments, options = tree_map(lambda each: CPU if is_device(each) else each, (arguments, options))
        result = function(*arguments, **options or {})
        if function is Tensor.to and len(given) == 2:
            there = is_there(given[1])
        elif named or function is Tensor.cpu:
            there = named == ["cuda"]
        if function in MOVES and not (given and is_there(given[0]) == there):
            result = result.clone()
        for tensor in tensors_in(result) if there and function not in MAY_CROSS else ():
            tensor.untyped_storage().is_on_gpu = True
        return result

    def _require_allowed(self, function, arguments, given):
        if function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("NumPy cannot read a tensor that is on the GPU")
        if function in (Tensor.__getitem__, Tensor.__setitem__) and is_there(arguments[0]):
            return  # Indices are moved to the tensor.
        if function not in (*MOVES, *MAY_CROSS) and any(each.ndim and not is_there(each) for each in given):
            raise RuntimeError(f"{function} was given tensors on both the CPU and the GPU")


@contextmanager
def pretend_gpu():
    """An old card, with no bf16."""
    card = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "get_device_name": lambda device: "a pretend GPU",
        "get_device_capability": lambda device=None: (7, 0),
        "is_current_stream_capturing": lambda: False,
    }
    with (
        patch.multiple(torch.cuda, **card),
        patch("torch.accelerator.current_accelerator", return_value=None),  # Else the optimiser asks the driver.
        patch.object(Tensor, "pin_memory", Tensor.clone),
        PretendGpu() as gpu,
    ):
        yield gpu
