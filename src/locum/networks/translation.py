"""The generator and the discriminator of a conditional GAN that synthesises one sequence from others."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.unet import Encoder, UNet


def _strided_block(inputs: int, outputs: int, *, norm: bool) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 4, stride=2, padding=1, bias=not norm)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs) if norm else nn.Identity(), nn.LeakyReLU(0.2))


def _strided_blocks(channels: int, widths: list[int]) -> nn.Sequential:
    pairs = enumerate(pairwise([channels, *widths]))
    return nn.Sequential(*(_strided_block(*pair, norm=level > 0) for level, pair in pairs))


class StridedEncoder(Encoder):
    """Has four convolutions of stride 2, the first of the paper's seven layers. `width` doubles at each."""

    first_stride = 2

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.widths = [width * 2**level for level in range(4)]
        self.levels = _strided_blocks(channels, self.widths)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return list(accumulate(self.levels, lambda features, level: level(features), initial=pixels))[1:]


class ConcatenatingUp(nn.Module):
    """A decoder layer that upsamples, concatenates the skip connection, and convolves once."""

    def __init__(self, coarse: int, skip: int, width: int) -> None:
        super().__init__()
        convolution = nn.Conv2d(coarse + skip, width, 3, padding=1, bias=False)
        self.merge = nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def _joined(up: Any, coarse: Tensor, skip: Tensor) -> Tensor:
    """Join the features of all dropout samples, as (samples × batch) × channels × ..., to the skip that they share."""
    is_added = not isinstance(up, ConcatenatingUp)
    coarse = functional.interpolate(up.narrow(coarse) if is_added else coarse, skip.shape[2:])
    if is_added:
        return (coarse.unflatten(0, (-1, skip.shape[0])) + up.lateral(skip)).flatten(0, 1)
    shared = skip.expand(coarse.unflatten(0, (-1, skip.shape[0])).shape[0], -1, -1, -1, -1)
    return torch.cat([coarse, shared.flatten(0, 1).to(coarse.dtype)], dim=1)


class Generator(nn.Module):
    """A 2D U-Net with spatial dropout after each decoder layer. It also predicts its own absolute error.

    Args:
        decoder_width: The greatest width of the decoder.
        log_error_offset: What is added to the predicted log error, so that it starts near a usual value.
        mean_momentum: How fast the healthy mean, a running mean of the bottleneck features, follows training.
            `set_healthy_mean` replaces that with the mean of a pass over the scans.
        concatenates: Whether the skip connections are concatenated, as in the paper, or added.
    """

    healthy_mean: Tensor

    def __init__(
        self, encoder: Encoder, decoder_width: int, log_error_offset: float, mean_momentum: float, *, concatenates: bool
    ) -> None:
        super().__init__()
        self.unet = UNet(encoder, 2, is_3d=False, light_width=decoder_width)
        if concatenates:
            widths = [up.get_parameter("narrow.weight").shape[0] for up in self.unet.decoder]
            sizes = zip([encoder.widths[-1], *widths], encoder.widths[-2::-1], widths, strict=False)
            self.unet.decoder = nn.ModuleList(ConcatenatingUp(*each) for each in sizes)
        self.log_error_offset, self.mean_momentum = log_error_offset, mean_momentum
        self.register_buffer("healthy_mean", torch.zeros(encoder.widths[-1], 1, 1))
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, scans: Tensor, kept: Tensor, injected: Tensor) -> list[Tensor]:
        """Give the dropout samples' mean and variance, and the predicted error, each as batch × rows × columns.

        Args:
            scans: Batch × sequences × slices × rows × columns. The middle slice is synthesised.
            kept: The dropout's factor for each of the decoder's channels, as samples × (batch or 1) × channels. The
                encoder has no dropout, so it runs once for all samples.
            injected: A scalar: 1 replaces the bottleneck features with their healthy mean, and 0 keeps them.
        """
        *skips, features = self._encode(scans)
        if self.training:
            self._update_mean(features.detach())
        features = features + injected.to(features.dtype) * (self.healthy_mean.to(features.dtype) - features)
        by_sample = (-1, scans.shape[0])
        for up, skip in zip(self.unet.decoder, reversed(skips), strict=True):
            merged = up.merge(_joined(up, features, skip)).unflatten(0, by_sample)  # type: ignore[operator]
            factors, kept = kept[..., : merged.shape[2]], kept[..., merged.shape[2] :]
            features = (merged * factors[..., None, None].to(merged.dtype)).flatten(0, 1)
            features = features.contiguous(memory_format=torch.channels_last)
        packed = functional.pixel_shuffle(self.unet.head(features), self.unet.encoder.first_stride)
        packed = packed[..., : scans.shape[3], : scans.shape[4]]
        samples, log_error = packed.float().unflatten(0, by_sample).unbind(2)
        mean = samples.mean(dim=0)
        return [mean, (samples - mean).square().mean(dim=0), (log_error.mean(dim=0) + self.log_error_offset).exp()]

    @torch.no_grad()
    def set_healthy_mean(self, batches: Iterable[Tensor]) -> None:
        """Make the healthy mean that of these batches' slices, each counted once, with the encoder as in prediction."""
        self.eval()
        means = [self._encode(scans)[-1].float().mean((2, 3)) for scans in batches]
        self.healthy_mean.copy_(torch.cat(means).mean(dim=0)[:, None, None])

    def _encode(self, scans: Tensor) -> list[Tensor]:
        return self.unet.encoder(scans.flatten(1, 2).contiguous(memory_format=torch.channels_last))

    def _update_mean(self, bottleneck: Tensor) -> None:
        weight = (1 / self.get_buffer("batches_seen").add_(1)).clamp(min=self.mean_momentum)
        self.healthy_mean.lerp_(bottleneck.float().mean((0, 2, 3))[:, None, None], weight)


class PatchGan(nn.Sequential):
    """Maps sources and a target (batch × channels × rows × columns) to a logit for each patch that it is real."""

    def __init__(self, channels: int, width: int) -> None:
        blocks = _strided_blocks(channels, [width, 2 * width, 4 * width])
        super().__init__(*blocks, nn.Conv2d(4 * width, 1, 4, padding=1))
