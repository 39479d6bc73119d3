"""The generator and the discriminator of a conditional GAN that synthesises one sequence from others."""

from itertools import accumulate, pairwise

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


class Generator(nn.Module):
    """A 2D U-Net with spatial dropout after each decoder layer. It also predicts its own absolute error.

    Args:
        decoder_width: The greatest width of the decoder.
        log_error_offset: What is added to the predicted log error, so that it starts near a usual value.
        mean_momentum: How fast the healthy mean, a running mean of the bottleneck features, follows training.
    """

    healthy_mean: Tensor

    def __init__(self, encoder: Encoder, decoder_width: int, log_error_offset: float, mean_momentum: float) -> None:
        super().__init__()
        self.unet = UNet(encoder, 2, is_3d=False, light_width=decoder_width)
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
        *skips, features = self.unet.encoder(scans.flatten(1, 2).contiguous(memory_format=torch.channels_last))
        if self.training:
            self._update_mean(features.detach())
        features = features + injected.to(features.dtype) * (self.healthy_mean.to(features.dtype) - features)
        by_sample = (-1, scans.shape[0])
        for up, skip in zip(self.unet.decoder, reversed(skips), strict=True):
            coarse = functional.interpolate(up.narrow(features), skip.shape[2:])  # type: ignore[operator]
            joined = coarse.unflatten(0, by_sample) + up.lateral(skip)  # type: ignore[operator]
            merged = up.merge(joined.flatten(0, 1)).unflatten(0, by_sample)  # type: ignore[operator]
            factors, kept = kept[..., : merged.shape[2]], kept[..., merged.shape[2] :]
            features = (merged * factors[..., None, None].to(merged.dtype)).flatten(0, 1)
            features = features.contiguous(memory_format=torch.channels_last)
        packed = functional.pixel_shuffle(self.unet.head(features), self.unet.encoder.first_stride)
        packed = packed[..., : scans.shape[3], : scans.shape[4]]
        samples, log_error = packed.float().unflatten(0, by_sample).unbind(2)
        mean = samples.mean(dim=0)
        return [mean, (samples - mean).square().mean(dim=0), (log_error.mean(dim=0) + self.log_error_offset).exp()]

    def _update_mean(self, bottleneck: Tensor) -> None:
        weight = (1 / self.get_buffer("batches_seen").add_(1)).clamp(min=self.mean_momentum)
        self.healthy_mean.lerp_(bottleneck.float().mean((0, 2, 3))[:, None, None], weight)


class PatchGan(nn.Sequential):
    """Maps sources and a target (batch × channels × rows × columns) to a logit for each patch that it is real."""

    def __init__(self, channels: int, width: int) -> None:
        blocks = _strided_blocks(channels, [width, 2 * width, 4 * width])
        super().__init__(*blocks, nn.Conv2d(4 * width, 1, 4, padding=1))
