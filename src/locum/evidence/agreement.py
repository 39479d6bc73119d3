"""Agreement with the reference: of measured volumes (Bland and Altman), and of predicted classes."""

import numpy as np

from locum.evidence.classification import safe_divide, weighted_mean
from locum.evidence.estimates import Figures, Outcomes, Results, estimate
from locum.evidence.intervals import PROPORTION, UNBOUNDED

LIMITS = 1.96  # Standard deviations.
MAX_GROUPS = 10


def bland_altman(outcomes: Outcomes) -> dict[str, Figures]:
    """Estimate the bias and the 95% limits of agreement, from the results `predicted` and `reference`.

    Each patient counts once, however many cases they have. The limits are for a single case.
    """
    _, patient_of, cases = np.unique(outcomes.patients, return_inverse=True, return_counts=True)

    def metrics(results: Results, weights: np.ndarray) -> dict[str, np.ndarray]:
        error, weights = results["predicted"] - results["reference"], weights / cases[patient_of]
        bias, count = weighted_mean(error, weights), weights.sum(axis=1).round(6)
        variance = (weighted_mean(error**2, weights) - bias**2).clip(0) * safe_divide(count, count - 1)
        return {"bias": bias, "lower": bias - LIMITS * np.sqrt(variance), "upper": bias + LIMITS * np.sqrt(variance)}

    return estimate(outcomes, metrics, dict.fromkeys(("bias", "lower", "upper"), UNBOUNDED))


def agreement_by_size(outcomes: Outcomes, least: int) -> list[dict[str, float]]:
    """Summarise the differences in groups of at least `least` patients of like volume, so that no point is a person."""
    results = outcomes.pooled()
    patient_of = np.tile(np.unique(outcomes.patients, return_inverse=True)[1], len(outcomes.repeats))
    weights = 1 / np.bincount(patient_of)[patient_of]
    volume, error = (results["predicted"] + results["reference"]) / 2, results["predicted"] - results["reference"]
    order = np.argsort(np.bincount(patient_of, volume * weights), kind="stable")
    groups = []
    for members in np.array_split(order, min(MAX_GROUPS, len(order) // least)):
        own = weights * np.isin(patient_of, members)
        mean = np.average(error, weights=own)
        variance = np.average((error - mean) ** 2, weights=own) * len(members) / (len(members) - 1)
        figures = {"volume": np.average(volume, weights=own), "difference": mean, "sd": np.sqrt(variance)}
        groups.append({"patients": len(members)} | {name: float(f"{value:.4g}") for name, value in figures.items()})
    return groups


def confusion_matrix(outcomes: Outcomes, classes: int) -> np.ndarray:
    """Count the cases by their `truth` (rows) and `predicted` class (columns), on average over the repeats."""
    results = outcomes.pooled()
    counts = np.bincount(results["truth"] * classes + results["predicted"], minlength=classes**2)
    return counts.reshape(classes, classes) / len(outcomes.repeats)


def predictive_values(outcomes: Outcomes, positive: int) -> dict[str, Figures]:
    """Estimate the positive and the negative predictive value of one class against the rest."""

    def metrics(results: Results, weights: np.ndarray) -> dict[str, np.ndarray]:
        truth, called = results["truth"] == positive, results["predicted"] == positive
        return {"ppv": weighted_mean(truth, weights * called), "npv": weighted_mean(~truth, weights * ~called)}

    return estimate(outcomes, metrics, {"ppv": PROPORTION, "npv": PROPORTION})
