"""Losses for distillation and masked pre-training."""

import torch
from torch import Tensor


def distillation_weight(alpha: float, done: float, epochs: int) -> float:
    """α^epoch, with epochs from 1. A stage of any length counts as `epochs` equal parts, of which a share is `done`."""
    return alpha ** (1 + int(done * epochs + 1e-9))


def probability_distance(logits: Tensor, taught: Tensor) -> Tensor:
    """‖teacher's − student's probabilities‖₁, for each case."""
    return (logits.softmax(dim=1) - taught).abs().sum(dim=1)


def feature_distance(features: Tensor, taught: Tensor) -> Tensor:
    """The L1 distance for each case, divided by the width so that it does not drown the cross-entropy."""
    return (features - taught).abs().mean(dim=1)


def mean_over(values: Tensor, counted: Tensor) -> Tensor:
    """The mean of the counted values, and zero if there are none."""
    return (values * counted).sum() / counted.sum().clamp(min=1)


def masked_error(predicted: Tensor, patches: Tensor, visible: Tensor) -> Tensor:
    """The mean squared error over hidden patches. `visible` lists the others, as batch × count."""
    error = (predicted - patches).square().mean(dim=2)
    return mean_over(error, torch.ones_like(error).scatter(1, visible, 0))
