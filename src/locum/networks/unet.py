"""U-Nets: the paper's plain student and fusing teacher, and a light one on a pretrained encoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.errors import InputError
from locum.images.patches import SIDE_MULTIPLE
from locum.networks.backbones import timm_features
from locum.networks.convolution import Conv3d


def _convolution(inputs: int, outputs: int, side: int, is_3d: bool, *, bias: bool = False) -> nn.Module:
    return (Conv3d if is_3d else nn.Conv2d)(inputs, outputs, side, padding=side // 2, bias=bias)


def _block(inputs: int, outputs: int, is_3d: bool, side: int = 3) -> nn.Sequential:
    norm = (nn.BatchNorm3d if is_3d else nn.BatchNorm2d)(outputs)
    return nn.Sequential(_convolution(inputs, outputs, side, is_3d), norm, nn.ReLU(inplace=True))


def _double_block(inputs: int, outputs: int, is_3d: bool) -> nn.Sequential:
    return _block(inputs, outputs, is_3d) + _block(outputs, outputs, is_3d)


class Encoder(nn.Module):
    """The contracting path of a U-Net. It gives a feature map for each level, from the finest, with these `widths`."""

    widths: list[int]
    first_stride = 1  # The first level has downsampled the input by this factor.


class PlainEncoder(Encoder):
    """Has two convolutions at each of `levels` levels, with max pooling between. `width` doubles at each level."""

    def __init__(self, channels: int, width: int, levels: int, is_3d: bool) -> None:
        super().__init__()
        self.widths = [width * 2**level for level in range(levels)]
        self.levels = nn.ModuleList(_double_block(*pair, is_3d) for pair in pairwise([channels, *self.widths]))
        self.pool = (nn.MaxPool3d if is_3d else nn.MaxPool2d)(2, ceil_mode=True)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for level in self.levels:
            features.append(level(self.pool(features[-1]) if features else pixels))
        return features


class AttentionFusion(nn.Module):
    """Concatenates the sequences' features, weights them by squeeze-and-excitation, and mixes them to `width`."""

    def __init__(self, sequences: int, width: int, is_3d: bool) -> None:
        super().__init__()
        joined = sequences * width
        self.gate = nn.Sequential(nn.Linear(joined, width), nn.ReLU(), nn.Linear(width, joined), nn.Sigmoid())
        self.mix = _block(joined, width, is_3d, side=1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(features), dim=1)
        means = joined.mean(tuple(range(2, joined.ndim)), keepdim=True)
        return self.mix(joined * self.gate(means.flatten(1)).view(means.shape))


class FusedEncoder(Encoder):
    """Has a plain encoder for each sequence, and fuses them at every level. `channels` has each sequence's count."""

    def __init__(self, channels: Sequence[int], width: int, levels: int, is_3d: bool) -> None:
        super().__init__()
        encoders = [PlainEncoder(count, width, levels, is_3d) for count in channels]
        self.channels, self.widths, self.encoders = list(channels), encoders[0].widths, nn.ModuleList(encoders)
        self.fusions = nn.ModuleList(AttentionFusion(len(channels), each, is_3d) for each in self.widths)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        apart = [encoder(own) for encoder, own in zip(self.encoders, pixels.split(self.channels, 1), strict=True)]
        return [fusion(level) for fusion, level in zip(self.fusions, zip(*apart, strict=True), strict=True)]


class TimmEncoder(Encoder):
    """A timm network up to a stride of 16. The last stage holds most of the weights, and adds little to a mask."""

    def __init__(self, name: str, channels: int, width: int | None) -> None:
        super().__init__()
        strides = timm_features(name, channels, width).feature_info.reduction()
        self.stages = tuple(stage for stage, stride in enumerate(strides) if stride <= SIDE_MULTIPLE)
        if not self.stages:
            raise InputError(f"timm's '{name}' shrinks a slice {strides[0]} times at once. Choose a finer --encoder.")
        features = timm_features(name, channels, width, self.stages)
        self.backbone, self.widths, self.first_stride = features.model, features.feature_info.channels(), strides[0]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.backbone.forward_intermediates(
            pixels, indices=self.stages, stop_early=True, intermediates_only=True
        )


