"""The 3D vision transformer of Zhang et al. (2023)."""

import math

import torch
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from locum.networks.classifier import FeatureExtractor

PATCH = 8
Shape = tuple[int, int, int]


def patch_shape(shape: Shape) -> Shape:
    """Give the shape of a patch: 8³ voxels, or the greatest depth below 8 that divides the number of slices."""
    return max(depth for depth in range(1, PATCH + 1) if shape[0] % depth == 0), PATCH, PATCH


def patch_grid(shape: Shape) -> Shape:
    return shape[0] // patch_shape(shape)[0], shape[1] // PATCH, shape[2] // PATCH


def to_patches(scans: Tensor) -> Tensor:
    """Cut batch × channels × depth × rows × columns into batch × patches × values."""
    batch, channels, depth, rows, columns = scans.shape
    grid, patch = patch_grid((depth, rows, columns)), patch_shape((depth, rows, columns))
    patches = scans.reshape(batch, channels, grid[0], patch[0], grid[1], patch[1], grid[2], patch[2])
    return patches.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(batch, math.prod(grid), -1)


class Transformer(nn.Module):
    """A stack of `depth` transformer blocks over batch × tokens × width, with a position for each place in `grid`."""

    def __init__(self, grid: Shape, width: int, depth: int) -> None:
        super().__init__()
        heads = width // 64 if width % 64 == 0 else 1
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        # The positions start as sines, since a hundred scans are too few to learn them from nothing.
        sines = build_sincos2d_pos_embed(list(grid), dim=4 * math.ceil(width / 6), temperature=100.0)
        self.position = nn.Parameter(sines[None, :, :width].clone())

    def forward(self, tokens: Tensor, kept: Tensor | None = None) -> Tensor:
        """Transform the tokens or, given `kept` (batch × count), only those with these indices."""
        tokens = tokens + self.position
        if kept is not None:
            tokens = torch.take_along_dim(tokens, kept[..., None], dim=1)
        return self.norm(self.blocks(tokens))


class VisionTransformer(FeatureExtractor):
    """Embeds the patches of a scan of fixed `shape`, and gives `width` features for each after `depth` blocks."""

    def __init__(self, channels: int, shape: Shape, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.grid = width, patch_grid(shape)
        self.embedding = nn.Linear(channels * math.prod(patch_shape(shape)), width)
        self.transformer = Transformer(self.grid, width, depth)

    def forward(self, scans: Tensor) -> Tensor:
        tokens = self.transformer(self.embedding(to_patches(scans)))
        return tokens.transpose(1, 2).unflatten(2, self.grid)
