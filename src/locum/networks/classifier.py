"""The classifier, and the contract of the feature extractors that it is built on."""

import torch
from torch import Tensor, nn


class FeatureExtractor(nn.Module):
    """Maps batch × channels × slices (or frames) × rows × columns to a coarser grid of `width` features."""

    width: int


class CentreWeights(nn.Module):
    """Weights features by a Gaussian of their distance from the centre of the crop, whose edge is at distance 1.

    Args:
        in_plane: The Gaussian's standard deviation within a slice.
        through_plane: That across slices. With None, all slices or frames count equally.
        floor: A weight that is added everywhere, so that a finding at the edge can still be learned.
    """

    def __init__(self, in_plane: float, through_plane: float | None, floor: float) -> None:
        super().__init__()
        self.in_plane, self.through_plane, self.floor = in_plane, through_plane, floor

    def forward(self, features: Tensor) -> Tensor:
        depth, rows, columns = (torch.linspace(-1, 1, 2 * side + 1)[1::2] for side in features.shape[2:])
        distance = (rows[:, None] ** 2 + columns**2) / self.in_plane**2
        if self.through_plane:
            distance = distance + (depth[:, None, None] / self.through_plane) ** 2
        weights = (torch.exp(-distance / 2) + self.floor).to(features.device)
        return features * (weights / weights.mean())


class Classifier(nn.Module):
    """Averages an encoder's features over the scan, and gives the logits (batch × classes) and those features.

    Args:
        weighting: Reweights the grid of features before it is averaged.
        projection: The width of an added linear layer, to match a teacher's features (768 to 512 in the paper).
    """

    def __init__(
        self, encoder: FeatureExtractor, classes: int, weighting: nn.Module | None = None, projection: int | None = None
    ) -> None:
        super().__init__()
        self.encoder, self.weighting = encoder, weighting or nn.Identity()
        self.projection = nn.Linear(encoder.width, projection) if projection else nn.Identity()
        self.head = nn.Linear(projection or encoder.width, classes)

    def forward(self, scans: Tensor) -> tuple[Tensor, Tensor]:
        features = self.projection(self.weighting(self.encoder(scans)).mean(dim=(2, 3, 4)))
        return self.head(features), features
