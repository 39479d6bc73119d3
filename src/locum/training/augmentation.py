"""Augments whole batches of batch × channels × slices × rows × columns, on their device.

Whole scans are never mirrored or played backwards: the side of a lesion, or the order of frames, may be the label.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

DEGREES = 30
VOLUME_DEGREES = 180  # With a hundred patients, nothing else held off overfitting as well.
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
PATCH_DEGREES = 20
PATCH_ZOOM = 0.2
PATCH_LOG_GAIN = 0.15
PATCH_LOG_GAMMA = 0.25
PATCH_SHADING = 0.02  # Of the signal. More would pass for a faint lesion.
PATCH_NOISE = 0.05
FADED_SHARE = 0.5  # Of the patches.
MOST_FADING = 0.7  # Of a lesion's contrast.
CT_RESTRAINT = 0.25  # Hounsfield units mean the same on every scanner.


def jitter(scans: Tensor, *, is_volume: bool) -> Tensor:
    """A volume's size is known in mm and may be the finding, so it is not zoomed. A clip's frames share a shading."""
    moved = move(scans.float(), 0, VOLUME_DEGREES) if is_volume else move(scans.float(), ZOOM, DEGREES)
    return vary_intensity(moved, shadings=scans.shape[2] if is_volume else 1)


def move(scans: Tensor, zoom: float, degrees: float = DEGREES) -> Tensor:
    """Turns, zooms and shifts each scan in plane, the same for all its slices."""
    angle, scale = _uniform(scans, math.radians(degrees)), 1 + _uniform(scans, zoom)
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


def move_patches(
    scans: Tensor, labels: Tensor, sides: Sequence[int], unknown: int, *, mirror: bool, onto: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Turns and zooms scans and labels alike, in plane, and keeps the middle `sides`. Outside is unknown.

    `onto` is the number of rows and columns to sample those at, if it is another.
    """
    angle, scale = _uniform(scans, math.radians(PATCH_DEGREES)), _uniform(scans, PATCH_ZOOM).exp()
    cos, sin, flip = scale * angle.cos(), scale * angle.sin(), _uniform(scans, 1).sign() if mirror else 1
    turn = torch.cat([cos * flip, -sin, 0 * cos, sin * flip, cos, 0 * cos], dim=1).view(-1, 2, 3)
    before, after = turn.new_tensor(scans.shape[:2:-1]), turn.new_tensor([*sides[::-1], 0])
    grid = functional.affine_grid(
        turn * after / before[:, None], [len(scans), 1, *(onto or sides)], align_corners=False
    )
    moved = functional.grid_sample(scans.flatten(1, 2).float(), grid, padding_mode="border", align_corners=False)
    nearest = functional.grid_sample(labels.float() - unknown, grid, "nearest", align_corners=False) + unknown
    return moved.unflatten(1, scans.shape[1:3]), nearest.long()


def vary_sequences(scans: Tensor, is_ct: Sequence[bool]) -> Tensor:
    """Gives each channel its own gamma, gain, shading and noise. Air is at −2, and the usual tissue at 0."""
    strength = scans.new_tensor([CT_RESTRAINT if each else 1 for each in is_ct])[:, None, None, None]
    gamma, gain, noise = strength * (2 * torch.rand(3, *scans.shape[:2], 1, 1, 1, device=scans.device) - 1)
    knots = torch.randn(*scans.shape[:2], 1, SHADING_KNOTS, SHADING_KNOTS, device=scans.device)
    shading = (1 + PATCH_SHADING * strength * knots) * (PATCH_LOG_GAIN * gain).exp()
    field = functional.interpolate(shading[:, :, 0], scans.shape[3:], mode="bilinear")[:, :, None]
    signal = ((1 + scans / 2).clamp(min=1e-3).log() * (PATCH_LOG_GAMMA * gamma).exp()).exp()
    return 2 * signal * field - 2 + PATCH_NOISE * noise * torch.randn_like(scans[:1])


def fade_lesions(scans: Tensor, lesions: Tensor, is_ct: Sequence[bool]) -> Tensor:
    """Moves a lesion's mean towards the usual tissue's, since a small cohort has few of the faint ones.

    `lesions` is batch × slices × rows × columns. One slice of it holds for its neighbours too.
    """
    soft = functional.avg_pool2d(lesions.float(), 5, stride=1, padding=2)[:, None]
    mean = (scans * soft).sum((3, 4), keepdim=True) / (soft.sum((3, 4), keepdim=True) + 1)
    strength = scans.new_tensor([CT_RESTRAINT if each else 1 for each in is_ct])[:, None, None, None]
    fading = MOST_FADING * strength * torch.rand(*scans.shape[:2], 1, 1, 1, device=scans.device)
    return scans - soft * (mean * fading * (_uniform(scans, 1).abs() < FADED_SHARE))


def _uniform(scans: Tensor, reach: float) -> Tensor:
    return (2 * torch.rand(len(scans), 1, 1, 1, 1, device=scans.device) - 1) * reach
