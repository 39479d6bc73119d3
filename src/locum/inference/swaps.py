"""Finds a case whose scans are in one another's columns, or that has one image in two columns.

For each pair of columns, a linear discriminant is fitted to the difference between the two scans' appearances. A swap
negates that difference, so no swapped case is needed for training, and what a patient's two scans share cancels.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import ndtri

from locum.cohort.patients import Case
from locum.cohort.table import Row, normalised_name, normalised_value
from locum.images.signature import stats_and_digests
from locum.images.stats import APPEARANCE_SIZE, ImageStats
from locum.preprocessing.plan import OodMargins

Appearances = Mapping[str, np.ndarray]  # By normalised column name.


class Discriminant(BaseModel):
    """Scores right cases near 1, and swapped ones near -1."""

    weights: list[float] = Field(min_length=APPEARANCE_SIZE, max_length=APPEARANCE_SIZE)
    threshold: float

    @classmethod
    def fit(cls, differences: np.ndarray, plan: OodMargins) -> "Discriminant | None":
        """Fit a ridge regression of 1 on cases × features. Give None if left-out cases do not score clearly above 0."""
        scale = np.sqrt(np.mean(differences**2, axis=0)) + plan.swap_noise
        scaled = differences / scale
        solver = np.linalg.solve(scaled.T @ scaled + plan.swap_ridge * np.eye(APPEARANCE_SIZE), scaled.T)
        weights, leverage = solver.sum(axis=1), np.einsum("ij,ji->i", scaled, solver)
        left_out = (scaled @ weights - leverage) / (1 - leverage)
        # The median and its deviation are used, since a few training rows may be swapped themselves.
        median = np.median(left_out)
        deviation = np.median(np.abs(left_out - median)) / ndtri(0.75)
        if median <= max(plan.swap_margin, plan.swap_evidence * deviation / np.sqrt(len(left_out))):
            return None
        threshold = min(-plan.swap_margin, median - plan.swap_deviations * deviation)
        return cls(weights=_rounded(weights / scale), threshold=round(threshold, 2))

    def rejects(self, difference: np.ndarray) -> bool:
        return bool(difference @ self.weights < self.threshold)


class ColumnPair(BaseModel):
    """How two columns' scans differ. The numbers are rounded summaries of the whole cohort."""

    columns: tuple[str, str]
    together: Discriminant
    alone: Discriminant | None  # For a case with only one of the two. That scan is compared with `midpoint`.
    midpoint: list[float] = Field(min_length=APPEARANCE_SIZE, max_length=APPEARANCE_SIZE)

    def warnings(self, scans: Appearances) -> Iterator[str]:
        first, second = self.columns
        if first in scans and second in scans:
            if self.together.rejects(scans[first] - scans[second]):
                yield f"'{first}' and '{second}' look swapped. Check that each file is in its own column."
            return
        for given, absent, sign in ((first, second, 1), (second, first, -1)):
            if given in scans and self.alone and self.alone.rejects(sign * (scans[given] - self.midpoint)):
                yield f"'{given}' looks like a scan for '{absent}'. Check that the file is in its own column."


def fit_column_pairs(cases: Sequence[Case], plan: OodMargins) -> list[ColumnPair]:
    """Learn to tell each two columns apart. Pairs that cannot be told apart are left out."""
    signatures = [{normalised_name(column): each for column, each in case.signatures.items()} for case in cases]
    pairs = []
    for first, second in combinations(dict.fromkeys(column for each in signatures for column in each), 2):
        # Each patient and each image counts once, or a left-out case would be scored by its own repeat.
        by_patient = {
            normalised_value(case.patient): (each[first], each[second])
            for case, each in zip(cases, signatures, strict=True)
            if first in each and second in each and each[first].digest != each[second].digest
        }
        found = {one.digest: (one.stats.appearance, other.stats.appearance) for one, other in by_patient.values()}
        if len(found) < plan.swap_min_patients:
            continue
        ones, others = np.array(list(found.values())).swapaxes(0, 1)
        if together := Discriminant.fit(ones - others, plan):
            midpoint = _rounded((ones + others).mean(axis=0) / 2)
            alone = Discriminant.fit(np.vstack([ones - midpoint, midpoint - others]), plan)
            pairs.append(ColumnPair(columns=(first, second), together=together, alone=alone, midpoint=midpoint))
    return pairs


def swap_warnings(
    stats: Mapping[str, ImageStats], digests: Mapping[str, str], pairs: Collection[ColumnPair]
) -> list[str]:
    """Give a sentence for each two of a case's columns that hold the same pixels, or that look swapped."""
    found = [
        f"'{one}' and '{other}' hold the same image. Give each column its own scan."
        for one, other in combinations(digests, 2)
        if digests[one] == digests[other]
    ]
    scans = {normalised_name(column): np.array(each.appearance) for column, each in stats.items()}
    return found or [warning for pair in pairs for warning in pair.warnings(scans)]


def swapped_rows(cases: Sequence[Case], plan: OodMargins) -> Iterator[tuple[Row, str]]:
    """Find such rows in a training table, with their warnings. Each is judged by what other patients' rows teach."""
    patients = dict.fromkeys(normalised_value(case.patient) for case in cases)
    fold_of = {patient: number % plan.swap_folds for number, patient in enumerate(patients)}
    folds = {case: fold_of[normalised_value(case.patient)] for case in cases}
    pairs = {
        fold: fit_column_pairs([case for case in cases if folds[case] != fold], plan) for fold in set(folds.values())
    }
    for case in cases:
        for warning in swap_warnings(*stats_and_digests(case.signatures), pairs[folds[case]]):
            yield case.row, warning


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.3g}") for value in values]
