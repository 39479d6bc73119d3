"""A test for shortcuts: whether the label can be predicted from features unrelated to the anatomy."""

from collections.abc import Mapping

import numpy as np

from locum.evidence.classification import auc
from locum.evidence.estimates import Figures, Outcomes, Results, estimate
from locum.evidence.intervals import auc_range

FOLDS = 5


def shortcut_aucs(features: Mapping[str, np.ndarray], labels: np.ndarray, patients: np.ndarray) -> dict[str, Figures]:
    """Return the AUC of logistic regression on each group of features (cases × values), and on all groups together.

    It is cross-validated by patient. The result is empty if a class has too few patients for that.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classes = np.unique(labels)
    if len(classes) < 2 or min(len(set(patients[labels == each])) for each in classes) < FOLDS:
        return {}
    splits = list(StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(labels, labels, patients))
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))

    def mean_auc(results: Results, weights: np.ndarray) -> dict[str, np.ndarray]:
        by_class = [auc(labels == each, results["scores"][:, index], weights) for index, each in enumerate(classes)]
        return {"auc": np.mean(by_class, axis=0)}

    varying = {name: values for name, values in features.items() if np.ptp(values, axis=0).max() > 1e-6}
    if len(varying) > 1:
        *others, last = varying
        varying[f"{', '.join(others)} and {last} together"] = np.hstack(list(varying.values()))
    aucs = {}
    for name, values in varying.items():
        scores = cross_val_predict(model, values.round(4), labels, cv=splits, method="predict_proba")
        outcomes = Outcomes(patients, [{"scores": scores}], [np.zeros(len(labels))])
        aucs[name] = estimate(outcomes, mean_auc, {"auc": auc_range(lambda results: labels)})["auc"]
    return aucs
