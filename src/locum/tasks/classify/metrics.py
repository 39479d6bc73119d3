"""Turns logits into calibrated probabilities, predicted classes, metrics and curves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from locum.cohort.patients import Case
from locum.evidence.calibration import fit_calibration
from locum.evidence.classification import auc, average_precision, weighted_mean, youden_threshold
from locum.evidence.estimates import Results
from locum.evidence.intervals import PROPORTION, SCORE, MetricRange, auc_range, smallest_group
from locum.evidence.significance import delong_p
from locum.tasks.classify.config import ClassifyConfig, OperatingPoint
from locum.tasks.contract import Chart, Scorer

CALIBRATION_BINS = 5
METRICS = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier score",
}
ROC = Chart("ROC curve", "1 − specificity", "Sensitivity", "The diagonal is chance.", diagonal=True)
CALIBRATION = Chart(
    "Calibration",
    "Predicted probability",
    "Observed share",
    "Each point is a fifth of the predictions. On the diagonal, a probability means what it says.",
    diagonal=True,
    markers=True,
)


def combine(outputs: np.ndarray, point: OperatingPoint | None) -> np.ndarray:
    """Give logits (cases × classes), from outputs that may hold them in parts (cases × parts × classes)."""
    return outputs if outputs.ndim == 2 else np.array(point.part_weights if point else (1, 1)) @ outputs


def calibrate(outputs: np.ndarray, point: OperatingPoint) -> tuple[np.ndarray, np.ndarray]:
    """Give the calibrated probabilities (cases × classes), and each case's predicted class."""
    probabilities = softmax(point.scale * combine(outputs.astype(float), point) + point.bias, axis=1)
    if point.threshold is None:
        return probabilities, (probabilities / (point.priors or 1)).argmax(axis=1)
    return probabilities, (probabilities[:, 1] >= point.threshold).astype(int)


def _ranges(classes: int | None = None, positive: str | None = None) -> dict[str, MetricRange]:
    """Give the ranges of the metrics of two classes, of one class against the rest, or of the mean over `classes`."""

    def labels(results: Results) -> np.ndarray:
        return results["label"] == positive if positive else results["label"]

    ranking = auc_range(labels)
    ranges = {"auc": ranking, "average_precision": replace(ranking, reach=1), "brier": SCORE}
    if not classes:
        return ranges | {"sensitivity": PROPORTION, "specificity": PROPORTION}
    # A patient of the rarest class weighs most in a mean over the classes.
    recall = replace(PROPORTION, count=lambda results, patients: classes * smallest_group(labels(results), patients))
    return ranges | {"sensitivity": recall, "specificity": PROPORTION}


class ClassifyScorer(Scorer):
    """Scores a classifier. AUC and average precision rank its scores before calibration."""

    output_type = np.ndarray

    def __init__(self, config: ClassifyConfig, cases: Sequence[Case]) -> None:
        self.classes = classes = config.classes
        self.is_binary = len(classes) == 2
        self._positives = self.classes[1:] if self.is_binary else self.classes
        self.metric_names = METRICS | {
            f"{metric}_{name}": f"{title}, {name}"
            for name in ([] if self.is_binary else classes)
            for metric, title in METRICS.items()
        }
        self.by_class = {name: {each: f"{each}_{name}" for each in METRICS} for name in classes if not self.is_binary}
        self.metric_ranges = _ranges(None if self.is_binary else len(classes)) | {
            key: _ranges(positive=name)[metric] for name, keys in self.by_class.items() for metric, key in keys.items()
        }
        self._balanced = config.balanced
        self._attenuations = config.network.attenuations if config.network.peaks else ()
        self.metric_notes = (
            f"The positive class is '{classes[1]}'."
            if self.is_binary
            else "Each class is scored against the rest, and a metric that names none is their mean. The predicted"
            " class is the likeliest if all were equally common."
        ) + " The Brier score is the mean squared error of the probabilities: lower is better."

    def fit(self, cases: Sequence[Case], outputs: Sequence[Any] | None) -> OperatingPoint:
        labels = np.array([case.label for case in cases])
        counts = np.bincount(labels, minlength=len(self.classes)).clip(min=1)
        shares = counts / counts.sum()
        if outputs is None:
            # If training drew the classes equally often, the cohort's own proportions have to be put back.
            point = OperatingPoint(scale=1, bias=(np.log(shares) * self._balanced).tolist(), threshold=shares[1])
        else:
            point = self._fit_probabilities(parts := np.array(outputs, float), labels)
            if self.is_binary:
                point = point.replace(threshold=youden_threshold(labels == 1, calibrate(parts, point)[0][:, 1]))
        # The likeliest class would never be a rare one.
        return point if self.is_binary else point.replace(threshold=None, priors=tuple(shares.tolist()))

    def _fit_probabilities(self, outputs: np.ndarray, labels: np.ndarray) -> OperatingPoint:
        """Calibrate, and attenuate the mean's or the peaks' logits if Akaike's criterion favours that."""
        fits = []
        for weights in [(1.0, 1.0), *(pair for low in self._attenuations for pair in ((1.0, low), (low, 1.0)))]:
            point = OperatingPoint(scale=1, bias=(), part_weights=weights)
            scale, bias = fit_calibration(logits := combine(outputs, point), labels)
            loss = -log_softmax(scale * logits + bias, axis=1)[np.arange(len(labels)), labels].sum()
            fits.append((loss + (min(weights) < 1), point.replace(scale=scale, bias=tuple(bias.tolist()))))
        return min(fits, key=lambda fit: fit[0])[1]

    def results(self, cases: Sequence[Case], outputs: Sequence[Any], operating_point: OperatingPoint) -> Results:
        logits, names = combine(np.array(outputs, float), operating_point), np.array(self.classes)
        probabilities, predicted = calibrate(logits, operating_point)
        scores = softmax(logits, axis=1)
        return {
            "label": names[np.array([case.label for case in cases])],
            "predicted": names[predicted],
            **{f"p_{name}": probabilities[:, number] for number, name in enumerate(self.classes)},
            **{f"score_{name}": scores[:, number] for number, name in enumerate(self.classes)},
        }

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        figures = dict[str, np.ndarray]()
        for name in self._positives:
            truth, called, score = results["label"] == name, results["predicted"] == name, results[f"score_{name}"]
            figures |= {
                f"auc_{name}": auc(truth, score, weights),
                f"average_precision_{name}": average_precision(truth, score, weights),
                f"sensitivity_{name}": weighted_mean(called, weights * truth),
                f"specificity_{name}": weighted_mean(~called, weights * ~truth),
                f"brier_{name}": weighted_mean((results[f"p_{name}"] - truth) ** 2, weights),
            }
        for metric in METRICS:
            figures[metric] = np.mean([figures[f"{metric}_{name}"] for name in self._positives], axis=0)
        return {metric: figures[metric] for metric in self.metric_names}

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

    def predicted_classes(self, results: Results) -> tuple[Sequence[str], np.ndarray, np.ndarray]:
        truth, predicted = ((results[name][:, None] == self.classes).argmax(axis=1) for name in ("label", "predicted"))
        return self.classes, truth, predicted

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
