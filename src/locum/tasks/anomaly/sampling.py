"""Monte Carlo dropout: the healthy image that generators expect, and how sure they are of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from locum.images.geometry import crop_or_pad
from locum.images.patches import round_up_side
from locum.tasks.anomaly.description import Architecture, Method
from locum.tasks.contract import Network

DROPOUT_CHANNELS = 256  # No decoder has more.
PIXELS_AT_ONCE = 2**18  # Over slices and samples.


@dataclass(frozen=True, eq=False)
class Synthetic:
    healthy: np.ndarray
    variance: np.ndarray  # Between the samples.
    error: np.ndarray  # The absolute error that a generator has learned to expect there.


def dropout_factors(samples: int, dropout: float) -> np.ndarray:
    """Always the same, so that a scan always gives the same result. Each channel is dropped equally often."""
    ranks = np.random.default_rng(0).permuted(np.indices((samples, 1, DROPOUT_CHANNELS))[0], axis=0)
    kept = ranks >= min(round(dropout * samples), samples - 1)
    return kept / kept.mean()


def synthesise(networks: Sequence[Network], sources: np.ndarray, plan: Architecture, method: Method) -> Synthetic:
    """Takes sequences × slices × rows × columns. Each network's figures are averaged, so an ensemble's match one's."""
    slices, rows, columns = sources.shape[1:]
    sides = [round_up_side(rows), round_up_side(columns)]
    padded = crop_or_pad(sources, np.array([-plan.context, 0, 0]), np.array([slices + 2 * plan.context, *sides]))
    kept, injected = dropout_factors(method.samples, plan.dropout), np.array(method.injects)
    at_once = max(1, PIXELS_AT_ONCE // (method.samples * math.prod(sides)))
    total = np.zeros((3, slices, *sides), np.float32)
    for start in range(0, slices, at_once):
        centres = range(start, min(start + at_once, slices))
        batch = np.stack([padded[:, centre : centre + 2 * plan.context + 1] for centre in centres])
        for network in networks:
            total[:, start : centres.stop] += network(batch, kept, injected)
    return Synthetic(*total[:, :, :rows, :columns] / len(networks))
