"""A 2D network from timm, applied to each slice or each pair of frames."""

import torch
from torch import Tensor

from locum.networks.backbones import timm_features
from locum.networks.classifier import FeatureExtractor

LEAST_MAP_SIDE = 7  # What ImageNet networks end on.
# Places count by a Gaussian of their distance from the centre, where the region's edge is at 1.
IN_PLANE_SIGMA = 0.35
THROUGH_PLANE_SIGMA = 0.5
EDGE_WEIGHT = 0.02  # Added everywhere, so that a finding at the edge can still be learned.


class SliceEncoder(FeatureExtractor):
    """Leaves out up to two last stages, which hold most of the weights and would see little of a small scan.

    With `motion`, each input is a frame, the next one, and their difference. `width` narrows a ResNet.
    One that is `turned` in training averages four quarter turns when it predicts.
    """

    def __init__(
        self, name: str, channels: int, sides: tuple[int, ...], width: int | None, *, motion: bool, turned: bool
    ) -> None:
        super().__init__()
        self.motion, self.turned = motion, turned
        left_out = sum(max(sides) < LEAST_MAP_SIDE * stride for stride in (32, 16))
        features = timm_features(name, 3 * channels if motion else channels, width, (-1 - left_out,), sides)
        self.backbone, self.stage, self.width = (
            features.model,
            features.out_indices,
            features.feature_info.channels()[0],
        )

    def forward(self, scans: Tensor) -> Tensor:
        if self.training or not self.turned:
            return self._features(scans)
        views = [self._features(scans.rot90(turn, (3, 4))).rot90(-turn, (3, 4)) for turn in range(4)]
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

    def pool(self, features: Tensor) -> Tensor:
        """Favours the centre, which the crop puts on what matters: the surroundings mostly tell patients apart."""
        depth, rows, columns = (torch.linspace(-1, 1, 2 * side + 1)[1::2] for side in features.shape[2:])
        distance = (rows[:, None] ** 2 + columns**2) / IN_PLANE_SIGMA**2
        if not self.motion:
            distance = distance + (depth[:, None, None] / THROUGH_PLANE_SIGMA) ** 2
        weights = (torch.exp(-distance / 2) + EDGE_WEIGHT).to(features.device)
        return super().pool(features * (weights / weights.mean()))
