"""A 2D network from timm, applied to each slice or each pair of frames."""

import timm
import torch
from torch import Tensor

from locum.networks.classifier import Encoder


class SliceEncoder(Encoder):
    """Stops before the network's last stage, which holds most of its weights and sees little of a small scan.

    With `motion`, each input is a frame, the next one, and their difference. `width` narrows a ResNet.
    """

    def __init__(self, name: str, channels: int, width: int | None, *, motion: bool) -> None:
        super().__init__()
        self.motion = motion
        narrowed = {"channels": tuple(width * 2**stage for stage in range(4))} if width else {}
        features = timm.create_model(
            name,
            in_chans=3 * channels if motion else channels,
            features_only=True,
            feature_cls="getter",
            out_indices=(-2,),
            **narrowed,
        )
        self.backbone, self.stage = features.model, features.out_indices
        self.width = features.feature_info.channels()[0]

    def forward(self, scans: Tensor) -> Tensor:
        if self.motion:
            before, after = scans[:, :, :-1], scans[:, :, 1:]
            scans = torch.cat([before, after, before - after], dim=1)
        slices = scans.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        [features] = self.backbone.forward_intermediates(
            slices, indices=self.stage, stop_early=True, intermediates_only=True
        )
        return features.unflatten(0, (len(scans), -1)).transpose(1, 2)
