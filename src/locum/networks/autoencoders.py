"""Masked auto-encoders (He et al. 2022).

Each takes scans (batch × channels × slices × rows × columns) and the indices of the visible patches (batch × count).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.classifier import FeatureExtractor
from locum.networks.vit import PATCH, Shape, Transformer, VisionTransformer, patch_grid, to_patches


class TransformerAutoencoder(nn.Module):
    """Encodes only the visible patches, and predicts the others with a decoder of half the width."""

    def __init__(self, encoder: VisionTransformer, decoder_depth: int) -> None:
        super().__init__()
        width = encoder.width // 2
        self.encoder = encoder
        self.narrow = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.decoder = Transformer(encoder.grid, width, decoder_depth)
        self.to_voxels = nn.Linear(width, encoder.embedding.in_features)

    def forward(self, scans: Tensor, visible: Tensor) -> Tensor:
        embedded = self.encoder.embedding(to_patches(scans))
        seen = self.narrow(self.encoder.transformer(embedded, visible))
        tokens = self.mask_token.to(seen.dtype).expand(*embedded.shape[:2], -1)
        return self.to_voxels(self.decoder(tokens.scatter(1, visible[..., None].expand_as(seen), seen)))


class ConvolutionalAutoencoder(nn.Module):
    """Blanks the hidden patches, since a convolution cannot skip them, and predicts them with a two-layer decoder."""

    def __init__(self, encoder: FeatureExtractor, channels: int, shape: Shape) -> None:
        super().__init__()
        self.encoder, self.shape, self.grid = encoder, shape, patch_grid(shape)
        self.decoder = nn.Sequential(
            nn.Conv2d(encoder.width, 128, 3, padding=1), nn.GELU(), nn.Conv2d(128, channels * PATCH**2, 1)
        )

    def forward(self, scans: Tensor, visible: Tensor) -> Tensor:
        shown = scans.new_zeros(len(scans), math.prod(self.grid)).scatter(1, visible, 1)
        features = self.encoder(scans * functional.interpolate(shown.view(-1, 1, *self.grid), self.shape))
        slices = functional.interpolate(features, (self.shape[0], *self.grid[1:])).transpose(1, 2).flatten(0, 1)
        voxels = functional.pixel_shuffle(self.decoder(slices), PATCH)
        return to_patches(voxels.unflatten(0, (len(scans), -1)).transpose(1, 2))


class MaskedAutoencoder(nn.Module):
    """Adds the decoder that suits an encoder, and gives the mean squared error over the hidden patches."""

    def __init__(self, encoder: FeatureExtractor, channels: int, shape: Shape, decoder_depth: int) -> None:
        super().__init__()
        self.whole = (  # Stored weights have this name.
            TransformerAutoencoder(encoder, decoder_depth)
            if isinstance(encoder, VisionTransformer)
            else ConvolutionalAutoencoder(encoder, channels, shape)
        )

    def forward(self, scans: Tensor, visible: Tensor) -> list[Tensor]:
        error = (self.whole(scans, visible.long()).float() - to_patches(scans)).square().mean(dim=2)
        hidden = torch.ones_like(error).scatter(1, visible.long(), 0)
        return [(error * hidden).sum() / hidden.sum().clamp(min=1)]
