"""A made-up second visit: a photograph under a known warp, with other light and perhaps disease."""

import cv2
import numpy as np

from locum.images.scan import Scan
from locum.tasks.match.pairs import Pair
from locum.tasks.match.preparation import filled, outline, resized, shift
from locum.tasks.match.transform import Transform, warp

SIMILAR, SHIFTED, CHANGED = KINDS = ("similar", "shifted", "changed")
LONGEST_SIDE = 1024
FIRE_FIELD = 2750  # Its photographs' field of view, in pixels. Errors are scaled to it, so that its limits apply.
CONTROL_POINTS = 10


def second_visit(pixels: np.ndarray, kind: str, random: np.random.Generator) -> Pair:
    fixed = resized(pixels.astype(np.float32), min(1, LONGEST_SIDE / max(pixels.shape)))[0]
    corners, shape = outline(fixed), fixed.shape[:2]
    field, width = filled(corners, shape).astype(np.float32), float(np.ptp(corners, axis=0).max())
    transform = _known_warp(corners, kind, random)

    def blurred(values: np.ndarray, share: float) -> np.ndarray:
        return cv2.GaussianBlur(values, (0, 0), share * width)

    def noise(knots: int) -> np.ndarray:
        return cv2.resize(random.standard_normal((knots, knots), np.float32), shape[::-1], None, 0, 0, cv2.INTER_CUBIC)

    # What the first visit did not see is made up from its mirror image.
    seen = (2 * blurred(warp(field, transform.to_fixed, shape), 0.01) - 1).clip(0)
    seen_part, mirrored = np.atleast_3d(warp(fixed, transform.to_fixed, shape)), np.atleast_3d(fixed[::-1])
    moving = mirrored + seen[..., None] * (seen_part - mirrored)
    light = np.exp(0.15 * noise(4)) + 0.01 * noise(min(shape))
    if kind == CHANGED:
        exudates, bleeds = (noise(150) + noise(8) - 2.6).clip(0, 1), (2 * noise(30) - 3.6).clip(0, 1)
        light *= 1 + 0.5 * exudates - 0.4 * bleeds
    moving = blurred(moving, random.uniform(0.0005, 0.003 if kind == CHANGED else 0.001)).reshape(moving.shape)
    moving = (moving * (light * field)[..., None]).reshape(fixed.shape)

    shared = np.argwhere(seen * field > 0.5)
    points = random.choice(shared if len(shared) else np.argwhere(field), CONTROL_POINTS)[:, ::-1].astype(float)
    scans = {"fixed": Scan("photograph", fixed), "moving": Scan("photograph", moving)}
    return Pair(scans, transform.to_fixed(points), points, FIRE_FIELD / width)


def _known_warp(corners: np.ndarray, kind: str, random: np.random.Generator) -> Transform:
    centre, radii = (corners.min(axis=0) + corners.max(axis=0)) / 2, np.ptp(corners, axis=0) / 2
    heading, distance = random.uniform(0, 2 * np.pi), random.uniform(*(0.5, 0.9) if kind == SHIFTED else (0, 0.2))
    matrix = np.eye(3, 6)
    matrix[:2, :3] = cv2.getRotationMatrix2D((0, 0), random.uniform(-10, 10), random.uniform(0.95, 1.05))
    matrix[:2, 2] = distance * np.array([np.cos(heading), np.sin(heading)]) * radii / radii.max()
    matrix[:2, 3:] = random.normal(0, 0.005 + 0.02 * distance, (2, 3))  # A retina's curve shows as the gaze moves.
    to_pixels = shift(*centre) @ np.diag([radii.max(), radii.max(), 1])
    return Transform(matrix, np.zeros(2)).between(np.linalg.inv(to_pixels), to_pixels)
