"""What training in bf16 does to a study's figures: the same folds, seed and steps in both precisions.

    python benchmarks/rounding.py FOLDER TASK TABLE [options of locum train, with no --minutes]

A processor with no bf16 instructions gets their arithmetic, though not their speed. Finished stages in FOLDER are kept.
"""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from locum.cli.app import main as locum
from locum.training.hardware import has_fast_bf16

aten = torch.ops.aten
PRODUCTS = {aten.convolution, aten.convolution_backward, aten.conv2d, aten.conv3d}
PRODUCTS |= {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.linear, aten.matmul}


class AsTheInstructionsDo(TorchDispatchMode):
    """Sums products of bf16 numbers in fp32, and rounds once. PyTorch's own stand-in is too slow to train with."""

    def __torch_dispatch__(self, operation: Any, _: object, arguments: Sequence[Any] = (), options: Any = None) -> Any:
        if operation.overloadpacket not in PRODUCTS or arguments[0].dtype != torch.bfloat16:
            return operation(*arguments, **options or {})
        results = operation(*_each(torch.Tensor.float, arguments), **options or {})
        return _each(torch.Tensor.bfloat16, results)


def _each(convert: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    return tree_map_only(torch.Tensor, convert, values)


def study(out: Path, precision: str, options: list[str]) -> dict[str, Any]:
    sys.argv = ["locum", "train", *options, "--precision", precision, "--out", str(out / precision)]
    is_emulated = precision == "bf16" and not has_fast_bf16(torch.device("cpu"))
    with suppress(SystemExit), AsTheInstructionsDo() if is_emulated else nullcontext():
        locum()
    return json.loads((out / precision / "metrics.json").read_text())["arms"]


def main(out: Path, options: list[str]) -> None:
    reduced, full = (study(out, precision, options) for precision in ("bf16", "fp32"))
    for arm, figures in full.items():
        for name, figure in figures.items():
            if None not in (values := (figure["value"], reduced[arm][name]["value"])):
                print(f"{arm}, {name}: {values[0]:.4f} in fp32, {values[1]:.4f} in bf16 ({values[1] - values[0]:+.4f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
