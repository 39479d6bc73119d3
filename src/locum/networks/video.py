"""R(2+1)D-18 (Tran et al. 2018), from torchvision's blocks, at any width."""

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.models.video.resnet import BasicBlock

from locum.networks.classifier import Encoder
from locum.networks.convolution import Conv3d


class VideoResNet(Encoder):
    """At width 64, `backbone` has the layers and names of torchvision's `r2plus1d_18`, so Kinetics weights fit."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.width = 8 * width
        between = width * 45 // 64
        stem = nn.Sequential(
            nn.Conv3d(channels, between, (1, 7, 7), (1, 2, 2), (0, 3, 3), bias=False),
            nn.BatchNorm3d(between),
            nn.ReLU(inplace=True),
            Conv3d(between, width, (3, 1, 1), 1, (1, 0, 0), bias=False),
            nn.BatchNorm3d(width),
            nn.ReLU(inplace=True),
        )
        self.backbone = nn.Sequential(
            OrderedDict(
                stem=stem,
                layer1=_layer(width, width),
                layer2=_layer(width, 2 * width),
                layer3=_layer(2 * width, 4 * width),
                layer4=_layer(4 * width, 8 * width),
            )
        )

    def forward(self, scans: Tensor) -> Tensor:
        return self.backbone(scans)


def _space_then_time(before: int, after: int, between: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(before, between, (1, 3, 3), (1, stride, stride), (0, 1, 1), bias=False),
        nn.BatchNorm3d(between),
        nn.ReLU(inplace=True),
        Conv3d(between, after, (3, 1, 1), (stride, 1, 1), (1, 0, 0), bias=False),
    )


def _layer(before: int, after: int) -> nn.Sequential:
    if before == after:
        first = BasicBlock(before, after, _space_then_time)
    else:
        shortcut = nn.Sequential(nn.Conv3d(before, after, 1, stride=2, bias=False), nn.BatchNorm3d(after))
        first = BasicBlock(before, after, _space_then_time, stride=2, downsample=shortcut)
    return nn.Sequential(first, BasicBlock(after, after, _space_then_time))
