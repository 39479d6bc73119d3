"""From logits to calibrated probabilities, decisions, metrics and curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from locum.cohort.patients import Case
from locum.evidence.calibration import fit_calibration
from locum.evidence.classification import auc, average_precision, weighted_mean, youden_threshold
from locum.evidence.estimates import Results
from locum.evidence.significance import delong_p
from locum.tasks.classify.description import Decision
from locum.tasks.contract import Chart, Json, Scorer

CALIBRATION_BINS = 5
ROC = Chart(
    "ROC curve", "1 − specificity", "Sensitivity", "Every threshold's trade-off. The diagonal is chance.", diagonal=True
)
CALIBRATION = Chart(
    "Calibration",
    "Predicted probability",
    "Observed share",
    "Each point is a fifth of the predictions. On the diagonal, a probability means what it says.",
    diagonal=True,
    markers=True,
)


def decide(logits: np.ndarray, decision: Decision) -> tuple[np.ndarray, np.ndarray]:
    """Each case's calibrated probabilities, and its predicted class."""
    probabilities = softmax(decision.scale * logits.astype(float) + decision.bias, axis=1)
    if decision.threshold is None:
        return probabilities, probabilities.argmax(axis=1)
    return probabilities, (probabilities[:, 1] >= decision.threshold).astype(int)


class ClassifyScorer(Scorer):
    """AUC and average precision rank the networks' own scores, so that no fitted step can affect them."""

    strata_are_labels = True

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = self.strata = list(classes)
        self.is_binary = len(classes) == 2
        self._asked = self.classes[1:] if self.is_binary else self.classes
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

    def fit(self, cases: Sequence[Case], outputs: Sequence[Any] | None) -> Json:
        labels = np.array([case.stratum for case in cases])
        if outputs is None:
            # Training draws the classes equally often, so the cohort's own proportions have to be put back.
            shares = np.bincount(labels) / len(labels)
            threshold = shares[1] if self.is_binary else None
            return Decision(scale=1, bias=np.log(shares).tolist(), threshold=threshold).model_dump()
        logits = np.array(outputs, float)
        scale, bias = fit_calibration(logits, labels)
        decision = Decision(scale=scale, bias=bias.tolist(), threshold=None)
        if self.is_binary:
            decision.threshold = youden_threshold(labels == 1, decide(logits, decision)[0][:, 1])
        return decision.model_dump()

    def results(self, cases: Sequence[Case], outputs: Sequence[Any], decision: Json) -> Results:
        logits, names = np.array(outputs, float), np.array(self.classes)
        probabilities, predicted = decide(logits, Decision(**decision))
        scores = softmax(logits, axis=1)
        return {
            "label": names[np.array([case.stratum for case in cases])],
            "predicted": names[predicted],
            **{f"p_{name}": probabilities[:, number] for number, name in enumerate(self.classes)},
            **{f"score_{name}": scores[:, number] for number, name in enumerate(self.classes)},
        }

    def metrics(self, results: Results, weights: np.ndarray) -> Mapping[str, np.ndarray]:
        by_class = []
        for name in self._asked:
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
        """With more than two classes, the questions 'is it this class?' are pooled."""
        from sklearn.calibration import calibration_curve
        from sklearn.metrics import roc_curve

        truth = np.concatenate([results["label"] == name for name in self._asked])
        if truth.all() or not truth.any():
            return {}
        score, probability = (
            np.concatenate([results[f"{of}_{name}"] for name in self._asked]) for of in ("score", "p")
        )
        observed, predicted = calibration_curve(truth, probability, n_bins=CALIBRATION_BINS, strategy="quantile")
        return {ROC: roc_curve(truth, score)[:2], CALIBRATION: (predicted, observed)}

    def errors(self, results: Results) -> np.ndarray:
        """Mistakes first, and among them the most confident."""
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
