"""Keypoint CNNs, and the heads that pre-train a keypoint network.

A keypoint network maps batch × 1 × rows × columns to a heat map's logits of that shape, and to descriptors of
batch × `descriptor_size` × rows/8 × columns/8. `logit_offset` is added to the logits.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.unet import LightUp


class LargeKernel(nn.Module):
    """Computes x + Σ conv_k(x) over the odd kernel `sizes` k, folded into one convolution, which is quicker.

    The identity term is left out if the `inputs` and `outputs` channels differ.
    """

    def __init__(self, inputs: int, outputs: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(inputs, outputs, size, padding="same") for size in sizes)
        self.radius, self.has_identity = max(sizes) // 2, inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        kernels: list[Tensor] = [branch.get_parameter("weight") for branch in self.branches]
        if self.has_identity:
            kernels.append(torch.eye(len(kernels[0]), device=features.device)[..., None, None])
        kernel = torch.stack([functional.pad(each, [self.radius - each.shape[2] // 2] * 4) for each in kernels]).sum(0)
        bias = torch.stack([branch.get_parameter("bias") for branch in self.branches]).sum(0)
        return functional.conv2d(features, kernel, bias, padding=self.radius)


def _convolution(inputs: int, outputs: int, kernels: Sequence[int] = ()) -> nn.Module:
    return LargeKernel(inputs, outputs, kernels) if kernels else nn.Conv2d(inputs, outputs, 3, padding=1)


def _two_layers(inputs: int, outputs: int, kernels: Sequence[int] = ()) -> nn.Sequential:
    first, second = _convolution(inputs, outputs, kernels), _convolution(outputs, outputs, kernels)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


class SuperRetina(nn.Module):
    """SuperRetina's U-Net detector and its descriptor head, whose encoder has `width` × (1, 1, 2, 2) channels.

    Every level but the first sums parallel `kernels` of these sizes or, with none, has plain 3 × 3 ones. The
    detector's head has `head_layers` convolutions at full resolution: the last is 1 × 1, and any others are 3 × 3.
    """

    def __init__(
        self, width: int, kernels: Sequence[int], descriptor_size: int, logit_offset: float, head_layers: int
    ) -> None:
        super().__init__()
        self.logit_offset = logit_offset
        widths = [width, width, 2 * width, 2 * width]
        self.encoder = nn.ModuleList(
            [_two_layers(1, width), *(_two_layers(*pair, kernels) for pair in pairwise(widths))]
        )
        self.decoder = nn.ModuleList(_two_layers(coarse + skip, skip) for coarse, skip in pairwise(widths[::-1]))
        self.head = nn.Sequential(
            *(nn.Sequential(_convolution(width, width), nn.ReLU(inplace=True)) for _ in range(head_layers - 1))
        )
        self.detector = nn.Conv2d(width, 1, 1)
        self.descriptor = nn.Sequential(
            nn.Conv2d(widths[-1], descriptor_size, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(descriptor_size, descriptor_size, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(descriptor_size, descriptor_size, 2, stride=2),
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for stage in self.encoder:
            levels.append(stage(functional.max_pool2d(levels[-1], 2) if levels else pixels))
        features = levels[-1]
        for stage, skip in zip(self.decoder, levels[-2::-1], strict=True):
            features = stage(torch.cat([functional.interpolate(features, skip.shape[2:], mode="bilinear"), skip], 1))
        return [self.detector(self.head(features)) + self.logit_offset, self.descriptor(levels[-1])]


def _normalised(layer: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class LightRetina(nn.Module):
    """A quicker SuperRetina with a strided stem and batch normalisation, and `width` × (1, 2, 4, 6) channels.

    It does no work at full resolution, and goes down to a sixteenth. `kernels` are as in `SuperRetina`.
    """

    def __init__(self, width: int, kernels: Sequence[int], descriptor_size: int, logit_offset: float) -> None:
        super().__init__()
        self.logit_offset = logit_offset
        widths, depths = [width, 2 * width, 4 * width, 6 * width], (1, 1, 2)
        self.stem = _normalised(nn.Conv2d(1, width, 6, stride=2, padding=2), width)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                _normalised(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), outputs),
                *(_normalised(_convolution(outputs, outputs, kernels), outputs) for _ in range(depth)),
            )
            for (inputs, outputs), depth in zip(pairwise(widths), depths, strict=True)
        )
        self.to_eighth = LightUp(widths[3], widths[2], widths[3], is_3d=False)
        self.to_quarter = LightUp(widths[3], widths[1], width, is_3d=False)
        self.detector = nn.Sequential(nn.Conv2d(width, 16, 3, padding=1), nn.PixelShuffle(4))
        self.descriptor = nn.Conv2d(widths[3], descriptor_size, 1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.stem(pixels).contiguous(memory_format=torch.channels_last)]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        eighth = self.to_eighth(levels[3], levels[2])
        return [self.detector(self.to_quarter(eighth, levels[1])) + self.logit_offset, self.descriptor(eighth)]


class Pretrainer(nn.Module):
    """Gives an inpainted picture of its input's shape, and logits (batch × 4) for its rotation by k × 90°.

    `network.levels` must give the picture first, and features with `network.deepest` channels last.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.rotation = network, nn.Linear(network.deepest, 4)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        picture, _, deepest = self.network.levels(pixels)
        return [picture, self.rotation(deepest.mean((2, 3)))]
