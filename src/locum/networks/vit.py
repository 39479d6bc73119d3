"""The 3D vision transformer."""

import math

import torch
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from locum.networks.classifier import FeatureExtractor

PATCH = 8
Shape = tuple[int, int, int]


def patch_shape(shape: Shape) -> Shape:
    """8³ voxels, or as deep as divides a scan with few slices."""
    return max(depth for depth in range(1, PATCH + 1) if shape[0] % depth == 0), PATCH, PATCH


def patch_grid(shape: Shape) -> Shape:
    return shape[0] // patch_shape(shape)[0], shape[1] // PATCH, shape[2] // PATCH


def to_patches(scans: Tensor) -> Tensor:
    """Batch × channels × depth × rows × columns becomes batch × patches × values."""
    batch, channels, depth, rows, columns = scans.shape
    grid, patch = patch_grid((depth, rows, columns)), patch_shape((depth, rows, columns))
    cut = scans.reshape(batch, channels, grid[0], patch[0], grid[1], patch[1], grid[2], patch[2])
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(batch, math.prod(grid), -1)


class Transformer(nn.Module):
    def __init__(self, grid: Shape, width: int, depth: int) -> None:
        super().__init__()
        heads = width // 64 if width % 64 == 0 else 1
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        # Learned, but started from sines: a hundred scans are too few to learn from nothing where a patch lies.
        sines = build_sincos2d_pos_embed(list(grid), dim=4 * math.ceil(width / 6), temperature=100.0)
        self.position = nn.Parameter(sines[None, :, :width].clone())

    def forward(self, tokens: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` is batch × count: the indices of the only tokens to attend to and return."""
        tokens = tokens + self.position
        if kept is not None:
            tokens = torch.take_along_dim(tokens, kept[..., None], dim=1)
        return self.norm(self.blocks(tokens))


class VisionTransformer(FeatureExtractor):
    def __init__(self, channels: int, shape: Shape, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.grid = width, patch_grid(shape)
        self.embedding = nn.Linear(channels * math.prod(patch_shape(shape)), width)
        self.transformer = Transformer(self.grid, width, depth)

    def forward(self, scans: Tensor) -> Tensor:
        tokens = self.transformer(self.embedding(to_patches(scans)))
        return tokens.transpose(1, 2).unflatten(2, self.grid)
