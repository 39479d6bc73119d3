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

    # What the first visit did not see is made up from its mirror image.
    seen = (2 * cv2.GaussianBlur(warp(field, transform.to_fixed, shape), (0, 0), 0.01 * width) - 1).clip(0)
    seen_part, mirrored = np.atleast_3d(warp(fixed, transform.to_fixed, shape)), np.atleast_3d(fixed[::-1])
    moving = (mirrored + seen[..., None] * (seen_part - mirrored)) * field[..., None]
    moving = worsened(moving.reshape(fixed.shape), int(kind == CHANGED), random)

    shared = np.argwhere(seen * field > 0.5)
    points = random.choice(shared if len(shared) else np.argwhere(field), CONTROL_POINTS)[:, ::-1].astype(float)
    scans = {"fixed": Scan("photograph", fixed), "moving": Scan("photograph", moving)}
    return Pair(scans, transform.to_fixed(points), points, FIRE_FIELD / width)


def worsened(pixels: np.ndarray, grade: int, random: np.random.Generator) -> np.ndarray:
    """In other light. Each `grade` above 0 adds blur, noise, exudates and bleeds, none of them made as in training."""
    shape = pixels.shape[:2]

    def noise(knots: int) -> np.ndarray:
        return cv2.resize(random.standard_normal((knots, knots), np.float32), shape[::-1], None, 0, 0, cv2.INTER_CUBIC)

    light = np.exp(0.15 * noise(4)) + 0.01 * max(grade, 1) * noise(min(shape))
    if grade:
        exudates = (noise(150) + noise(8) - 3 + 0.4 * grade).clip(0, 1)
        light *= 1 + 0.5 * exudates - 0.4 * (2 * noise(30) - 4 + 0.4 * grade).clip(0, 1)
    blurred = cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), max(shape) * max(0.0015 * grade, 0.0007))
    return (np.atleast_3d(blurred) * light[..., None]).reshape(pixels.shape)


def _known_warp(corners: np.ndarray, kind: str, random: np.random.Generator) -> Transform:
    centre, radii = (corners.min(axis=0) + corners.max(axis=0)) / 2, np.ptp(corners, axis=0) / 2
    heading, distance = random.uniform(0, 2 * np.pi), random.uniform(*(0.5, 0.9) if kind == SHIFTED else (0, 0.2))
    matrix = np.eye(3, 6)
    matrix[:2, :3] = cv2.getRotationMatrix2D((0, 0), random.uniform(-10, 10), random.uniform(0.95, 1.05))
    matrix[:2, 2] = distance * np.array([np.cos(heading), np.sin(heading)]) * radii / radii.max()
    matrix[:2, 3:] = random.normal(0, 0.005 + 0.02 * distance, (2, 3))  # A retina's curve shows as the gaze moves.
    to_pixels = shift(*centre) @ np.diag([radii.max(), radii.max(), 1])
    return Transform(matrix, np.zeros(2)).between(np.linalg.inv(to_pixels), to_pixels)
