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

PLAIN_LEVELS = 5
DECODER_WIDEST = 128
NARROW_BELOW = 32  # Channels that the head reads.
UNLIKELY = -3.0  # The logit that a narrow network's foreground classes start from.


def _convolution(inputs: int, outputs: int, side: int, volumetric: bool, *, bias: bool = False) -> nn.Module:
    return (Conv3d if volumetric else nn.Conv2d)(inputs, outputs, side, padding=side // 2, bias=bias)


def _block(inputs: int, outputs: int, volumetric: bool, side: int = 3) -> nn.Sequential:
    norm = (nn.BatchNorm3d if volumetric else nn.BatchNorm2d)(outputs)
    return nn.Sequential(_convolution(inputs, outputs, side, volumetric), norm, nn.ReLU(inplace=True))


def _twice(inputs: int, outputs: int, volumetric: bool) -> nn.Sequential:
    return _block(inputs, outputs, volumetric) + _block(outputs, outputs, volumetric)


class Encoder(nn.Module):
    """An encoder: gives a feature map for each level, finest first."""

    widths: list[int]
    finest = 1  # How much the first level has shrunk the slice.


class PlainEncoder(Encoder):
    def __init__(self, channels: int, width: int, volumetric: bool) -> None:
        super().__init__()
        self.widths = [width * 2**level for level in range(PLAIN_LEVELS)]
        self.levels = nn.ModuleList(_twice(*pair, volumetric) for pair in pairwise([channels, *self.widths]))
        self.pool = (nn.MaxPool3d if volumetric else nn.MaxPool2d)(2, ceil_mode=True)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for level in self.levels:
            features.append(level(self.pool(features[-1]) if features else pixels))
        return features


class AttentionFusion(nn.Module):
    """Concatenates the sequences' channels, weighs each by a gate on their means, and mixes them to one's width."""

    def __init__(self, sequences: int, width: int, volumetric: bool) -> None:
        super().__init__()
        joined = sequences * width
        self.gate = nn.Sequential(nn.Linear(joined, width), nn.ReLU(), nn.Linear(width, joined), nn.Sigmoid())
        self.mix = _block(joined, width, volumetric, side=1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(features), dim=1)
        means = joined.mean(tuple(range(2, joined.ndim)), keepdim=True)
        return self.mix(joined * self.gate(means.flatten(1)).view(means.shape))


class FusedEncoder(Encoder):
    """An encoder for each sequence, fused at every level. `channels` has a count for each sequence."""

    def __init__(self, channels: Sequence[int], width: int, volumetric: bool) -> None:
        super().__init__()
        encoders = [PlainEncoder(count, width, volumetric) for count in channels]
        self.channels, self.widths, self.encoders = list(channels), encoders[0].widths, nn.ModuleList(encoders)
        self.fusions = nn.ModuleList(AttentionFusion(len(channels), each, volumetric) for each in self.widths)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        apart = [encoder(own) for encoder, own in zip(self.encoders, pixels.split(self.channels, 1), strict=True)]
        return [fusion(level) for fusion, level in zip(self.fusions, zip(*apart, strict=True), strict=True)]


class TimmEncoder(Encoder):
    """A timm network without its coarsest stage, which holds most of its weights and adds little to a mask."""

    def __init__(self, name: str, channels: int, width: int | None) -> None:
        super().__init__()
        shrinks = timm_features(name, channels, width).feature_info.reduction()
        self.stages = tuple(stage for stage, shrink in enumerate(shrinks) if shrink <= SIDE_MULTIPLE)
        if not self.stages:
            raise InputError(f"timm's '{name}' shrinks a slice {shrinks[0]} times at once. Choose a finer --encoder.")
        features = timm_features(name, channels, width, self.stages)
        self.backbone, self.widths, self.finest = features.model, features.feature_info.channels(), shrinks[0]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return self.backbone.forward_intermediates(
            pixels, indices=self.stages, stop_early=True, intermediates_only=True
        )


class PlainUp(nn.Module):
    def __init__(self, coarse: int, skip: int, width: int, volumetric: bool) -> None:
        super().__init__()
        self.narrow = _convolution(coarse, width, 1, volumetric)
        self.merge = _twice(width + skip, width, volumetric)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.merge(torch.cat([functional.interpolate(self.narrow(coarse), skip.shape[2:]), skip], dim=1))


class LightUp(nn.Module):
    """Adds where the plain U-Net concatenates, and convolves once: a third of the work."""

    def __init__(self, coarse: int, skip: int, width: int, volumetric: bool) -> None:
        super().__init__()
        self.narrow, self.lateral = (_convolution(inputs, width, 1, volumetric) for inputs in (coarse, skip))
        self.merge = _block(width, width, volumetric)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self.merge(functional.interpolate(self.narrow(coarse), skip.shape[2:]) + self.lateral(skip))


class UNet(nn.Module):
    """Takes batch × channels × slices × rows × columns. Unless it is volumetric, it labels only the middle slice."""

    def __init__(self, encoder: Encoder, outputs: int, *, volumetric: bool, light: bool) -> None:
        super().__init__()
        self.encoder, self.volumetric = encoder, volumetric
        skips = encoder.widths[-2::-1]
        widest = min(DECODER_WIDEST, encoder.widths[-1] // 2)
        widths = [max(widest >> level, 8) for level in range(len(skips))] if light else skips
        self.decoder = nn.ModuleList(
            (LightUp if light else PlainUp)(coarse, skip, width, volumetric)
            for coarse, skip, width in zip([encoder.widths[-1], *widths], skips, widths, strict=False)
        )
        self.head = _convolution(widths[-1], outputs * encoder.finest**2, 1, volumetric, bias=True)

    def forward(self, scans: Tensor, layers: Sequence[int] = ()) -> list[Tensor]:
        """The logits, and then the chosen layers, numbered down the encoder and up the decoder."""
        if self.volumetric:
            features = self.encoder(scans.contiguous(memory_format=torch.channels_last_3d))
        else:
            features = self.encoder(scans.flatten(1, 2).contiguous(memory_format=torch.channels_last))
        for up, skip in zip(self.decoder, features[-2::-1], strict=True):
            features.append(up(features[-1], skip))
        packed = self.head(features[-1])
        by_slice = packed.transpose(1, 2) if self.volumetric else packed[:, None]
        logits = functional.pixel_shuffle(by_slice, self.encoder.finest).transpose(1, 2)
        logits = logits[..., : scans.shape[3], : scans.shape[4]]  # A transformer may have padded to whole patches.
        return [logits, *(features[layer] for layer in layers)]


class Segmenter(nn.Module):
    """Gives a trained U-Net's probabilities, and whether it was trained on mirror images too."""

    mirrors: Tensor

    def __init__(self, unet: UNet, enlargement: float) -> None:
        super().__init__()
        self.unet, self.enlargement = unet, enlargement
        self.register_buffer("mirrors", torch.tensor(False))
        # From even odds, a narrow network may spend all its features on ruling lesions out, and never be sure of one.
        # A wide one has not been seen to, and scores a little less for this start.
        if unet.head.get_parameter("weight").shape[1] < NARROW_BELOW:
            by_class = unet.head.get_parameter("bias").detach().view(-1, unet.encoder.finest**2)
            by_class[0], by_class[1:] = 0, UNLIKELY

    def forward(self, scans: Tensor) -> list[Tensor]:
        [logits] = self.unet(resized(scans, self.enlarged(scans.shape[3:])))
        return [resized(logits.float().softmax(dim=1), scans.shape[3:]), self.mirrors.float()]

    def enlarged(self, sides: Sequence[int]) -> list[int]:
        """The rows and columns that the U-Net works on."""
        return [side * round(8 * self.enlargement) // 8 for side in sides]  # In integers, which an export can follow.


def resized(scans: Tensor, sides: Sequence[int]) -> Tensor:
    """In plane, with or without an axis of slices."""
    if tuple(sides) == scans.shape[-2:]:
        return scans
    return functional.interpolate(scans.flatten(1, -3), tuple(sides), mode="bilinear").unflatten(1, scans.shape[1:-2])
