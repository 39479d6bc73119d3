"""Augments whole batches of batch × channels × slices × rows × columns, on their device.

Nothing is mirrored or played backwards: the side of a lesion, or the order of frames, may be the label.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

DEGREES = 30
SHIFT = 0.05  # Of the side.
ZOOM = 0.1
LOG_GAMMA = 0.4
CONTRAST = 0.2
# In standard deviations of the scan.
BRIGHTNESS = 0.2
SHADING = 0.4
NOISE = 0.3
SHADING_KNOTS = 6
TILES = 8  # To a side.
MOST_ERASED = 0.5


def jitter(scans: Tensor, *, is_volume: bool) -> Tensor:
    """A volume's size is known in mm and may be the finding, so it is not zoomed. A clip's frames share a shading."""
    moved = move(scans.float(), zoom=0 if is_volume else ZOOM)
    return vary_intensity(moved, shadings=scans.shape[2] if is_volume else 1)


def move(scans: Tensor, zoom: float) -> Tensor:
    """Turns, zooms and shifts each scan in plane, the same for all its slices."""
    angle, scale = _uniform(scans, math.radians(DEGREES)), 1 + _uniform(scans, zoom)
    cos, sin, aspect = scale * angle.cos(), scale * angle.sin(), scans.shape[3] / scans.shape[4]
    entries = [cos, -sin * aspect, _uniform(scans, 2 * SHIFT), sin / aspect, cos, _uniform(scans, 2 * SHIFT)]
    planes = scans.flatten(1, 2)
    grid = functional.affine_grid(torch.cat(entries, dim=1).view(-1, 2, 3), list(planes.shape), align_corners=False)
    return functional.grid_sample(planes, grid, padding_mode="border", align_corners=False).view(scans.shape)


def vary_intensity(scans: Tensor, shadings: int) -> Tensor:
    """Keeps a network from knowing a hundred patients by their scanners' contrast and their coils' shading."""
    voxels = (2, 3, 4)
    low = scans.amin(voxels, keepdim=True)
    curved = (scans - low + 1e-6) ** _uniform(scans, LOG_GAMMA).exp()
    spread, mean = torch.std_mean(curved, voxels, keepdim=True)
    varied = (curved - mean) / (spread + 1e-6) * (1 + _uniform(scans, CONTRAST)) + _uniform(scans, BRIGHTNESS)
    knots = SHADING * torch.randn(len(scans), shadings, SHADING_KNOTS, SHADING_KNOTS, device=scans.device)
    shading = functional.interpolate(knots, scans.shape[3:], mode="bicubic")[:, None]
    return varied + shading + _uniform(scans, NOISE) * torch.randn_like(scans)


def erase(scans: Tensor, *, is_volume: bool) -> Tensor:
    """Blanks up to half of the tiles, so that no one place can carry the answer. A clip's frames lose the same."""
    chance = torch.rand(len(scans), scans.shape[2] if is_volume else 1, TILES, TILES, device=scans.device)
    kept = chance >= _uniform(scans, MOST_ERASED).abs()[:, 0]
    return scans * functional.interpolate(kept.float(), scans.shape[3:])[:, None]


def thin(scans: Tensor, count: int) -> Tensor:
    """Keeps one random slice from each of `count` equal slabs."""
    places = torch.arange(count, device=scans.device) + torch.rand(len(scans), count, device=scans.device)
    slices = (places * scans.shape[2] / count).long().clamp(max=scans.shape[2] - 1)
    return torch.take_along_dim(scans, slices[:, None, :, None, None], dim=2)


def _uniform(scans: Tensor, reach: float) -> Tensor:
    return (2 * torch.rand(len(scans), 1, 1, 1, 1, device=scans.device) - 1) * reach
