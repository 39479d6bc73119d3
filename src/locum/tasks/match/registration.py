"""From two retinas to a transform, or to the reason why there is none."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from locum.tasks.match.correlation import Support, refine
from locum.tasks.match.description import Method
from locum.tasks.match.estimation import (
    CLOSELY,
    LOCAL_RESELECTIONS,
    RESELECTIONS,
    least_median_homography,
    misses,
    refit,
    refit_locally,
    robust_homography,
)
from locum.tasks.match.features import Features, Finder, match
from locum.tasks.match.preparation import Retina, shift
from locum.tasks.match.transform import Transform, moved

LEAST_INLIERS = 6
FURTHEST_SHIFT = 30  # Of the retina itself, in working pixels. Keypoints can follow it further than patches can.
LEAST_AGREEING, LEAST_AGREEMENT = 25, 0.17  # Patches, and their share of the overlap's. Different eyes reach a tenth.
MOST_ZOOM, MOST_STRETCH = 3, 2
RETRIES = (  # Degrees and zoom, beyond what a network was trained to ignore.
    *((0, zoom) for zoom in (1 / 1.45, 1.45, 1 / 2.1, 2.1)),
    *((degrees, 1) for degrees in (180, 90, -90, 45, -45, 135, -135)),
)
TOO_FEW = "too few keypoints match."
UNRELATED = "They show different eyes, overlap too little, or are too unclear."


@dataclass(frozen=True)
class Registration:
    """Its transforms are between the photographs' own pixels. There are none with under four matches."""

    homography: Transform | None = None
    quadratic: Transform | None = None
    transform: Transform | None = None  # The result, which is None if it was refused.
    inliers: int = 0  # Of the keypoints' matches.
    support: Support | None = None
    refusal: str = ""


def register(fixed: Retina, moving: Retina, find: Finder, method: Method) -> Registration:
    return _from_matches(fixed, moving, match(find(moving), find(fixed), method.ratio), find, method)


def register_at_any_angle(fixed: Retina, moving: Retina, find: Finder, method: Method) -> Registration:
    """If the pair is refused as it is, tries the moving photograph turned and zoomed."""
    first = register(fixed, moving, find, method)
    for degrees, zoom in RETRIES if first.refusal else ():
        matches = match(_seen_turned(moving, degrees, zoom, find), find(fixed), method.ratio)
        if not (found := _from_matches(fixed, moving, matches, find, method)).refusal:
            return found
    return first


def _seen_turned(retina: Retina, degrees: float, zoom: float, find: Finder) -> Features:
    side = round(zoom * max(retina.field.shape))
    turn = np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, 1 / zoom), (0, 0, 1)])
    back = partial(moved, affine=shift(*retina.centre) @ turn @ shift(-side / 2, -side / 2))
    found = find(retina.warped(back, (side, side)))
    return Features(back(found.points), found.descriptors)


def _from_matches(
    fixed: Retina, moving: Retina, matches: tuple[np.ndarray, np.ndarray], find: Finder, method: Method
) -> Registration:
    is_papers = method.geometry == "paper"
    homography = (least_median_homography if is_papers else robust_homography)(*matches, moving.centre)
    if homography is None:
        return Registration(refusal=f"{TOO_FEW} {UNRELATED}")
    if is_papers:
        homography = _matched_again(homography, fixed, moving, find, method)
    quadratic = refit(homography, *matches, RESELECTIONS)

    def in_own_pixels(transform: Transform) -> Transform:
        return transform.between(moving.affine, np.linalg.inv(fixed.affine))

    def inliers(transform: Transform) -> int:
        return int((misses(transform, *matches) < CLOSELY).sum())

    so_far = partial(Registration, in_own_pixels(homography), in_own_pixels(quadratic))
    if inliers(quadratic) < LEAST_INLIERS:
        return so_far(None, inliers(quadratic), None, f"{TOO_FEW} {UNRELATED}")
    near = misses(quadratic, *matches) < FURTHEST_SHIFT
    local = refit_locally(quadratic, matches[0][near], matches[1][near], LOCAL_RESELECTIONS)
    refined, support = refine(local, fixed, moving)
    result, refusal = homography if is_papers else refined, _refusal(refined, support, fixed, moving)
    return so_far(None if refusal else in_own_pixels(result), inliers(result), support, refusal)


def _matched_again(first: Transform, fixed: Retina, moving: Retina, find: Finder, method: Method) -> Transform:
    """The paper's second pass: warp, match again and compose."""
    warped = moving.warped(first.to_moving, fixed.field.shape)
    second = least_median_homography(*match(find(warped), find(fixed), method.ratio), fixed.centre)
    return first.between(np.eye(3), second.matrix[:, :3]) if second else first


def _refusal(transform: Transform, support: Support, fixed: Retina, moving: Retina) -> str:
    if support.agreeing < max(LEAST_AGREEING, LEAST_AGREEMENT * support.patches):
        return f"at the best fit, only {support.agreeing} of {support.patches} patches agree. {UNRELATED}"
    points = np.argwhere(moving.field[::16, ::16])[:, ::-1] * 16.0
    overlap = points[(np.abs(transform.to_fixed(points) - fixed.centre) <= fixed.centre).all(axis=1)]
    slopes = transform.slopes(overlap)
    most, least = np.linalg.svd(slopes, compute_uv=False).T
    is_plausible = (np.linalg.det(slopes) > 0) & (most < MOST_STRETCH * least) & (least > 1 / MOST_ZOOM)
    if not (is_plausible & (most < MOST_ZOOM)).all():
        return f"the best fit would fold or stretch the retina. {UNRELATED}"
    return ""
