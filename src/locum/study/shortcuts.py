"""A check, with a written summary, of whether the label can be predicted without looking at the anatomy."""

from collections.abc import Mapping, Sequence

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import normalised_value
from locum.evidence.shortcuts import shortcut_aucs
from locum.tasks.contract import Json

SITE = "site"


def find_shortcuts(cases: Sequence[Case], patients: Mapping[Case, int]) -> Json:
    """Predict each case's label (its stratum) from spacing, size, intensity and site, in the columns that all have."""
    columns = [column for column in cases[0].signatures if all(column in case.signatures for case in cases)]
    stats = [[case.signatures[column].stats for column in columns] for case in cases]
    features = {
        "spacing": np.log([[each.spacing or (1, 1, 1) for each in row] for row in stats]),
        "size": np.log([[each.shape for each in row] for row in stats]),
        "mean intensity": np.arcsinh([[each.mean for each in row] for row in stats]),
    }
    sites = np.array([normalised_value(case.row[SITE]) for case in cases])
    features = {name: values.reshape(len(cases), -1) for name, values in features.items() if columns}
    features[SITE] = (sites[:, None] == np.unique(sites)).astype(float)
    labels, people = np.array([case.label for case in cases]), np.array([patients[case] for case in cases])
    aucs = shortcut_aucs(features, labels, people)
    found = {name: each for name, each in aucs.items() if each["value"] is not None and each["low"] > 0.5}
    return {"found": bool(found), "summary": _summary(aucs, found), "auc": aucs}


def _summary(aucs: Mapping[str, Json], found: Mapping[str, Json]) -> str:
    if not aucs:
        return "No shortcut could be sought: a class has too few patients, or the scans do not differ in such ways."
    if not found:
        return f"No shortcut was found: the label could not be guessed from {list(aucs)[-1]}."
    ways = "; ".join(
        f"{name} (AUC {each['value']:.2f}, 95% interval {each['low']:.2f} to {each['high']:.2f})"
        for name, each in found.items()
    )
    return (
        f"The label can be guessed without looking at the anatomy, from {ways}. A model may learn this shortcut, and"
        " then fail at another hospital."
    )
