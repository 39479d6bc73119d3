"""A 2D network from timm that is applied to each slice, or to each pair of frames."""

import torch
from torch import Tensor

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
    ) -> None:
        super().__init__()
        self.motion, self.rotation_tta = motion, rotation_tta
        features = timm_features(name, 3 * channels if motion else channels, width, (-1 - dropped_stages,), sides)
        self.backbone, self.stage = features.model, features.out_indices
        self.width = features.feature_info.channels()[0]

    def forward(self, scans: Tensor) -> Tensor:
        if self.training or not self.rotation_tta:
            return self._features(scans)
        views = [self._features(scans.rot90(count, (3, 4))).rot90(-count, (3, 4)) for count in range(4)]
        return torch.stack(views).mean(dim=0)

    def _features(self, scans: Tensor) -> Tensor:
        if self.motion:
            before, after = scans[:, :, :-1], scans[:, :, 1:]
            scans = torch.cat([before, after, before - after], dim=1)
        slices = scans.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        [features] = self.backbone.forward_intermediates(
            slices, indices=self.stage, stop_early=True, intermediates_only=True
        )
        return features.unflatten(0, (scans.shape[0], -1)).transpose(1, 2)
