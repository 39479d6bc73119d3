"""The FIRE protocol: how far control points land from where they belong."""

import numpy as np

THRESHOLDS = np.arange(1, 26)  # Pixels.
MOST_MEDIAN, MOST_LARGEST = 20, 50


def outcome(errors: np.ndarray) -> str:
    """Of one pair, from its points' errors. These are NaN where it has no transform."""
    if np.isnan(errors).all():
        return "failed"
    return "acceptable" if np.median(errors) <= MOST_MEDIAN and errors.max() <= MOST_LARGEST else "inaccurate"


def successes(mean_errors: np.ndarray) -> np.ndarray:
    """Pairs × thresholds. Its mean is the AUC, in which a pair that failed counts as never succeeding."""
    return mean_errors[:, None] < THRESHOLDS
