"""Registers two retinas. Points are count × (x, y), and distances are in working pixels.

From top to bottom: keypoints and matches, robust fitting, refinement by correlation, and the whole with its refusals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np
from scipy.special import expit

from locum.inference.sliding_window import Network
from locum.tasks.match.config import SIDE_MULTIPLE, Fitting, MatchConfig, Refinement, Refusal, RootSift
from locum.tasks.match.retina import Retina
from locum.tasks.match.transform import (
    Transform,
    apply_affine,
    gaussian_weights,
    monomials,
    rotation,
    translation,
    warp,
)

MIN_MATCHES = 4  # They determine a homography.
UNRELATED = "They show different eyes, overlap too little, or are too unclear."
TOO_FEW = f"too few keypoints match. {UNRELATED}"


@dataclass(frozen=True, eq=False)
class Keypoints:
    points: np.ndarray
    descriptors: np.ndarray  # Count × length, with unit norm.


def detect(retina: Retina, networks: Sequence[Network], config: MatchConfig) -> Keypoints:
    """Take the local maxima of the network's heat map, with its descriptors there, or else RootSIFT's keypoints."""
    if isinstance(plan := config.detection, RootSift):
        return _root_sift(retina, plan)
    (rows, columns), tile = retina.mask.shape, config.tile_side
    padded = np.pad(retina.network_input(), [(0, -side % (tile or SIDE_MULTIPLE)) for side in (rows, columns)])
    down, across = (side // tile if tile else 1 for side in padded.shape)
    tiles = [[networks[0](part[None, None]) for part in np.hsplit(band, across)] for band in np.vsplit(padded, down)]
    logits, descriptors = (np.block([[part[output] for part in band] for band in tiles]) for output in range(2))
    heat = expit(logits[0, 0, :rows, :columns]) * retina.mask
    local_max = cv2.dilate(heat, np.ones((2 * plan.radius + 1,) * 2, np.uint8))
    y, x = np.nonzero((heat == local_max) & (heat > plan.threshold))
    points = np.stack([x, y], axis=1)[np.argsort(-heat[y, x], kind="stable")[: plan.max_keypoints]].astype(float)
    sampled = _bilinear(descriptors[0], (points + 0.5) * descriptors.shape[2] / len(padded) - 0.5)
    return Keypoints(points, sampled / (np.linalg.norm(sampled, axis=1, keepdims=True) + 1e-12))


def _bilinear(maps: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample channels × rows × columns at points. SciPy and OpenCV cannot take so many channels at once."""
    last = np.array(maps.shape[:0:-1]) - 1
    corner = points.clip(0, last - 1).astype(int)
    (x, y), (across, down) = corner.T, (points.clip(0, last) - corner).T.astype(np.float32)
    upper, lower = (maps[:, row, x] * (1 - across) + maps[:, row, x + 1] * across for row in (y, y + 1))
    return (upper * (1 - down) + lower * down).T


def _root_sift(retina: Retina, plan: RootSift) -> Keypoints:
    sift = cv2.SIFT.create(plan.max_keypoints, contrastThreshold=plan.contrast_threshold)
    keypoints, descriptors = sift.detectAndCompute(retina.clahe(), retina.mask.view(np.uint8))
    if not keypoints:
        return Keypoints(np.empty((0, 2)), np.empty((0, 128), np.float32))
    shares = descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-12)
    return Keypoints(np.array([each.pt for each in keypoints]), np.sqrt(shares))


def match(moving: Keypoints, fixed: Keypoints, ratio: float, *, mutual: bool) -> tuple[np.ndarray, np.ndarray]:
    """Give the moving points that pass Lowe's ratio test, and their nearest fixed ones, if need be `mutual`."""
    if min(len(moving.points), len(fixed.points)) < 2:
        return np.empty((0, 2)), np.empty((0, 2))
    cosines = moving.descriptors @ fixed.descriptors.T
    each, nearest = np.arange(len(cosines)), cosines.argmax(axis=1)
    best = cosines[each, nearest]
    is_allowed = (best == cosines.max(axis=0)[nearest]) | (not mutual)
    cosines[each, nearest] = -1
    kept = is_allowed & (1 - best < ratio**2 * (1 - cosines.max(axis=1)))  # A squared distance is 2 − 2 × the cosine.
    return moving.points[kept], fixed.points[nearest[kept]]


