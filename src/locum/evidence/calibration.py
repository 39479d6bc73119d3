"""Turns a network's logits into probabilities that mean what they say."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

LEAST_SCALE = 0.01  # Above zero: calibration may flatten the ranking, but never reverse it.


def fit_calibration(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The scale and per-class bias for softmax(scale · logits + bias). With two classes this is Platt scaling.

    Platt's softened targets keep the fit finite where a small cohort happens to be perfectly separated.
    """
    classes = logits.shape[1]
    counts = np.bincount(labels, minlength=classes)[labels, None]
    targets = (np.eye(classes)[labels] * counts + 1) / (counts + classes)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(parameters[0] * logits + parameters[1:], axis=1)
        error = np.exp(log_probabilities) - targets
        return -(targets * log_probabilities).sum(), np.r_[(error * logits).sum(), error.sum(axis=0)]

    bounds = [(LEAST_SCALE, None)] + [(None, None)] * classes
    fitted = minimize(loss, np.r_[1.0, np.zeros(classes)], jac=True, bounds=bounds).x
    return float(fitted[0]), fitted[1:]
