"""Draws training crops, each in two views whose affine map is known."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.tasks.match.preparation import shift
from locum.tasks.match.presets import Views
from locum.tasks.match.transform import moved

LOG_ZOOM = 0.25  # Cameras' fields of view differ.
SHEAR = 0.04
LEAST_LABELLED_SHARE = 0.5  # Of the crops.
FAR = -1000.0  # Where the points that pad a list are.


class Crops:
    def __init__(
        self, images: Cache, cases: Sequence[Case], keypoints: Mapping[Case, np.ndarray], side: int, views: Views
    ) -> None:
        self._images, self._cases, self._keypoints, self._side, self._views = images, cases, keypoints, side, views
        labelled = np.array([case in keypoints for case in cases])
        share = max(labelled.mean(), LEAST_LABELLED_SHARE)
        chance = np.where(labelled, share / labelled.sum(), (1 - share) / max((~labelled).sum(), 1))
        self._chance = chance / chance.sum()

    def draw(self, random: np.random.Generator, batch: int, *, upright: bool = False) -> dict[str, np.ndarray]:
        """`first` and `second` are batch × 1 × side × side, and `affine` takes the first's pixels to the second's."""
        numbers = random.choice(len(self._cases), batch, replace=batch > len(self._cases), p=self._chance)
        pictures, affines, points = [], [], []
        for case in (self._cases[number] for number in numbers):
            image = self._images[case]
            first, between = self._first_view(random, image.shape, upright), self._between_views(random)
            pictures.append([cv2.warpAffine(image, view[:2], (self._side,) * 2) for view in (first, between @ first)])
            affines.append(between[:2])
            seen = moved(self._keypoints.get(case, np.empty((0, 2))), first)
            points.append(seen[(np.abs(seen - self._side / 2) < self._side / 2 + 4).all(axis=1)])
        padded = np.full((batch, max(1, *map(len, points)), 2), FAR, np.float32)
        for row, own in zip(padded, points, strict=True):
            row[: len(own)] = own
        first, second = np.array(pictures).transpose(1, 0, 2, 3)[:, :, None]
        return {
            "first": first,
            "second": second,
            "affine": np.array(affines, np.float32),
            "keypoints": padded,
            "labelled": np.array([self._cases[number] in self._keypoints for number in numbers]),
        }

    def _first_view(self, random: np.random.Generator, shape: Sequence[int], upright: bool) -> np.ndarray:
        size, heading = np.array(shape[::-1]), random.uniform(0, 2 * np.pi)
        reach = np.maximum(size / 2 - self._side / 3, 0) * np.sqrt(random.random())
        centre = size / 2 + reach * (np.cos(heading), np.sin(heading))
        degrees, mirror = (0, 1) if upright else (random.uniform(0, 360), random.choice([-1, 1]))
        turn = _turn(degrees, np.exp(random.uniform(-LOG_ZOOM, LOG_ZOOM))) @ np.diag([mirror, 1, 1])
        return shift(self._side / 2, self._side / 2) @ turn @ shift(*-centre)

    def _between_views(self, random: np.random.Generator) -> np.ndarray:
        views, middle = self._views, np.full(2, self._side / 2)
        turn = _turn(random.uniform(-views.degrees, views.degrees), np.exp(random.uniform(*np.log(views.zooms))))
        turn[:2, :2] += random.uniform(-SHEAR, SHEAR, (2, 2))
        return shift(*middle + self._side * random.uniform(-views.shift, views.shift, 2)) @ turn @ shift(*-middle)


def _turn(degrees: float, zoom: float) -> np.ndarray:
    return np.vstack([cv2.getRotationMatrix2D((0, 0), degrees, zoom), (0, 0, 1)])
