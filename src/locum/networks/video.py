"""The R(2+1)D-18 video network (Tran et al. 2018), as torchvision builds it."""

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.models.video import r2plus1d_18
from torchvision.models.video.resnet import BasicBlock, Conv2Plus1D

from locum.networks.classifier import FeatureExtractor
from locum.networks.convolution import Conv3d

STANDARD_WIDTH = 64


class VideoResNet(FeatureExtractor):
    """torchvision's `r2plus1d_18` without its head, for any number of channels. Kinetics weights fit at width 64."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        resnet, between = r2plus1d_18(), width * 45 // STANDARD_WIDTH
        resnet.stem[0] = nn.Conv3d(channels, between, (1, 7, 7), (1, 2, 2), (0, 3, 3), bias=False)
        if width != STANDARD_WIDTH:
            resnet.stem[1], resnet.stem[4] = nn.BatchNorm3d(between), nn.BatchNorm3d(width)
            resnet.stem[3], resnet.inplanes = nn.Conv3d(between, width, (3, 1, 1), 1, (1, 0, 0), bias=False), width
            for stage in range(4):
                layer = resnet._make_layer(BasicBlock, Conv2Plus1D, width * 2**stage, 2, stride=2 if stage else 1)
                setattr(resnet, f"layer{stage + 1}", layer)
        self.backbone, self.width = nn.Sequential(OrderedDict(list(resnet.named_children())[:-2])), 8 * width
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d):
                layer.__class__ = Conv3d  # A clip of two frames would get a wrong gradient in bf16.

    def forward(self, scans: Tensor) -> Tensor:
        return self.backbone(scans)
