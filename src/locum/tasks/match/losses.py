"""SuperRetina's losses and keypoint expansion. Points are batch × count × (x, y), in pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from locum.training.losses import masked_mean

BLUR, BLUR_REACH = 2.5, 6  # A keypoint's label is 13 × 13, with a peak of 1.
MARGIN = 0.8
TEMPERATURE = 0.07
CELL = 16  # Each offers its strongest point.
SAME_PLACE = 8  # A point this near to the right partner is no negative.
LEAST_SCORE, MOST_RATIO = 0.5, 0.7  # For a detection to join the labels.


def soft_dice(heat: Tensor, target: Tensor) -> Tensor:
    """1 − 2Σpt / (Σp² + Σt²), for each crop."""
    pixels = (1, 2, 3)
    return 1 - (2 * (heat * target).sum(pixels) + 1) / (heat.square().sum(pixels) + target.square().sum(pixels) + 1)


def blurred_points(points: Tensor, counted: Tensor, side: int) -> Tensor:
    distance = torch.arange(side, device=points.device) - points[..., None]
    across, down = ((-0.5 * (distance / BLUR) ** 2).clamp(min=-9).exp() * (distance.abs() <= BLUR_REACH)).unbind(2)
    return ((down * counted[..., None]).transpose(1, 2) @ across).clamp(max=1)[:, None]


def carried(points: Tensor, affine: Tensor) -> Tensor:
    return points @ affine[:, :, :2].transpose(1, 2) + affine[:, None, :, 2]


def at_points(maps: Tensor, points: Tensor, side: int) -> Tensor:
    """Bilinear samples of maps of any resolution, as batch × count × channels."""
    grid = (2 * points[:, None] + 1) / side - 1
    return functional.grid_sample(maps.float(), grid, align_corners=False)[:, :, 0].transpose(1, 2)


def strongest_points(heat: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best cells' peaks, best first, and whether each is clear of a better one."""
    scores, places = (each.flatten(1) for each in functional.max_pool2d(heat, CELL, return_indices=True))
    places = places.gather(1, scores.topk(min(count, scores.shape[1])).indices)
    points = torch.stack([places % heat.shape[3], places // heat.shape[3]], dim=2).float()
    return points, ~(torch.cdist(points, points) < SAME_PLACE).tril(-1).any(dim=2)


@dataclass(frozen=True)
class Likeness:
    """The cosine between each anchor and every partner in the batch. The right partners are on the diagonal."""

    cosines: Tensor
    negatives: Tensor  # Which of them are surely wrong.
    counted: Tensor  # Which anchors are seen in both views.

    @classmethod
    def of(cls, anchors: Tensor, partners: Tensor, counted: Tensor) -> "Likeness":
        anchors, partners = (functional.normalize(each.flatten(0, 1), dim=1) for each in (anchors, partners))
        counted = counted.flatten()
        others = ~torch.eye(len(counted), dtype=torch.bool, device=counted.device)
        return cls(anchors @ partners.T, others & counted & counted[:, None], counted)

    def triplet(self) -> Tensor:
        """Against the mean of the hardest negative and a random one."""
        wrong = self.cosines.masked_fill(~self.negatives, -1)
        drawn = wrong.gather(1, (torch.rand_like(wrong) * self.negatives).argmax(dim=1, keepdim=True))[:, 0]
        return masked_mean((MARGIN - self.cosines.diagonal() + (wrong.amax(dim=1) + drawn) / 2).relu(), self.counted)

    def contrastive(self) -> Tensor:
        """The cross-entropy of picking the right partner among all, each way."""
        logits = self.cosines.masked_fill(~self.negatives, -2).diagonal_scatter(self.cosines.diagonal()) / TEMPERATURE
        return masked_mean((logits.logsumexp(dim=0) + logits.logsumexp(dim=1)) / 2 - logits.diagonal(), self.counted)

    def finds_partner(self) -> Tensor:
        """Whether the right partner is nearest, by Lowe's ratio. A squared distance is 2 − 2 × the cosine."""
        runner_up = self.cosines.masked_fill(~self.negatives, -1).amax(dim=1)
        return self.counted & (1 - self.cosines.diagonal() < MOST_RATIO**2 * (1 - runner_up))


def expansion(points: Tensor, scores: Tensor, likeness: Likeness, given: Tensor) -> Tensor:
    """Which detections join the labels: `scores` is the lower of their two views'. The `given` labels win conflicts."""
    is_free = torch.cdist(points, given).amin(dim=2) > SAME_PLACE
    return (scores >= LEAST_SCORE) & likeness.finds_partner().view_as(scores) & is_free
