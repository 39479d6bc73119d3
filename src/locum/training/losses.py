"""Losses for segmentation, distillation, translation and masked pre-training."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def distillation_weight(alpha: float, done: float, epochs: int) -> float:
    """α^epoch, with epochs from 1. A stage of any length counts as `epochs` equal parts, of which a share is `done`."""
    return alpha ** (1 + int(done * epochs + 1e-9))


def probability_distance(logits: Tensor, taught: Tensor) -> Tensor:
    """‖teacher's − student's probabilities‖₁, for each case."""
    return (logits.softmax(dim=1) - taught).abs().sum(dim=1)


def feature_distance(features: Tensor, taught: Tensor) -> Tensor:
    """The L1 distance for each case, divided by the width so that it does not drown the cross-entropy."""
    return (features - taught).abs().mean(dim=1)


def masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    """The mean of the counted values, and zero if there are none."""
    return (values * counted).sum() / counted.sum().clamp(min=1)


def masked_error(predicted: Tensor, patches: Tensor, visible: Tensor) -> Tensor:
    """The mean squared error over hidden patches. `visible` lists the others, as batch × count."""
    error = (predicted - patches).square().mean(dim=2)
    return masked_mean(error, torch.ones_like(error).scatter(1, visible, 0))


def dice_ce_loss(logits: Tensor, labels: Tensor, unknown: int) -> Tensor:
    """Cross-entropy plus 1 − soft Dice over the foreground classes, on the voxels whose label is known.

    Dice is taken over the whole batch, since most patches hold none of a small lesion.
    """
    logs, known = logits.float().log_softmax(dim=1), labels != unknown
    classes = torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (labels.ndim - 1))
    truth = labels[:, None] == classes
    entropy = -(logs * truth).sum() / known.sum().clamp(min=1)
    voxels = (0, *range(2, logits.ndim))
    predicted, truth = logs[:, 1:].exp() * known[:, None], truth[:, 1:]
    dice = (2 * (predicted * truth).sum(voxels) + 1) / (predicted.sum(voxels) + truth.sum(voxels) + 1)
    return entropy + 1 - dice.mean()


def laplace_scale_loss(scale: Tensor, error: Tensor) -> Tensor:
    """The negative log-likelihood of absolute errors, less a constant. It is least where `scale` is their mean."""
    return error / scale + scale.log()


def adversarial_loss(logits: Tensor, *, is_real: bool) -> Tensor:
    """The cross-entropy of a discriminator's verdicts against 'real' or 'fake'."""
    return functional.softplus(-logits.float() if is_real else logits.float()).mean()


def layer_distillation_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Cross-entropy between the logits, which come first, plus the mean squared error of each further layer."""
    entropy = -(teacher[0].float().softmax(dim=1) * student[0].float().log_softmax(dim=1)).sum(dim=1).mean()
    errors = (functional.mse_loss(ours, theirs) for ours, theirs in zip(student[1:], teacher[1:], strict=True))
    return sum(errors, entropy)
