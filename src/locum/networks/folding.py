"""Spares a network that only predicts the work that is the same for every scan."""

from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from locum.networks.convolution import Conv3d
from locum.networks.resnet import Residual, ResNet18

# Exact types, since a subclass may do more: timm has norms that also activate, and filters that standardise themselves.
IN_ORDER = (nn.Sequential, Residual, ResNet18)  # In these, a norm that follows a convolution reads its result.
CONVOLUTIONS, NORMS = (nn.Conv2d, nn.Conv3d, Conv3d), (nn.BatchNorm2d, nn.BatchNorm3d)


def fold_norms(network: nn.Module) -> None:
    """Merges batch norms into the filters before them. The network can then be neither trained nor saved."""
    for parent in [each for each in network.eval().modules() if type(each) in IN_ORDER]:
        children: dict[str, Any] = dict(parent._modules)  # `named_children` would skip a layer that is used twice.
        for (first, layer), (second, norm) in pairwise(children.items()):
            if type(layer) in CONVOLUTIONS and type(norm) in NORMS and norm.track_running_stats:
                setattr(parent, first, fuse_conv_bn_eval(layer, norm))
                setattr(parent, second, nn.Identity())
