"""Draws training patches in two views with a known affine between them, and gives each view its own appearance.

Patches are batch × 1 × side × side. Their vessels are dark, and they are 0 outside the field of view.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from locum.cohort.cache import Cache
from locum.errors import InputError
from locum.tasks.contract import Cohorts
from locum.tasks.match.config import Augmentation, Jitter, Lesions, Sampling
from locum.tasks.match.transform import apply_affine, rotation, translation

PADDING = -1000.0  # Lists of keypoints are padded with points far outside any patch.


class PatchSampler:
    """Draws patches of the cached photographs, with a minimum share from those that have keypoints."""

    def __init__(self, cache: Cache, cohorts: Cohorts, plan: Sampling) -> None:
        self._cache, self._cases, self._plan = cache, [case for cases in cohorts.values() for case in cases], plan
        self._keypoints = [np.array(cache.part("keypoints")[case]) for case in self._cases]
        self._labelled = labelled = np.array([len(each) > 0 for each in self._keypoints])
        if not labelled.any():
            raise InputError("no vessel mask has a junction. Give masks of branching vessels, or --keypoints.")
        share = max(labelled.mean(), plan.min_labelled_share)
        weights = np.where(labelled, share / labelled.sum(), (1 - share) / max((~labelled).sum(), 1))
        self._probabilities = weights / weights.sum()
        # Only labelled photographs have keypoints to expand, so they are counted from 1 and all others are 0.
        self.photographs = labelled.cumsum() * labelled

    def draw(self, random: np.random.Generator, batch: int, *, upright: bool = False) -> dict[str, np.ndarray]:
        """Give the views `first` and `second`, the `affine` between them, and the first's `keypoints` if `labelled`.

        `photograph` is the number of each patch's photograph, and `to_first` is the affine from that to the first view.
        """
        numbers = random.choice(len(self._cases), batch, replace=batch > len(self._cases), p=self._probabilities)
        side, views, affines, placements, points = self._plan.patch, [], [], [], []
        for number in numbers:
            image = self._cache[self._cases[number]]
            to_first, between = self._first_view(random, image.shape, upright), self._between_views(random)
            views.append([cv2.warpAffine(image, each[:2], (side, side)) for each in (to_first, between @ to_first)])
            affines.append(between[:2])
            placements.append(to_first[:2])
            own = apply_affine(self._keypoints[number], to_first)
            points.append(own[(np.abs(own - side / 2) < side / 2 + self._plan.label_margin).all(axis=1)])
        padded = np.full((batch, max(1, *map(len, points)), 2), PADDING, np.float32)
        for row, own in zip(padded, points, strict=True):
            row[: len(own)] = own
        first, second = np.array(views).transpose(1, 0, 2, 3)[:, :, None]
        labels = {"keypoints": padded, "labelled": self._labelled[numbers]}
        source = {"photograph": self.photographs[numbers], "to_first": np.array(placements, np.float32)}
        return {"first": first, "second": second, "affine": np.array(affines, np.float32), **labels, **source}

    def _first_view(self, random: np.random.Generator, shape: Sequence[int], upright: bool) -> np.ndarray:
        plan, size, angle = self._plan, np.array(shape[::-1]), random.uniform(0, 2 * np.pi)
        radii = np.maximum(size / 2 - plan.inset * plan.patch, 0) * np.sqrt(random.random())
        centre = size / 2 + radii * (np.cos(angle), np.sin(angle))
        degrees = 0 if upright else random.uniform(0, plan.rotation)
        flip = np.diag([random.choice([-1, 1]) if plan.flip and not upright else 1, 1, 1])
        linear = rotation(degrees, np.exp(random.uniform(-plan.log_scale, plan.log_scale))) @ flip
        return translation(plan.patch / 2, plan.patch / 2) @ linear @ translation(*-centre)

    def _between_views(self, random: np.random.Generator) -> np.ndarray:
        plan, middle = self._plan, np.full(2, self._plan.patch / 2)
        degrees = random.uniform(-plan.view_rotation, plan.view_rotation)
        linear = rotation(degrees, np.exp(random.uniform(*np.log(sorted(plan.view_scales)))))
        linear[:2, :2] += random.uniform(-plan.view_shear, plan.view_shear, (2, 2))
        shift = plan.patch * random.uniform(-plan.view_shift, plan.view_shift, 2)
        return translation(*middle + shift) @ linear @ translation(*-middle)


def random_appearance(patches: Tensor, plan: Augmentation) -> Tensor:
    """Add any lesions, and then blur, uneven light, a texture such as the choroid's, and noise."""
    patches = _add_lesions(patches, plan.lesions) if plan.lesions.enabled else patches
    if not plan.enabled:
        return patches
    sigmas = plan.blur[0] + plan.blur[1] * _uniform(patches, 0, 1) ** 2
    offsets = torch.arange(-plan.blur_radius, plan.blur_radius + 1, device=patches.device)
    taps = (-0.5 * (offsets / sigmas) ** 2).softmax(dim=3)
    across = functional.conv2d(patches.transpose(0, 1), taps, padding="same", groups=len(patches))
    blurred = functional.conv2d(across, taps.transpose(2, 3), padding="same", groups=len(patches)).transpose(0, 1)
    contrast = (_noise(patches, *plan.shading) + _uniform(patches, *plan.log_contrast)).exp()
    texture, noise = (_noise(patches, grain) * _uniform(patches, 0, most) for grain, most in (plan.texture, plan.noise))
    return (blurred * contrast + (texture + noise) * (patches != 0)).clamp(-plan.max_value, plan.max_value)


def random_jitter(patches: Tensor, plan: Jitter) -> Tensor:
    """Scale some patches' values, and their differences from the mean in the field of view, by random factors."""
    if not plan.enabled:
        return patches
    inside = patches != 0
    mean = patches.sum((2, 3), keepdim=True) / inside.sum((2, 3), keepdim=True).clamp(min=1)
    brightness, contrast = (_uniform(patches, 1 - most, 1 + most) for most in (plan.brightness, plan.contrast))
    jittered = brightness * (mean + contrast * (patches - mean))
    return torch.where(inside & (_uniform(patches, 0, 1) < plan.probability), jittered, patches)


def _add_lesions(patches: Tensor, plan: Lesions) -> Tensor:
    """Paint clusters of lesions, and blank whatever lies beyond a random straight edge."""
    inside = patches != 0
    for grain, probability, darkest, brightest in (plan.exudates, plan.haemorrhages, plan.blots, plan.haze):
        level = _noise(patches, grain) + _noise(patches, *plan.clustering) - _uniform(patches, *plan.thresholds)
        shade, is_present = _uniform(patches, darkest, brightest), _uniform(patches, 0, 1) < probability
        patches = patches.lerp(shade, (plan.sharpness * level).clamp(0, 1) * is_present)
    angle, place = _uniform(patches, 0, 2 * torch.pi), torch.linspace(-1, 1, patches.shape[3], device=patches.device)
    beyond = angle.cos() * place + angle.sin() * place[:, None] > _uniform(patches, *plan.edge_distances)
    return patches * (inside & ~(beyond & (_uniform(patches, 0, 1) < plan.edge_probability)))


def _noise(patches: Tensor, grain: int, strength: float = 1) -> Tensor:
    """Make Gaussian noise that is smooth over about `grain` pixels."""
    knots = patches.shape[3] // grain + 2
    coarse = torch.randn(len(patches), 1, knots, knots, device=patches.device)
    return strength * functional.interpolate(coarse, patches.shape[2:], mode="bilinear")


def _uniform(patches: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(patches), 1, 1, 1, device=patches.device)
