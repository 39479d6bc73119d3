"""The two networks of a conditional GAN from some sequences to another."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.unet import Encoder, UNet

MEAN_MOMENTUM = 0.02  # The healthy mean follows about the last fifty batches.
USUAL_LOG_ERROR = -1.5


def _halving(inputs: int, outputs: int, *, norm: bool) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 4, stride=2, padding=1, bias=not norm)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs) if norm else nn.Identity(), nn.LeakyReLU(0.2))


def _halvings(channels: int, widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(_halving(*pair, norm=at > 0) for at, pair in enumerate(pairwise([channels, *widths]))))


class StridedEncoder(Encoder):
    """The first four of the paper's seven layers."""

    finest = 2

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.widths = [width * 2**level for level in range(4)]
        self.levels = _halvings(channels, self.widths)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(accumulate(self.levels, lambda features, level: level(features), initial=pixels))[1:]


class Generator(nn.Module):
    """A 2D U-Net with spatial dropout after each decoder layer. It also learns how far off it tends to be."""

    healthy_mean: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.unet = UNet(encoder, 2, volumetric=False, light=True)
        self.register_buffer("healthy_mean", torch.zeros(encoder.widths[-1], 1, 1))
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, scans: Tensor, kept: Tensor, injected: Tensor) -> list[Tensor]:
        """The samples' mean and variance, and the expected absolute error, each as batch × rows × columns.

        `kept` is the dropout: a factor for each channel, as samples × (batch or 1) × channels. With `injected` at 1,
        the innermost features give way to their healthy mean. Whatever no dropout has touched is computed once.
        """
        *skips, features = self.unet.encoder(scans.flatten(1, 2).contiguous(memory_format=torch.channels_last))
        if self.training:
            self._follow_mean(features.detach())
        features = features + injected.to(features.dtype) * (self.healthy_mean.to(features.dtype) - features)
        by_sample = (-1, scans.shape[0])
        for up, skip in zip(self.unet.decoder, reversed(skips), strict=True):
            coarse = functional.interpolate(up.narrow(features), skip.shape[2:])  # type: ignore[operator]
            joined = coarse.unflatten(0, by_sample) + up.lateral(skip)  # type: ignore[operator]
            merged = up.merge(joined.flatten(0, 1)).unflatten(0, by_sample)  # type: ignore[operator]
            factors, kept = kept[..., : merged.shape[2]], kept[..., merged.shape[2] :]
            features = (merged * factors[..., None, None].to(merged.dtype)).flatten(0, 1)
            features = features.contiguous(memory_format=torch.channels_last)
        packed = functional.pixel_shuffle(self.unet.head(features), self.unet.encoder.finest)
        packed = packed[..., : scans.shape[3], : scans.shape[4]]
        samples, log_error = packed.float().unflatten(0, by_sample).unbind(2)
        mean = samples.mean(dim=0)
        return [mean, (samples - mean).square().mean(dim=0), (log_error.mean(dim=0) + USUAL_LOG_ERROR).exp()]

    def _follow_mean(self, innermost: Tensor) -> None:
        seen = self.get_buffer("batches_seen").add_(1)
        self.healthy_mean.lerp_(innermost.float().mean((0, 2, 3))[:, None, None], (1 / seen).clamp(min=MEAN_MOMENTUM))


class Uniform(nn.Module):
    """Stands in for a generator, and expects the usual tissue everywhere. What differs from it is the scan itself."""

    tissue: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tissue", torch.tensor(0.0))

    def forward(self, scans: Tensor, kept: Tensor, injected: Tensor) -> list[Tensor]:
        return [self.tissue.expand_as(scans[:, 0, 0])] * 3


class PatchGan(nn.Sequential):
    """Four layers that judge, patch by patch, whether a target is the real one for its sources."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(*_halvings(channels, [width, 2 * width, 4 * width]), nn.Conv2d(4 * width, 1, 4, padding=1))
