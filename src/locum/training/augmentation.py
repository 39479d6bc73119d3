"""Augments whole batches of batch × channels × slices × rows × columns, on their device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from locum.training.config import PatchAugmentation, ScanAugmentation


def random_affine(scans: Tensor, plan: ScanAugmentation) -> Tensor:
    """Rotate, scale and shift each scan in plane, in the same way for all its slices."""
    angle, scale = _uniform(scans, math.radians(plan.rotation)), 1 + _uniform(scans, plan.scale)
    cos, sin, aspect = scale * angle.cos(), scale * angle.sin(), scans.shape[3] / scans.shape[4]
    entries = [cos, -sin * aspect, _uniform(scans, 2 * plan.shift), sin / aspect, cos, _uniform(scans, 2 * plan.shift)]
    planes = scans.flatten(1, 2).float()
    grid = functional.affine_grid(torch.cat(entries, dim=1).view(-1, 2, 3), list(planes.shape), align_corners=False)
    if plan.pinned_edges:  # Movement along an axis falls to 0 at both its ends.
        still = functional.affine_grid(torch.eye(2, 3, device=scans.device)[None], [1, *planes.shape[1:]], False)
        grid = still + (grid - still) * (1 - still**2)
    return functional.grid_sample(planes, grid, padding_mode="border", align_corners=False).view(scans.shape)


def random_intensity(scans: Tensor, plan: ScanAugmentation, keeps_scale: Sequence[bool], *, per_slice: bool) -> Tensor:
    """Vary gamma, contrast, brightness, shading and noise, so that a scanner's look does not identify a patient.

    A channel that `keeps_scale`, such as CT, gets only noise.
    """
    voxels, fields = (2, 3, 4), scans.shape[2] if per_slice else 1
    curved = (scans - scans.amin(voxels, keepdim=True) + 1e-6) ** _uniform(scans, plan.log_gamma).exp()
    spread, mean = torch.std_mean(curved, voxels, keepdim=True)
    varied = (curved - mean) / (spread + 1e-6) * (1 + _uniform(scans, plan.contrast)) + _uniform(scans, plan.brightness)
    knots = plan.shading * torch.randn(len(scans), fields, plan.shading_knots, plan.shading_knots, device=scans.device)
    shading = functional.interpolate(knots, scans.shape[3:], mode="bicubic")[:, None]
    is_kept, noise = _by_channel(scans, keeps_scale), _uniform(scans, 1) * torch.randn_like(scans)
    return torch.where(is_kept, scans + plan.quantitative_noise * noise, varied + shading + plan.noise * noise)


def random_erase(scans: Tensor, plan: ScanAugmentation, *, per_slice: bool) -> Tensor:
    """Blank random tiles: other ones in each slice if `per_slice`, and otherwise the same in every frame."""
    shape = len(scans), scans.shape[2] if per_slice else 1, plan.erase_tiles, plan.erase_tiles
    kept = torch.rand(shape, device=scans.device) >= _uniform(scans, plan.max_erased).abs()[:, 0]
    return scans * functional.interpolate(kept.float(), scans.shape[3:])[:, None]


def random_slices(scans: Tensor, count: int) -> Tensor:
    """Keep one random slice from each of `count` equal slabs."""
    places = torch.arange(count, device=scans.device) + torch.rand(len(scans), count, device=scans.device)
    slices = (places * scans.shape[2] / count).long().clamp(max=scans.shape[2] - 1)
    return torch.take_along_dim(scans, slices[:, None, :, None, None], dim=2)


def random_patch_affine(
    scans: Tensor, labels: Tensor, sides: Sequence[int], plan: PatchAugmentation, outside: int, size: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Rotate, scale and flip scans and labels alike, in plane, and keep the central rows and columns given by `sides`.

    Labels beyond the patch become `outside`. With `size`, the result is sampled at that many rows and columns.
    """
    angle, scale = _uniform(scans, math.radians(plan.rotation)), _uniform(scans, plan.log_scale).exp()
    cos, sin, flip = scale * angle.cos(), scale * angle.sin(), _uniform(scans, 1).sign() if plan.flip else 1
    matrix = torch.cat([cos * flip, -sin, 0 * cos, sin * flip, cos, 0 * cos], dim=1).view(-1, 2, 3)
    matrix = matrix * matrix.new_tensor([*sides[::-1], 0]) / matrix.new_tensor(scans.shape[:2:-1])[:, None]
    grid = functional.affine_grid(matrix, [len(scans), 1, *(size or sides)], align_corners=False)
    moved = functional.grid_sample(scans.flatten(1, 2).float(), grid, padding_mode="border", align_corners=False)
    nearest = functional.grid_sample(labels.float() - outside, grid, "nearest", align_corners=False) + outside
    return moved.unflatten(1, scans.shape[1:3]), nearest.long()


def random_patch_intensity(scans: Tensor, plan: PatchAugmentation, keeps_scale: Sequence[bool]) -> Tensor:
    """Give each channel its own gamma, gain, shading and noise. One that `keeps_scale`, such as CT, gets only noise.

    Air must be at −2, and the median tissue at 0.
    """
    if not plan.intensity:
        return scans
    gamma, gain, noise = 2 * torch.rand(3, *scans.shape[:2], 1, 1, 1, device=scans.device) - 1
    knots = torch.randn(*scans.shape[:2], 1, plan.shading_knots, plan.shading_knots, device=scans.device)
    shading = (1 + plan.shading * knots) * (plan.log_gain * gain).exp()
    field = functional.interpolate(shading[:, :, 0], scans.shape[3:], mode="bilinear")[:, :, None]
    signal = ((1 + scans / 2).clamp(min=1e-3).log() * (plan.log_gamma * gamma).exp()).exp()
    is_kept = _by_channel(scans, keeps_scale)
    spread = torch.where(is_kept, plan.quantitative_noise, plan.noise)
    return torch.where(is_kept, scans, 2 * signal * field - 2) + spread * noise * torch.randn_like(scans[:1])


def fade_lesions(
    scans: Tensor, labels: Tensor, classes: int, keeps_scale: Sequence[bool], probability: float, most: float
) -> Tensor:
    """With this probability, remove up to the share `most` of each label's own contrast with the median tissue.

    `labels` is batch × slices × rows × columns. A single slice of labels holds for its neighbours too.
    """
    for number in range(1, classes + 1) if probability else ():
        soft = functional.avg_pool2d((labels == number).float(), 5, stride=1, padding=2)[:, None]
        mean = (scans * soft).sum((3, 4), keepdim=True) / (soft.sum((3, 4), keepdim=True) + 1)
        fading = most * ~_by_channel(scans, keeps_scale) * torch.rand(*scans.shape[:2], 1, 1, 1, device=scans.device)
        scans = scans - soft * (mean * fading * (_uniform(scans, 1).abs() < probability))
    return scans


def _by_channel(scans: Tensor, flags: Sequence[bool]) -> Tensor:
    return torch.tensor(flags, device=scans.device)[:, None, None, None]


def _uniform(scans: Tensor, limit: float) -> Tensor:
    return (2 * torch.rand(len(scans), 1, 1, 1, 1, device=scans.device) - 1) * limit
