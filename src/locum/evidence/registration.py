"""The FIRE protocol: how far control points land from where they belong."""

import numpy as np

THRESHOLDS = np.arange(1, 26)  # Pixels.
MAX_MEDIAN_ERROR, MAX_LARGEST_ERROR = 20, 50


def outcome(errors: np.ndarray) -> str:
    """Of one pair, from its points' errors. These are NaN where it has no transform."""
    if np.isnan(errors).all():
        return "failed"
    return "acceptable" if np.median(errors) <= MAX_MEDIAN_ERROR and errors.max() <= MAX_LARGEST_ERROR else "inaccurate"


def successes(mean_errors: np.ndarray) -> np.ndarray:
    """Pairs × thresholds. Its mean is the AUC, in which a pair that failed counts as never succeeding."""
    return mean_errors[:, None] < THRESHOLDS
