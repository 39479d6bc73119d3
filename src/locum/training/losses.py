"""The losses that several tasks share. Each paper's own loss is in its task's method.py."""

import torch
from torch import Tensor

from locum.preprocessing.labels import IGNORE


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Give the mean of the values where `mask` is true, or zero if it is true nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def dice_ce_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Give cross-entropy + 1 − soft Dice. Dice is taken over the whole batch, since most patches miss a small lesion.

    Args:
        logits: Batch × classes × spatial axes. Class 0 is the background, which Dice leaves out.
        labels: Batch × spatial axes. Voxels that are `IGNORE` do not count.
    """
    logs, known, truth = logits.float().log_softmax(dim=1), labels != IGNORE, _one_hot(labels, logits.shape[1])
    entropy = -(logs * truth).sum() / known.sum().clamp(min=1)
    return entropy + 1 - _soft_dice(logs[:, 1:].exp() * known[:, None], truth[:, 1:]).mean()


def marginal_loss(logits: Tensor, labels: Tensor, members: Tensor, drawn: Tensor) -> Tensor:
    """Give `dice_ce_loss` for structures that overlap, or that some masks leave undrawn (Shi et al. 2021).

    Cross-entropy is −log of the summed probability of the classes that agree with a voxel's label in every drawn
    structure. Dice is that of each structure, whose probability is the sum of its classes'.

    Args:
        members: Classes × structures, which is true where a class lies in a structure.
        drawn: Batch × structures.
    """
    logs, known = logits.float().log_softmax(dim=1).flatten(2), labels.flatten(1)[:, None] != IGNORE
    truth = _one_hot(labels.flatten(1), len(members)).float()
    agrees = ~((members[:, None] != members[None]) & drawn[:, None, None]).any(dim=3)
    with torch.autocast(logits.device.type, enabled=False):
        is_allowed = (agrees.float() @ truth > 0) | ~known
        predicted, truth = (members.T.float() @ each * (known & drawn[..., None]) for each in (logs.exp(), truth))
    entropy = -logs.masked_fill(~is_allowed, -torch.inf).logsumexp(dim=1).sum() / known.sum().clamp(min=1)
    return entropy + 1 - _soft_dice(predicted, truth).mean()


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return labels[:, None] == torch.arange(classes, device=labels.device).view(-1, *[1] * (labels.ndim - 1))


def _soft_dice(predicted: Tensor, truth: Tensor) -> Tensor:
    voxels = (0, *range(2, predicted.ndim))
    return (2 * (predicted * truth).sum(voxels) + 1) / (predicted.sum(voxels) + truth.sum(voxels) + 1)
