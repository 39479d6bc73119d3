"""Transforms from matched points, many of which are wrong. Distances are in working pixels."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from locum.tasks.match.transform import Transform, bells, monomials, moved

LEAST_MATCHES = 4
ROUGHLY, CLOSELY = 14, 4  # How near a right match lies to a similarity, and to a model that follows the retina.
RESELECTIONS = (ROUGHLY, 10, 7, 5, CLOSELY, CLOSELY)
LOCAL_RESELECTIONS = (20, ROUGHLY, 10, 7, 5, CLOSELY)
DRAWS = 5000
STIFFNESS = 0.02  # A ridge on the squared terms, so that a small overlap does not bend the rest.
GRID, LOCAL_STIFFNESS = 9, 0.5  # Local shifts to a side. Too few to follow a single lesion.


def robust_homography(moving: np.ndarray, fixed: np.ndarray, centre: np.ndarray) -> Transform | None:
    """MAGSAC, among the matches near a similarity. Two points fix that, so it is found even when few are right."""
    if len(moving) < LEAST_MATCHES:
        return None
    similarity = cv2.estimateAffinePartial2D(
        moving, fixed, ransacReprojThreshold=ROUGHLY, maxIters=DRAWS, confidence=0.9999
    )[0]
    if similarity is None:
        return None
    near = np.linalg.norm(moved(moving, similarity) - fixed, axis=1) < 1.5 * ROUGHLY
    if near.sum() < LEAST_MATCHES:
        return None
    homography = cv2.findHomography(moving[near], fixed[near], cv2.USAC_MAGSAC, CLOSELY)[0]
    return Transform.projective(np.vstack([similarity, (0, 0, 1)]) if homography is None else homography, centre)


def least_median_homography(moving: np.ndarray, fixed: np.ndarray, centre: np.ndarray) -> Transform | None:
    homography = cv2.findHomography(moving, fixed, cv2.LMEDS)[0] if len(moving) >= LEAST_MATCHES else None
    return None if homography is None else Transform.projective(homography, centre)


def misses(transform: Transform, moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    return np.linalg.norm(transform.to_fixed(moving) - fixed, axis=1)


def refit(transform: Transform, moving: np.ndarray, fixed: np.ndarray, reaches: Sequence[float]) -> Transform:
    """A quadratic. For each reach in turn, the inliers are chosen again from all matches, by Tukey's weights."""
    for reach in reaches:
        weights = np.nan_to_num(1 - (misses(transform, moving, fixed) / reach) ** 2).clip(0) ** 2
        if np.count_nonzero(weights) >= LEAST_MATCHES:
            transform = _quadratic(moving, fixed, weights, transform.centre)
    return transform


def refit_locally(transform: Transform, moving: np.ndarray, fixed: np.ndarray, reaches: Sequence[float]) -> Transform:
    """A quadratic, and smooth shifts for what it leaves, as where swelling has moved the retina itself.

    A match that misses by a reach counts a quarter. Away from all matches the shifts fade to nothing.
    """
    to_grid = np.diag([*[(GRID - 1) / (2 * transform.centre.max())] * 2, 1])
    down, across = bells(moved(moving, to_grid), (GRID, GRID))
    terms = (down[:, :, None] * across[:, None]).reshape(-1, GRID**2)
    for reach in reaches if len(moving) >= LEAST_MATCHES else ():
        weights = np.nan_to_num(1 / (1 + (misses(transform, moving, fixed) / reach) ** 2) ** 2)
        quadratic, weighted = _quadratic(moving, fixed, weights, transform.centre), terms.T * weights
        left = fixed - quadratic.to_fixed(moving)
        shifts = np.linalg.solve(weighted @ terms + LOCAL_STIFFNESS * np.eye(GRID**2), weighted @ left)
        transform = replace(quadratic, to_grid=to_grid, shifts=shifts.reshape(GRID, GRID, 2))
    return transform


def _quadratic(moving: np.ndarray, fixed: np.ndarray, weights: np.ndarray, centre: np.ndarray) -> Transform:
    unit = np.vstack([np.column_stack([np.eye(2), -centre]) / centre.max(), (0, 0, 1)])
    terms = monomials(moved(moving, unit))
    weighted = terms.T * weights
    ridge = np.diag([0, 0, 0, STIFFNESS, STIFFNESS, STIFFNESS])
    rows = np.linalg.lstsq(weighted @ terms + ridge, weighted @ fixed, rcond=None)[0].T
    return Transform(np.vstack([rows, (0, 0, 1, 0, 0, 0)]), np.zeros(2)).between(unit, np.eye(3))
