"""3 × 3 convolutions with a quarter of the multiplications, by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016).

With AVX2 alone, arithmetic is the limit, and oneDNN has no such kernel. PyTorch's other one, NNPACK's, is slower.
"""

from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TILE, READ = 4, 6  # The side of a tile of the output, and of the input that it reads.
# Beyond these, moving the data was measured to cost more than is saved.
LEAST_CHANNELS, MOST_VALUES = 64, 2**21
MOST_KEPT_CHANNELS = 256  # Transformed filters take four times the memory.
# Interpolation at 0, ±1, ±2 and infinity.
PIXELS = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
TAPS = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
FILTERS = torch.kron(TAPS, TAPS)
SUMS = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def use_winograd(network: nn.Module, *, fixed: bool = False) -> None:
    """Changes no weight and no name, so the network is saved as before. `fixed` promises that no weight will change."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and min(layer.in_channels, layer.out_channels) >= LEAST_CHANNELS:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
                is_kept = fixed and max(layer.in_channels, layer.out_channels) <= MOST_KEPT_CHANNELS
                layer.__class__ = FixedWinogradConv2d if is_kept else WinogradConv2d


class WinogradConv2d(nn.Conv2d):
    least_pixels_a_channel: float = 2  # Fewer do not repay transforming the filters.

    def filters(self) -> Tensor:
        transformed = FILTERS @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)
        return transformed.view(-1, self.out_channels, self.in_channels).mT

    def forward(self, features: Tensor) -> Tensor:
        rows, columns = features.shape[-2:]
        pixels, channels = features.numel() // self.in_channels, max(self.in_channels, self.out_channels)
        pays = (
            min(rows, columns) >= TILE and self.least_pixels_a_channel * channels <= pixels <= MOST_VALUES // channels
        )
        # In bf16 the transforms' rounding would show.
        is_fp32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (pays and is_fp32 and features.is_cpu and features.ndim == 4):
            return super().forward(features)
        padded = functional.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1 + -columns % TILE, 1, 1 + -rows % TILE))
        products = _Spread.apply(padded) @ self.filters()
        tiles = _both_ways(SUMS, products).view(TILE, TILE, len(features), -(-rows // TILE), -1, self.out_channels)
        result = tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)[:, :rows, :columns]
        return (result.contiguous() if self.bias is None else result + self.bias).permute(0, 3, 1, 2)


class FixedWinogradConv2d(WinogradConv2d):
    """Transforms its filters once."""

    least_pixels_a_channel = 0.5

    @cached_property
    def _kept(self) -> Tensor:
        return super().filters().detach()

    def filters(self) -> Tensor:
        return self._kept


def _both_ways(transform: Tensor, tiles: Tensor) -> Tensor:
    """Along the tiles' rows and columns, which come first."""
    after, before = transform.shape
    return torch.bmm(transform.expand(after, -1, -1), (transform @ tiles.reshape(before, -1)).view(after, before, -1))


class _Spread(torch.autograd.Function):
    """Cuts batch × rows × columns × channels into overlapping tiles, and transforms them.

    Left to autograd, adding the overlaps up again makes a training step a sixth longer.
    """

    @staticmethod
    def forward(context: Any, padded: Tensor) -> Tensor:
        tiles = _tiles(padded)
        context.shapes = padded.shape, tiles.shape
        return _both_ways(PIXELS, tiles).view(READ**2, -1, padded.shape[3])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        padded = gradient.new_zeros(context.shapes[0])
        into, parts = _tiles(padded), _both_ways(PIXELS.T, gradient).view(context.shapes[1])
        for apart in product((slice(TILE), slice(TILE, READ)), repeat=2):  # Within each, no two tiles overlap.
            into[apart].add_(parts[apart])
        return padded


def _tiles(padded: Tensor) -> Tensor:
    return padded.unfold(1, READ, TILE).unfold(2, READ, TILE).permute(4, 5, 0, 1, 2, 3)
