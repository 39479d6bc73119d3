"""Carries each photograph's expanded keypoints from one epoch to the next, as SuperRetina does.

A keypoint gains `credit` each time that expansion finds it, and loses 1 each time that it is in view and not found. It
stays a label while it has at least `credit` left, and is forgotten at 0. So one that was found only once does not last.
"""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from locum.tasks.match.augmentation import PADDING
from locum.tasks.match.config import ExpansionMemory
from locum.tasks.match.transform import apply_affine
from locum.training.loop import Batch, Memory


class KeypointMemory:
    """Holds photographs × `max_keypoints` × (x, y, credit), in the pixels of the cached photographs.

    Args:
        side: The side of a training patch.
        min_distance: The distance within which a detection is a keypoint that was found before.
    """

    def __init__(self, photographs: int, plan: ExpansionMemory, side: int, min_distance: float) -> None:
        self._plan, self._side, self._min_distance = plan, side, min_distance
        self._state = torch.zeros(photographs, plan.max_keypoints, 3)
        self.carried = Memory(self._state, ("photograph", "to_first", "found"), self.update)

    def recall(self, batch: Batch) -> Tensor:
        """Give the points that stay labels even if this step misses them, in the first views' pixels and padded."""
        to_first = batch["to_first"]
        points, credit = self._state[batch["photograph"].cpu()].to(to_first.device).split((2, 1), dim=2)
        points = points @ to_first[:, :, :2].transpose(1, 2) + to_first[:, None, :, 2]
        return points.masked_fill(credit <= self._plan.credit, PADDING)

    def update(self, batch: Batch) -> None:
        """Credit the points that a step `found` (batch × count × 2, padded), and debit those that it missed."""
        for number, to_first, padded in zip(*(batch[name].cpu().numpy() for name in self.carried.reads), strict=True):
            stored = self._state[number].numpy()
            known, found = stored[stored[:, 2] > 0], padded[padded[:, 0] != PADDING]
            seen = apply_affine(known[:, :2], to_first)
            is_same = cdist(seen, found) <= self._min_distance
            is_in_view = ((seen >= 0) & (seen < self._side)).all(axis=1)
            known[:, 2] += np.where(is_same.any(axis=1), self._plan.credit, -1 * is_in_view)
            new = apply_affine(found[~is_same.any(axis=0)], np.linalg.inv(np.vstack([to_first, (0, 0, 1)])))
            merged = np.vstack([known, np.column_stack([new, np.full(len(new), self._plan.credit)])])
            kept = merged[np.argsort(-merged[:, 2], kind="stable")[: len(stored)]]
            stored[:] = 0
            stored[: len(kept)] = kept
