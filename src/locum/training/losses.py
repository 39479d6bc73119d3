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
    logs, known = logits.float().log_softmax(dim=1), labels != IGNORE
    classes = torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (labels.ndim - 1))
    truth = labels[:, None] == classes
    entropy = -(logs * truth).sum() / known.sum().clamp(min=1)
    voxels = (0, *range(2, logits.ndim))
    predicted, truth = logs[:, 1:].exp() * known[:, None], truth[:, 1:]
    dice = (2 * (predicted * truth).sum(voxels) + 1) / (predicted.sum(voxels) + truth.sum(voxels) + 1)
    return entropy + 1 - dice.mean()
