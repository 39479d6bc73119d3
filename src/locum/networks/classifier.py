"""The contract of every encoder, and the classifier built on one."""

from torch import Tensor, nn


class FeatureExtractor(nn.Module):
    """Takes batch × channels × slices (or frames) × rows × columns to a coarser grid of `width` features."""

    width: int

    def pool(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3, 4))


class Classifier(nn.Module):
    """Averages an encoder's features over the scan. Gives logits, and the features that they were read from.

    `projected` adds a linear layer, so that the features are as wide as a teacher's (768 to 512 in the paper).
    """

    def __init__(self, encoder: FeatureExtractor, classes: int, projected: int | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.projection = nn.Linear(encoder.width, projected) if projected else nn.Identity()
        self.head = nn.Linear(projected or encoder.width, classes) if classes > 1 else nn.Identity()  # Pre-training.

    def forward(self, scans: Tensor) -> tuple[Tensor, Tensor]:
        features = self.projection(self.encoder.pool(self.encoder(scans)))
        return self.head(features), features
