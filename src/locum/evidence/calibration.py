"""Calibration of a network's logits into probabilities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

MIN_SCALE = 0.01  # Positive, so that calibration can flatten the scores but never reverse their ranking.


def fit_calibration(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit the scale and per-class bias of softmax(scale · logits + bias), for `logits` of cases × classes.

    With two classes this is Platt scaling. Its smoothed targets keep the fit finite if the classes separate perfectly.
    """
    classes = logits.shape[1]
    counts = np.bincount(labels, minlength=classes)[labels, None]
    targets = (np.eye(classes)[labels] * counts + 1) / (counts + classes)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(parameters[0] * logits + parameters[1:], axis=1)
        error = np.exp(log_probabilities) - targets
        return -(targets * log_probabilities).sum(), np.r_[(error * logits).sum(), error.sum(axis=0)]

    bounds = [(MIN_SCALE, None)] + [(None, None)] * classes
    fitted = minimize(loss, np.r_[1.0, np.zeros(classes)], jac=True, bounds=bounds).x
    return float(fitted[0]), fitted[1:]
