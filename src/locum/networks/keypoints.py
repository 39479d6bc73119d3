"""SuperRetina and a light version of it. Each gives a heat map's logits, and descriptors at an eighth of the size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.unet import LightUp

RARE = -3.0  # The logit that a heat map starts from.


class LargeKernel(nn.Module):
    """The sum of convolutions of several sizes, and of the input. They are folded into one kernel, which is quicker."""

    def __init__(self, inputs: int, outputs: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(inputs, outputs, size, padding="same") for size in sizes)
        self.reach, self.has_identity = max(sizes) // 2, inputs == outputs

    def forward(self, features: Tensor) -> Tensor:
        kernels: list[Tensor] = [branch.get_parameter("weight") for branch in self.branches]
        if self.has_identity:
            kernels.append(torch.eye(len(kernels[0]), device=features.device)[..., None, None])
        kernel = torch.stack([functional.pad(each, [self.reach - each.shape[2] // 2] * 4) for each in kernels]).sum(0)
        bias = torch.stack([branch.get_parameter("bias") for branch in self.branches]).sum(0)
        return functional.conv2d(features, kernel, bias, padding=self.reach)


def _convolution(inputs: int, outputs: int, kernels: Sequence[int] = ()) -> nn.Module:
    return LargeKernel(inputs, outputs, kernels) if kernels else nn.Conv2d(inputs, outputs, 3, padding=1)


def _twice(inputs: int, outputs: int, kernels: Sequence[int] = ()) -> nn.Sequential:
    first, second = _convolution(inputs, outputs, kernels), _convolution(outputs, outputs, kernels)
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


class SuperRetina(nn.Module):
    """With `kernels`, every stage but the first has large ones."""

    def __init__(self, width: int, kernels: Sequence[int], descriptor: int) -> None:
        super().__init__()
        widths = [width, width, 2 * width, 2 * width]
        self.encoder = nn.ModuleList([_twice(1, width), *(_twice(*pair, kernels) for pair in pairwise(widths))])
        self.decoder = nn.ModuleList(_twice(coarse + skip, skip) for coarse, skip in pairwise(widths[::-1]))
        self.detector = nn.Conv2d(width, 1, 1)
        self.descriptor = nn.Sequential(
            nn.Conv2d(widths[-1], descriptor, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(descriptor, descriptor, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(descriptor, descriptor, 2, stride=2),
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for stage in self.encoder:
            levels.append(stage(functional.max_pool2d(levels[-1], 2) if levels else pixels))
        features = levels[-1]
        for stage, skip in zip(self.decoder, levels[-2::-1], strict=True):
            features = stage(torch.cat([functional.interpolate(features, skip.shape[2:], mode="bilinear"), skip], 1))
        return [self.detector(features) + RARE, self.descriptor(levels[-1])]


def _normalised(layer: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class LightRetina(nn.Module):
    """Does next to nothing at full size, where SuperRetina does most of its work, and sees twice as far."""

    def __init__(self, width: int, kernels: Sequence[int], descriptor: int) -> None:
        super().__init__()
        widths, depths = [width, 2 * width, 4 * width, 6 * width], (1, 1, 2)
        self.stem = _normalised(nn.Conv2d(1, width, 6, stride=2, padding=2), width)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                _normalised(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), outputs),
                *(_normalised(_convolution(outputs, outputs, kernels), outputs) for _ in range(depth)),
            )
            for (inputs, outputs), depth in zip(pairwise(widths), depths, strict=True)
        )
        self.to_eighth = LightUp(widths[3], widths[2], widths[3], volumetric=False)
        self.to_quarter = LightUp(widths[3], widths[1], width, volumetric=False)
        self.detector = nn.Sequential(nn.Conv2d(width, 16, 3, padding=1), nn.PixelShuffle(4))
        self.descriptor = nn.Conv2d(widths[3], descriptor, 1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.stem(pixels).contiguous(memory_format=torch.channels_last)]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        eighth = self.to_eighth(levels[3], levels[2])
        return [self.detector(self.to_quarter(eighth, levels[1])) + RARE, self.descriptor(eighth)]


class NoKeypoints(nn.Module):
    """Holds a network's place where the keypoints are not learned."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("nothing", torch.tensor(0.0))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return [pixels.mean()]
