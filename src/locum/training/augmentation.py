"""Augments whole batches, on their device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

DEGREES = 15
ZOOM = 0.1
SHIFT = 0.05  # Of the side.
CONTRAST = 0.2
BRIGHTNESS = 0.2  # In standard deviations.


def jitter(scans: Tensor) -> Tensor:
    """Turns, zooms and shifts each scan in plane, the same for all its slices, and varies its intensities.

    Nothing is mirrored or played backwards: the side of a lesion, or the order of frames, may be the label.
    """

    def uniform(reach: float, *shape: int) -> Tensor:
        return (2 * torch.rand(len(scans), *shape, device=scans.device) - 1) * reach

    angle, zoom = uniform(math.radians(DEGREES)), 1 + uniform(ZOOM)
    cos, sin, aspect = zoom * angle.cos(), zoom * angle.sin(), scans.shape[3] / scans.shape[4]
    affine = torch.stack([cos, -sin * aspect, uniform(2 * SHIFT), sin / aspect, cos, uniform(2 * SHIFT)], dim=1)
    planes = scans.flatten(1, 2).float()
    grid = functional.affine_grid(affine.view(-1, 2, 3), list(planes.shape), align_corners=False)
    moved = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False).view(scans.shape)
    return moved * (1 + uniform(CONTRAST, 1, 1, 1, 1)) + uniform(BRIGHTNESS, 1, 1, 1, 1)