class PlainUp(nn.Module):
    """A decoder level that upsamples, concatenates the skip connection, and convolves twice."""

    def __init__(self, coarse: int, skip: int, width: int, is_3d: bool) -> None:
        super().__init__()
        self.narrow = _convolution(coarse, width, 1, is_3d)
        self.merge = _double_block(width + skip, width, is_3d)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.merge(torch.cat([functional.interpolate(self.narrow(coarse), skip.shape[2:]), skip], dim=1))


class LightUp(nn.Module):
    """A decoder level that upsamples, adds the skip connection, and convolves once, for a third of the work."""

    def __init__(self, coarse: int, skip: int, width: int, is_3d: bool) -> None:
        super().__init__()
        self.narrow, self.lateral = (_convolution(inputs, width, 1, is_3d) for inputs in (coarse, skip))
        self.merge = _block(width, width, is_3d)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.merge(functional.interpolate(self.narrow(coarse), skip.shape[2:]) + self.lateral(skip))


class UNet(nn.Module):
    """Maps batch × channels × slices × rows × columns to logits of that layout. In 2D it labels the middle slice.

    Args:
        outputs: The number of channels of the logits.
        light_width: The greatest width of a light decoder. With None, the decoder is a plain one.
    """

    def __init__(self, encoder: Encoder, outputs: int, *, is_3d: bool, light_width: int | None) -> None:
        super().__init__()
        self.encoder, self.is_3d = encoder, is_3d
        skips = encoder.widths[-2::-1]
        widest = min(light_width or 0, encoder.widths[-1] // 2)
        widths = [max(widest >> level, 8) for level in range(len(skips))] if light_width else skips
        self.decoder = nn.ModuleList(
            (LightUp if light_width else PlainUp)(coarse, skip, width, is_3d)
            for coarse, skip, width in zip([encoder.widths[-1], *widths], skips, widths, strict=False)
        )
        self.head = _convolution(widths[-1], outputs * encoder.first_stride**2, 1, is_3d, bias=True)

    def forward(self, scans: Tensor, layers: Sequence[int] = ()) -> list[Tensor]:
        """Give the logits, and then the features of `layers`, numbered down the encoder and up the decoder."""
        if self.is_3d:
            features = self.encoder(scans.contiguous(memory_format=torch.channels_last_3d))
        else:
            features = self.encoder(scans.flatten(1, 2).contiguous(memory_format=torch.channels_last))
        for up, skip in zip(self.decoder, features[-2::-1], strict=True):
            features.append(up(features[-1], skip))
        packed = self.head(features[-1])
        by_slice = packed.transpose(1, 2) if self.is_3d else packed[:, None]
        logits = functional.pixel_shuffle(by_slice, self.encoder.first_stride).transpose(1, 2)
        logits = logits[..., : scans.shape[3], : scans.shape[4]]  # A transformer may have padded to whole patches.
        return [logits, *(features[layer] for layer in layers)]


class Segmenter(nn.Module):
    """Gives a U-Net's probabilities at the input's size. The U-Net sees the rows and columns `upscale` times larger."""

    def __init__(self, unet: UNet, upscale: float) -> None:
        super().__init__()
        self.unet, self.upscale = unet, upscale

    def forward(self, scans: Tensor) -> list[Tensor]:
        [logits] = self.unet(resized(scans, self.upscaled(scans.shape[3:])))
        return [resized(logits.float().softmax(dim=1), scans.shape[3:])]

    def upscaled(self, sides: Sequence[int]) -> list[int]:
        return [side * round(8 * self.upscale) // 8 for side in sides]  # An ONNX export can trace integer arithmetic.


def resized(scans: Tensor, sides: Sequence[int]) -> Tensor:
    """Resize the last two axes bilinearly."""
    if tuple(sides) == scans.shape[-2:]:
        return scans
    return functional.interpolate(scans.flatten(1, -3), tuple(sides), mode="bilinear").unflatten(1, scans.shape[1:-2])
