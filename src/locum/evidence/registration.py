"""Registration metrics of the FIRE benchmark, from the distances between transformed and reference control points."""

import numpy as np

THRESHOLDS = np.arange(1, 26)  # Pixels.
MAX_MEDIAN_ERROR, MAX_LARGEST_ERROR = 20, 50


def outcome(errors: np.ndarray) -> str:
    """Grade one image pair from its control points' errors in pixels, which are NaN if no transform was found."""
    if np.isnan(errors).all():
        return "failed"
    return "acceptable" if np.median(errors) <= MAX_MEDIAN_ERROR and errors.max() <= MAX_LARGEST_ERROR else "inaccurate"


def successes(mean_errors: np.ndarray) -> np.ndarray:
    """Return whether each pair's error is below each threshold. The mean is the AUC; a failed pair never succeeds."""
    return mean_errors[:, None] < THRESHOLDS
