"""A 2D network from timm that is applied to each slice or slab, or to each pair of frames."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from locum.networks.backbones import timm_features
from locum.networks.classifier import FeatureExtractor


class SliceEncoder(FeatureExtractor):
    """Extracts features slice by slice.

    Args:
        name: The network's name in timm. `width` narrows a ResNet.
        sides: The rows and columns of a slice.
        dropped_stages: How many of the last stages are left out.
        motion: Whether each input is a frame, the next frame and their difference.
        rotation_tta: Whether prediction averages the features of four 90° rotations.
        slab: How many neighbouring slices, or steps between frames, make one input.
        top_hat: The width and the gain of the filter in `project_slabs`. Without it, a slab is read as its mean.
        first_stage: Whether the maxima of the first stage's features, which see fine detail, are added.
    """

    def __init__(
        self,
        name: str,
        channels: int,
        sides: tuple[int, ...],
        width: int | None,
        dropped_stages: int,
        motion: bool = False,
        rotation_tta: bool = False,
        slab: int = 1,
        top_hat: tuple[int, float] | None = None,
        first_stage: bool = False,
    ) -> None:
        super().__init__()
        self.motion, self.rotation_tta = motion, rotation_tta
        self.slab, self.top_hat = slab, top_hat
        views = 3 * (motion + bool(top_hat)) or 1
        features = timm_features(name, views * channels, width, (*[0] * first_stage, -1 - dropped_stages), sides)
        self.backbone, self.stages = features.model, features.out_indices
        widths = features.feature_info.channels()
        self.detail = widths[0] * first_stage
        self.width = widths[-1] + self.detail
        self.places = [math.ceil(side / features.feature_info.reduction()[-1]) for side in sides]

    def forward(self, scans: Tensor) -> Tensor:
        if self.training or not self.rotation_tta:
            return self._features(scans)
        views = [self._features(scans.rot90(count, (3, 4))).rot90(-count, (3, 4)) for count in range(4)]
        return torch.stack(views).mean(dim=0)

    def _features(self, scans: Tensor) -> Tensor:
        last = scans.shape[2] - 1
        members = torch.arange(0, last + 1 - self.motion, self.slab)[:, None] + torch.arange(self.slab + self.motion)
        slabs = scans[:, :, members.clamp(max=last).to(scans.device)]
        views = project_slabs(slabs, *self.top_hat) if self.top_hat else []
        if self.motion:
            before, after = slabs[:, :, :, 0], slabs[:, :, :, -1]
            views = [before, after, before - after, *views]
        slices = torch.cat(views or [slabs.mean(dim=3)], dim=1).transpose(1, 2).flatten(0, 1)
        stages = self.backbone.forward_intermediates(
            slices.contiguous(memory_format=torch.channels_last),
            indices=self.stages,
            stop_early=True,
            intermediates_only=True,
        )
        features = stages[-1]
        if self.detail:
            sides = [
                (int(fine), int(coarse)) for fine, coarse in zip(stages[0].shape[2:], features.shape[2:], strict=True)
            ]
            windows = [fine - (coarse - 1) * (fine // coarse) for fine, coarse in sides]
            maxima = functional.max_pool2d(stages[0], windows, [fine // coarse for fine, coarse in sides])
            features = torch.cat([features, maxima], dim=1)
        return features.unflatten(0, (scans.shape[0], -1)).transpose(1, 2)


def project_slabs(slabs: Tensor, width: int, gain: float) -> list[Tensor]:
    """Give three views of each slab: with its small bright things amplified, its mean, and with its small dark ones.

    They are the top-hats of its maximum and minimum intensity projections, so that what lies on one slice keeps its
    contrast. `slabs` is batch × channels × slabs × slices of a slab × rows × columns.
    """
    mean, half = slabs.mean(dim=3), width // 2

    def dilated(planes: Tensor) -> Tensor:
        planes = functional.max_pool2d(planes, (2 * half + 1, 1), 1, (half, 0))
        return functional.max_pool2d(planes, (1, 2 * half + 1), 1, (0, half))

    both = torch.cat([-mean, mean], dim=1).flatten(1, 2).contiguous(memory_format=torch.channels_last)
    opened, negated_closed = dilated(-dilated(both)).unflatten(1, (-1, mean.shape[2])).chunk(2, dim=1)
    return [mean + gain * (slabs.amax(dim=3) - opened), mean, mean + gain * (slabs.amin(dim=3) + negated_closed)]
