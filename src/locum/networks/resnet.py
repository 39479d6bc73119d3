"""ResNet-18 (He et al. 2016), the default encoder. Importing timm for it would take half of a cold start.

Its layers have the names that timm's have, so the same weights fit, and they start out alike.
"""

from collections.abc import Sequence

from torch import Tensor, nn

STEM_WIDTH = 64
SHRINKS = (2, 4, 8, 16, 32)  # Of the stem, and of each stage after it.


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _convolution(width, width, 3), nn.BatchNorm2d(width)
        nn.init.zeros_(self.bn2.weight)
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != width:
            self.downsample.extend([_convolution(inputs, width, 1, stride), nn.BatchNorm2d(width)])

    def forward(self, features: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return change.add_(self.downsample(features)).relu_()


class ResNet18(nn.Module):
    """Built as far as the stage `last`, where the stem is stage 0."""

    def __init__(self, channels: int, width: int, last: int) -> None:
        super().__init__()
        self.widths = [STEM_WIDTH, *(width * 2**stage for stage in range(last))]
        self.conv1, self.bn1 = _convolution(channels, STEM_WIDTH, 7, stride=2), nn.BatchNorm2d(STEM_WIDTH)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        for stage, own in enumerate(self.widths[1:], 1):
            first = Residual(self.widths[stage - 1], own, stride=min(stage, 2))
            self.add_module(f"layer{stage}", nn.Sequential(first, Residual(own, own)))

    def forward_intermediates(self, pixels: Tensor, indices: Sequence[int], **_: bool) -> list[Tensor]:
        """The chosen stages' features, as timm's networks give them."""
        features = [self.bn1(self.conv1(pixels)).relu_()]
        for stage in range(1, len(self.widths)):
            given = self.maxpool(features[0]) if stage == 1 else features[-1]
            features.append(self.get_submodule(f"layer{stage}")(given))
        return [features[stage] for stage in indices]
