"""Masked auto-encoders (He et al. 2022).

Each takes scans and the indices of the patches left visible (batch × count), and predicts every patch.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.networks.classifier import FeatureExtractor
from locum.networks.vit import PATCH, Shape, Transformer, VisionTransformer, patch_grid, to_patches

DECODER_DEPTH = 2  # The paper says only "light".


class TransformerAutoEncoder(nn.Module):
    """The encoder sees only the visible patches; a narrower decoder fills in the others."""

    def __init__(self, encoder: VisionTransformer) -> None:
        super().__init__()
        width = encoder.width // 2
        self.encoder = encoder
        self.narrow = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.decoder = Transformer(encoder.grid, width, DECODER_DEPTH)
        self.to_voxels = nn.Linear(width, encoder.embedding.in_features)

    def forward(self, scans: Tensor, visible: Tensor) -> Tensor:
        embedded = self.encoder.embedding(to_patches(scans))
        seen = self.narrow(self.encoder.transformer(embedded, visible))
        tokens = self.mask_token.to(seen.dtype).expand(*embedded.shape[:2], -1)
        return self.to_voxels(self.decoder(tokens.scatter(1, visible[..., None].expand_as(seen), seen)))


class ConvolutionalAutoEncoder(nn.Module):
    """A convolution can't skip patches, so the hidden ones are blanked instead."""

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


def masked_autoencoder(encoder: FeatureExtractor, channels: int, shape: Shape) -> nn.Module:
    if isinstance(encoder, VisionTransformer):
        return TransformerAutoEncoder(encoder)
    return ConvolutionalAutoEncoder(encoder, channels, shape)
