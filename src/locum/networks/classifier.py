"""The classifier, and the contract of the feature extractors that it is built on."""

import math

import torch
from torch import Tensor, nn

PEAK_FEATURES = 4  # A peak, and its three coordinates.


class FeatureExtractor(nn.Module):
    """Maps batch × channels × slices (or frames) × rows × columns to a coarser grid of `width` features."""

    width: int
    detail = 0  # The last this many features are for peak pooling alone.
    places: list[int] | None = None  # The rows and columns of the grid, rounded up, where they are known.

    def pooled_width(self, has_peaks: bool) -> int:
        return self.width - self.detail + PEAK_FEATURES * self.width * has_peaks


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
        depth, rows, columns = map(_coordinates, features.shape[2:])
        distance = (rows[:, None] ** 2 + columns**2) / self.in_plane**2
        if self.through_plane:
            distance = distance + (depth[:, None, None] / self.through_plane) ** 2
        weights = (torch.exp(-distance / 2) + self.floor).to(features.device)
        return features * (weights / weights.mean())


class PeakPooling(nn.Module):
    """Gives each feature's soft maximum over the scan, and that times each of its three coordinates, from −1 to 1.

    A mean dilutes a small finding and cannot tell where it lies. Features are first standardised over the batch, so a
    peak is what is unusual, and need not be the brightest thing in view.

    Args:
        places: The rows and columns of the features if each place has its own mean and variance.
        sharpness: The softmax's factor. At 0 it gives the mean, and at infinity the maximum.
        gains: The factors on the peaks and on their positions, which set how fast the head learns from them.
        epsilon: What is added to each variance.
    """

    def __init__(
        self, features: int, places: list[int] | None, sharpness: float, gains: tuple[float, float], epsilon: float
    ) -> None:
        super().__init__()
        self.places, self.sharpness, self.gains = places, sharpness, gains
        self.norm = nn.BatchNorm1d(features * math.prod(places or []), epsilon, affine=False)

    def forward(self, features: Tensor) -> Tensor:
        if self.places and list(features.shape[3:]) != self.places:  # Some encoders round their sides down.
            features = nn.functional.interpolate(features, [features.shape[2], *self.places])
        features = features.permute(0, 1, 3, 4, 2).float()
        scores = self.norm(features.reshape(features.shape[0], self.norm.num_features, -1))
        scores = scores.reshape(features.shape[0], features.shape[1], -1)
        weighted = scores * (self.sharpness * scores).softmax(dim=2)
        peaks = weighted.sum(dim=2)
        axes = torch.meshgrid(*map(_coordinates, features.shape[2:]), indexing="ij")
        positions = weighted @ torch.stack(axes, dim=3).flatten(0, 2).to(features.device)
        peaks = peaks - peaks.mean(dim=1, keepdim=True)  # A large common offset would slow learning.
        return torch.cat([self.gains[0] * peaks, self.gains[1] * positions.flatten(1)], dim=1)


class Classifier(nn.Module):
    """Pools an encoder's features over the scan, and gives the logits (batch × classes) and those features.

    Args:
        weighting: Reweights the grid of features before it is averaged.
        projection: The width of an added linear layer, to match a teacher's features (768 to 512 in the paper).
        peaks: Adds features to the means. A third output then has the logits that the means alone would give.
    """

    def __init__(
        self,
        encoder: FeatureExtractor,
        classes: int,
        weighting: nn.Module | None = None,
        projection: int | None = None,
        peaks: PeakPooling | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.weighting, self.peaks = encoder, weighting or nn.Identity(), peaks
        width = encoder.pooled_width(peaks is not None)
        self.projection = nn.Linear(width, projection) if projection else nn.Identity()
        self.head = nn.Linear(projection or width, classes)
        if (
            peaks and not projection
        ):  # Random weights on so many features would add noise that a short run never unlearns.
            nn.init.zeros_(self.head.weight[:, -PEAK_FEATURES * encoder.width :])

    def forward(self, scans: Tensor) -> tuple[Tensor, ...]:
        grid = self.encoder(scans)
        means = self.weighting(grid[:, : self.encoder.width - self.encoder.detail]).mean(dim=(2, 3, 4))
        if not self.peaks:
            features = self.projection(means)
            return self.head(features), features
        peaks = self.peaks(grid)
        features, of_means = (self.projection(torch.cat([means, each], dim=1)) for each in (peaks, 0 * peaks))
        return self.head(features), features, self.head(of_means)


def _coordinates(side: int) -> Tensor:
    return torch.linspace(-1, 1, 2 * side + 1)[1::2]