def residuals(transform: Transform, moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    return np.linalg.norm(transform.to_fixed(moving) - fixed, axis=1)


def fit_homography(moving: np.ndarray, fixed: np.ndarray, centre: np.ndarray, plan: Fitting) -> Transform | None:
    """Fit by LMedS, or by MAGSAC among the matches near a similarity, which RANSAC finds even when few are right."""
    if len(moving) < MIN_MATCHES:
        return None
    if plan.lmeds:
        homography = cv2.findHomography(moving, fixed, cv2.LMEDS)[0]
        return None if homography is None else Transform.projective(homography, centre)
    similarity = cv2.estimateAffinePartial2D(
        moving, fixed, None, cv2.RANSAC, plan.similarity_threshold, plan.iterations, plan.confidence
    )[0]
    if similarity is None:
        return None
    near = np.linalg.norm(apply_affine(moving, similarity) - fixed, axis=1) < plan.preselection_threshold
    if near.sum() < MIN_MATCHES:
        return None
    homography = cv2.findHomography(moving[near], fixed[near], cv2.USAC_MAGSAC, plan.inlier_threshold)[0]
    return Transform.projective(np.vstack([similarity, (0, 0, 1)]) if homography is None else homography, centre)


def fit_quadratic(transform: Transform, moving: np.ndarray, fixed: np.ndarray, plan: Fitting) -> Transform:
    """Refit as a quadratic by reweighted least squares. Each round gives all matches new Tukey biweights."""
    for threshold in plan.quadratic_thresholds:
        weights = np.nan_to_num(1 - (residuals(transform, moving, fixed) / threshold) ** 2).clip(0) ** 2
        if np.count_nonzero(weights) >= MIN_MATCHES:
            transform = _least_squares(moving, fixed, weights, transform.centre, plan.quadratic_ridge)
    return transform


def fit_locally(
    transform: Transform, moving: np.ndarray, fixed: np.ndarray, thresholds: Sequence[float], plan: Fitting
) -> Transform:
    """Refit as a quadratic plus Gaussian shifts on a grid, which follow swelling and fade away from all matches.

    There is a round for each threshold t, in which a match with the residual r has the weight 1 / (1 + r²/t²)².
    """
    grid = plan.local_grid
    to_grid = np.diag([*[(grid - 1) / (2 * transform.centre.max())] * 2, 1])
    down, across = gaussian_weights(apply_affine(moving, to_grid), (grid, grid))
    terms = (down[:, :, None] * across[:, None]).reshape(-1, grid**2)
    for threshold in thresholds if len(moving) >= MIN_MATCHES else ():
        weights = np.nan_to_num(1 / (1 + (residuals(transform, moving, fixed) / threshold) ** 2) ** 2)
        quadratic = _least_squares(moving, fixed, weights, transform.centre, plan.quadratic_ridge)
        weighted, unexplained = terms.T * weights, fixed - quadratic.to_fixed(moving)
        shifts = np.linalg.solve(weighted @ terms + plan.local_ridge * np.eye(grid**2), weighted @ unexplained)
        transform = replace(quadratic, to_grid=to_grid, shifts=shifts.reshape(grid, grid, 2))
    return transform


def _least_squares(
    moving: np.ndarray, fixed: np.ndarray, weights: np.ndarray, centre: np.ndarray, ridge: float
) -> Transform:
    to_unit = np.vstack([np.column_stack([np.eye(2), -centre]) / centre.max(), (0, 0, 1)])
    terms = monomials(apply_affine(moving, to_unit))
    weighted, penalty = terms.T * weights, np.diag([0, 0, 0, ridge, ridge, ridge])
    rows = np.linalg.lstsq(weighted @ terms + penalty, weighted @ fixed, rcond=None)[0].T
    return Transform(np.vstack([rows, (0, 0, 1, 0, 0, 0)]), np.zeros(2)).compose(to_unit, np.eye(3))


def refine(
    transform: Transform, fixed: Retina, moving: Retina, plan: Refinement, fitting: Fitting
) -> tuple[Transform, np.ndarray]:
    """Refit to patches that are matched by correlation, and say of each patch in the overlap whether it agrees."""
    fixed_vessels, vessels = (np.minimum(each.normalised, plan.max_brightness) for each in (fixed, moving))
    mask = moving.mask.view(np.uint8)
    found = cv2.goodFeaturesToTrack(vessels, 0, plan.corner_quality, plan.spacing, None, mask, plan.corner_window)
    corners = np.empty((0, 2), int) if found is None else found.reshape(-1, 2).astype(int)
    for search in plan.search_radii:
        overlap = mask & warp(fixed.mask.view(np.uint8), transform.to_fixed, mask.shape, cv2.INTER_NEAREST)
        inner = cv2.erode(overlap, np.ones((plan.patch_radius + 1,) * 2, np.uint8))
        centres = corners[inner[corners[:, 1], corners[:, 0]] > 0][: plan.max_patches]
        aligned = warp(fixed_vessels, transform.to_fixed, mask.shape)
        offsets, correlations = _correlate(vessels, aligned, centres, plan.patch_radius, search)
        kept, targets = correlations >= plan.min_correlation, transform.to_fixed(centres + offsets)
        thresholds = (search, search / 2, *plan.thresholds)
        transform = fit_locally(transform, centres[kept].astype(float), targets[kept], thresholds, fitting)
    return transform, kept & (residuals(transform, centres, targets) < plan.agreement_threshold)


def _correlate(
    source: np.ndarray, target: np.ndarray, centres: np.ndarray, radius: int, search: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give each source patch's subpixel offset in the target, and its correlation, which is 0 at the search's edge."""
    side, width = 2 * radius + 1, 2 * search + 1
    source, target = np.pad(source, radius), np.pad(target, radius + search)
    scores = np.empty((len(centres), width, width), np.float32)
    for each, (x, y) in zip(scores, centres.tolist(), strict=True):
        window = target[y : y + side + width - 1, x : x + side + width - 1]
        each[:] = cv2.matchTemplate(window, source[y : y + side, x : x + side], cv2.TM_CCOEFF_NORMED)
    peaks = np.stack(np.divmod(scores.reshape(-1, width * width).argmax(axis=1), width)[::-1], axis=1)
    inner = peaks.clip(1, width - 2)

    def score(x: int, y: int) -> np.ndarray:
        return scores[np.arange(len(centres)), inner[:, 1] + y, inner[:, 0] + x]

    vertices = [  # Of the parabola through the peak and its neighbours, in x and in y.
        (score(x, y) - score(-x, -y)) / (4 * score(0, 0) - 2 * score(x, y) - 2 * score(-x, -y)).clip(1e-6)
        for x, y in ((1, 0), (0, 1))
    ]
    return inner - search + np.stack(vertices, axis=1).clip(-1, 1), score(0, 0) * (peaks == inner).all(axis=1)


@dataclass(frozen=True)
class Registration:
    """The transform after each step, between the photographs' own pixels. A step that was not reached has None."""

    homography: Transform | None = None
    quadratic: Transform | None = None
    last_fit: Transform | None = None  # It is scored even if it was refused, since FIRE's protocol has no refusals.
    inliers: int = 0  # Among the keypoint matches.
    agreement: float = 0  # The share of the overlap's patches that agree with the fit.
    refusal: str = ""

    @property
    def transform(self) -> Transform | None:
        """Give the result for a user, which is None if the pair was refused."""
        return None if self.refusal else self.last_fit


def register(
    fixed: Retina, moving: Retina, networks: Sequence[Network], config: MatchConfig, *, retry: bool
) -> Registration:
    """Register a pair. With `retry`, one that is refused is tried again with the moving retina scaled or rotated."""
    plan, fixed_keypoints = config.fitting, detect(fixed, networks, config)

    def matches_of(retina: Retina) -> tuple[np.ndarray, np.ndarray]:
        return match(
            detect(retina, networks, config), fixed_keypoints, config.detection.ratio, mutual=config.detection.mutual
        )

    def attempt(points: np.ndarray, partners: np.ndarray) -> Registration:
        if not (homography := fit_homography(points, partners, moving.centre, plan)):
            return Registration(refusal=TOO_FEW)
        if plan.rematch:
            aligned = moving.warped(homography.to_moving, fixed.mask.shape)
            second = fit_homography(*matches_of(aligned), fixed.centre, plan)
            homography = homography.compose(np.eye(3), second.matrix[:, :3]) if second else homography
        return _from_homography(homography, points, partners, fixed, moving, config)

    first = attempt(*matches_of(moving))
    retries = [(0.0, scale) for each in config.refusal.retry_scales for scale in (1 / each, each)]
    retries += [(degrees, 1.0) for degrees in config.refusal.retry_rotations]
    for degrees, scale in retries if retry and first.refusal else ():
        side = round(scale * max(moving.mask.shape))
        back = translation(*moving.centre) @ rotation(degrees, 1 / scale) @ translation(-side / 2, -side / 2)
        points, partners = matches_of(moving.warped(partial(apply_affine, affine=back), (side, side)))
        if not (found := attempt(apply_affine(points, back), partners)).refusal:
            return found
    return first


def _from_homography(
    homography: Transform, points: np.ndarray, partners: np.ndarray, fixed: Retina, moving: Retina, config: MatchConfig
) -> Registration:
    def in_own_pixels(transform: Transform) -> Transform:
        return transform.compose(moving.affine, np.linalg.inv(fixed.affine))

    def inliers(transform: Transform) -> int:
        return int((residuals(transform, points, partners) < plan.inlier_threshold).sum())

    plan = config.fitting
    quadratic = fit_quadratic(homography, points, partners, plan)
    steps = in_own_pixels(homography), in_own_pixels(quadratic)
    if inliers(quadratic) < config.refusal.min_inliers:
        return Registration(*steps, steps[0 if plan.homography_only else 1], inliers(quadratic), refusal=TOO_FEW)
    near = residuals(quadratic, points, partners) < plan.max_local_shift
    local = fit_locally(quadratic, points[near], partners[near], plan.local_thresholds, plan)
    refined, agrees = refine(local, fixed, moving, config.refinement, plan)
    result = homography if plan.homography_only else refined
    if refusal := _refusal(refined, result, agrees, fixed, moving, config.refusal):
        return Registration(*steps, in_own_pixels(result), inliers(result), refusal=f"{refusal} {UNRELATED}")
    return Registration(*steps, in_own_pixels(result), inliers(result), float(agrees.mean()))


def _refusal(
    transform: Transform, result: Transform, agrees: np.ndarray, fixed: Retina, moving: Retina, plan: Refusal
) -> str:
    """Say why a fit is refused, if too few patches agree with it, or its Jacobian is implausible in the overlap.

    The patches vouch for the refined `transform` alone. So a `result` that is only the homography must lie near that.
    """
    if agrees.sum() < max(plan.min_agreeing, plan.min_agreement * len(agrees)):
        return f"at the best fit, only {agrees.sum()} of {len(agrees)} patches agree."
    points = np.argwhere(moving.mask[:: plan.jacobian_stride, :: plan.jacobian_stride])[:, ::-1] * float(
        plan.jacobian_stride
    )
    points = points[(np.abs(transform.to_fixed(points) - fixed.centre) <= fixed.centre).all(1)]
    errors = residuals(result, points, transform.to_fixed(points))
    if plan.max_homography_error and (errors > plan.max_homography_error).sum() > len(errors) / 2:
        return f"the homography is {np.median(errors):.0f} working pixels from where the patches agree."
    jacobians = transform.jacobian(points)
    largest, smallest = np.linalg.svd(jacobians, compute_uv=False).T
    is_plausible = (np.linalg.det(jacobians) > 0) & (largest < plan.max_anisotropy * smallest)
    is_plausible &= (smallest > 1 / plan.max_scale) & (largest < plan.max_scale)
    return "" if is_plausible.all() else "the best fit would fold or stretch the retina."
