"""From a scan and its synthetic healthy image to a score from 0 to 1 at each voxel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from locum.tasks.anomaly.description import Architecture, Method
from locum.tasks.anomaly.preparation import Cropped
from locum.tasks.anomaly.sampling import synthesise
from locum.tasks.contract import Network

HARD_GATE_PERCENTILE = 90  # Of the variance in the region.
SMOOTHING = (0.7, 1, 1)  # Slices and pixels.
CLOSING = 3  # Pixels.
CENTRAL_SHARE = 0.8  # Of the region's extent along each axis.


@dataclass(frozen=True, eq=False)
class Maps:
    """On the cropped grid."""

    healthy: np.ndarray
    uncertainty: np.ndarray
    score: np.ndarray


def find_maps(networks: Sequence[Network], cropped: Cropped, plan: Architecture, method: Method) -> Maps:
    synthetic = synthesise(networks, cropped.scans[1:], plan, method)
    uncertainty = np.sqrt(synthetic.variance + (synthetic.error**2 if plan.network == "light" else 0))
    score = score_of(cropped.scans[0] - synthetic.healthy, uncertainty, cropped.region, method)
    return Maps(synthetic.healthy, uncertainty, score)


def score_of(difference: np.ndarray, uncertainty: np.ndarray, region: np.ndarray, method: Method) -> np.ndarray:
    signed = (
        np.abs(difference) if method.lesions == "either" else difference * (1 if method.lesions == "bright" else -1)
    )
    score = np.tanh(signed.clip(0) / method.saturation) * _trust(uncertainty, region, method) * region
    if method.smooths:
        score = ndimage.gaussian_filter(score, SMOOTHING)
    score = ndimage.grey_closing(score, (1, CLOSING, CLOSING))
    score = ndimage.grey_opening(score, (1, method.opening, method.opening))
    return score.clip(0, 1) * (_middle(region) if method.central else region)


def _trust(uncertainty: np.ndarray, region: np.ndarray, method: Method) -> np.ndarray | float:
    """The variance gate. The hard one drops the least certain voxels; the soft one weighs by inverse variance."""
    if method.gate == "hard":
        return uncertainty <= np.percentile(uncertainty[region], HARD_GATE_PERCENTILE)
    if method.gate == "soft":
        return np.minimum(1, np.median(uncertainty[region]) / uncertainty) ** 2
    return 1.0


def _middle(region: np.ndarray) -> np.ndarray:
    [box] = ndimage.find_objects(region.view(np.uint8))
    rims = (int((side.stop - side.start) * (1 - CENTRAL_SHARE) / 2 + 1e-6) for side in box)
    inner = tuple(slice(side.start + rim, side.stop - rim) for side, rim in zip(box, rims, strict=True))
    middle = np.zeros_like(region)
    middle[inner] = region[inner]
    return middle
