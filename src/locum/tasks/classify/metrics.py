"""Turns logits into calibrated probabilities, predicted classes, metrics and curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from locum.cohort.patients import Case
from locum.evidence.calibration import fit_calibration
from locum.evidence.classification import auc, average_precision, weighted_mean, youden_threshold
from locum.evidence.estimates import Results
from locum.evidence.significance import delong_p
from locum.tasks.classify.config import ClassifyConfig, OperatingPoint
from locum.tasks.contract import Chart, Scorer

CALIBRATION_BINS = 5
ROC = Chart("ROC curve", "1 − specificity", "Sensitivity", "The diagonal is chance.", diagonal=True)
CALIBRATION = Chart(
    "Calibration",
    "Predicted probability",
    "Observed share",
    "Each point is a fifth of the predictions. On the diagonal, a probability means what it says.",
    diagonal=True,
    markers=True,
)


def calibrate(logits: np.ndarray, point: OperatingPoint) -> tuple[np.ndarray, np.ndarray]:
    """Give the calibrated probabilities (cases × classes), and each case's predicted class."""
    probabilities = softmax(point.scale * logits.astype(float) + point.bias, axis=1)
    if point.threshold is None:
        return probabilities, probabilities.argmax(axis=1)
    return probabilities, (probabilities[:, 1] >= point.threshold).astype(int)


class ClassifyScorer(Scorer):
    """Scores a classifier. AUC and average precision rank its raw scores, so that no fitted step can affect them."""

    output_type = np.ndarray

    def __init__(self, config: ClassifyConfig, cases: Sequence[Case]) -> None:
        self.classes = classes = config.classes
        self.is_binary = len(classes) == 2
        self._positives = self.classes[1:] if self.is_binary else self.classes
        self.metric_names = {
            "auc": "AUC",
            "average_precision": "Average precision",
            "sensitivity": "Sensitivity",
            "specificity": "Specificity",
            "brier": "Brier score",
        }
        self.metric_notes = (
            f"The positive class is '{classes[1]}'."
            if self.is_binary
            else "Each metric is the mean over classes, each against the rest."
        ) + " The Brier score is the mean squared error of the probabilities: lower is better."

    def fit(self, cases: Sequence[Case], outputs: Sequence[Any] | None) -> OperatingPoint:
        labels = np.array([case.label for case in cases])
        if outputs is None:
            # Training draws the classes equally often, so the cohort's own proportions have to be put back.
            shares = np.bincount(labels) / len(labels)
            threshold = shares[1] if self.is_binary else None
            return OperatingPoint(scale=1, bias=np.log(shares).tolist(), threshold=threshold)
        scale, bias = fit_calibration(logits := np.array(outputs, float), labels)
        point = OperatingPoint(scale=scale, bias=bias.tolist())
        if not self.is_binary:
            return point
        return point.replace(threshold=youden_threshold(labels == 1, calibrate(logits, point)[0][:, 1]))

    def results(self, cases: Sequence[Case], outputs: Sequence[Any], operating_point: OperatingPoint) -> Results:
        logits, names = np.array(outputs, float), np.array(self.classes)
        probabilities, predicted = calibrate(logits, operating_point)
        scores = softmax(logits, axis=1)
        return {
            "label": names[np.array([case.label for case in cases])],
            "predicted": names[predicted],
            **{f"p_{name}": probabilities[:, number] for number, name in enumerate(self.classes)},
            **{f"score_{name}": scores[:, number] for number, name in enumerate(self.classes)},
        }

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        by_class = []
        for name in self._positives:
            truth, called, score = results["label"] == name, results["predicted"] == name, results[f"score_{name}"]
            by_class.append(
                {
                    "auc": auc(truth, score, weights),
                    "average_precision": average_precision(truth, score, weights),
                    "sensitivity": weighted_mean(called, weights * truth),
                    "specificity": weighted_mean(~called, weights * ~truth),
                    "brier": weighted_mean((results[f"p_{name}"] - truth) ** 2, weights),
                }
            )
        return {metric: np.mean([each[metric] for each in by_class], axis=0) for metric in self.metric_names}

    def curves(self, results: Results) -> Mapping[Chart, tuple[np.ndarray, np.ndarray]]:
        """Give the ROC and calibration curves. More than two classes are pooled, each against the rest."""
        from sklearn.calibration import calibration_curve
        from sklearn.metrics import roc_curve

        truth = np.concatenate([results["label"] == name for name in self._positives])
        if truth.all() or not truth.any():
            return {}
        score, probability = (
            np.concatenate([results[f"{of}_{name}"] for name in self._positives]) for of in ("score", "p")
        )
        observed, predicted = calibration_curve(truth, probability, n_bins=CALIBRATION_BINS, strategy="quantile")
        return {ROC: roc_curve(truth, score)[:2], CALIBRATION: (predicted, observed)}

    def errors(self, results: Results) -> np.ndarray:
        """Rank mistakes first, and among them the most confident."""
        of_truth = sum((results["label"] == name) * results[f"p_{name}"] for name in self.classes)
        return (results["label"] != results["predicted"]) + 1.0 - of_truth

    def caption(self, result: Mapping[str, Any]) -> str:
        shown = self.classes[1] if self.is_binary else result["predicted"]
        return f"Labelled {result['label']}, predicted {result['predicted']}; p({shown}) = {result[f'p_{shown}']:.2f}"

    def independent_tests(self, first: Results, second: Results) -> Mapping[str, float]:
        truth, column = first["label"] == self.classes[1], f"score_{self.classes[1]}"
        if not self.is_binary or min(truth.sum(), (~truth).sum()) < 2:
            return {}
        return {"p_delong": delong_p(truth, first[column], second[column])}
