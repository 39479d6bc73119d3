"""Refines a transform by local correlation, and counts the patches that bear it out. It uses no network."""

from dataclasses import dataclass

import cv2
import numpy as np

from locum.tasks.match.estimation import misses, refit_locally
from locum.tasks.match.preparation import Retina
from locum.tasks.match.transform import Transform, warp

HALF_PATCH = 16
SPACING = 14  # Between patches, at the least.
SEARCHES = (14, 10, 7)  # Pixels each way, in each round.
LEAST_CORRELATION = 0.4
AGREES = 1.5  # Pixels.
BRIGHTEST = 0.5  # Exudates and reflexes come and go, and vessels are dark.
MOST_PATCHES = 500


@dataclass(frozen=True)
class Support:
    patches: int  # In the overlap.
    agreeing: int


def refine(transform: Transform, fixed: Retina, moving: Retina) -> tuple[Transform, Support]:
    fixed_vessels, moving_vessels = (np.minimum(each.flattened, BRIGHTEST) for each in (fixed, moving))
    corners = cv2.goodFeaturesToTrack(moving_vessels, 0, 0.005, SPACING, mask=moving.field.view(np.uint8), blockSize=9)
    places = np.empty((0, 2), int) if corners is None else corners.reshape(-1, 2).astype(int)
    for search in SEARCHES:
        field = warp(fixed.field.view(np.uint8), transform.to_fixed, moving.field.shape, cv2.INTER_NEAREST)
        inner = cv2.erode(field & moving.field, np.ones((HALF_PATCH + 1,) * 2, np.uint8))
        sought = places[inner[places[:, 1], places[:, 0]] > 0][:MOST_PATCHES]
        beneath = warp(fixed_vessels, transform.to_fixed, moving.field.shape)
        offsets, correlations = _best_offsets(moving_vessels, beneath, sought, search)
        is_found = correlations >= LEAST_CORRELATION
        here, there = sought[is_found].astype(float), transform.to_fixed((sought + offsets)[is_found])
        transform = refit_locally(transform, here, there, (search, search / 2, 3, 3, 3))
    return transform, Support(len(sought), int((misses(transform, here, there) < AGREES).sum()))


def _best_offsets(
    patches_of: np.ndarray, sought_in: np.ndarray, places: np.ndarray, search: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each patch fits best, to a fraction of a pixel, and how well. A peak on the search's edge is no peak."""
    side, width = 2 * HALF_PATCH + 1, 2 * search + 1
    ours, theirs = np.pad(patches_of, HALF_PATCH), np.pad(sought_in, HALF_PATCH + search)
    scores = np.empty((len(places), width, width), np.float32)
    for each, (x, y) in zip(scores, places.tolist(), strict=True):
        window = theirs[y : y + side + width - 1, x : x + side + width - 1]
        each[:] = cv2.matchTemplate(window, ours[y : y + side, x : x + side], cv2.TM_CCOEFF_NORMED)
    peaks = np.stack(np.divmod(scores.reshape(-1, width * width).argmax(axis=1), width)[::-1], axis=1)
    inner, number = peaks.clip(1, width - 2), np.arange(len(places))

    def score(x: int, y: int) -> np.ndarray:
        return scores[number, inner[:, 1] + y, inner[:, 0] + x]

    vertices = [  # Of the parabola through the peak and its neighbours.
        (score(x, y) - score(-x, -y)) / (4 * score(0, 0) - 2 * score(x, y) - 2 * score(-x, -y)).clip(1e-6)
        for x, y in ((1, 0), (0, 1))
    ]
    return inner - search + np.stack(vertices, axis=1).clip(-1, 1), score(0, 0) * (peaks == inner).all(axis=1)
