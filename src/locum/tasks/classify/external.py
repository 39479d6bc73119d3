"""Scores another tool's table of scores. Its calibration and threshold are cross-fitted, as an arm's are."""

from collections.abc import Sequence

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import Table, normalised_name, parse_number, read_table
from locum.errors import InputError, Problems, error_location, quoted_list
from locum.evidence.estimates import Results
from locum.progress import Progress
from locum.tasks.classify.config import ClassifyConfig
from locum.tasks.classify.metrics import ClassifyScorer
from locum.tasks.contract import ExternalPredictions

SCORE_COLUMNS = ("score", "probability", "p")


def score_table(config: ClassifyConfig, given: ExternalPredictions, progress: Progress) -> list[Results]:
    """Give the results of a table with a row for each case, in each repeat."""
    config, problems = config.for_table(given.path, given.options), Problems()
    table = read_table(given.path, problems, needs_patients=False)
    rows, columns = {row.case: row for row in table.rows}, _score_columns(table, config.classes)
    if lacking := [case for case in given.cases if case not in rows]:
        raise InputError(*problems.found, f"{given.path} has no row for {quoted_list(lacking)}. Add them.")
    scores = np.zeros((len(given.cases), len(columns)))
    for (index, at), _ in np.ndenumerate(scores):
        row = rows[given.cases[index]]
        with problems.collecting(), error_location(row.place(columns[at])):
            scores[index, at] = parse_number(row[columns[at]])
    problems.raise_any()

    logits, labels = _logits(scores), [config.classes.index(name) for name in given.baseline.repeats[0]["label"]]
    cases = np.array([Case(rows[case], {}, label=at) for case, at in zip(given.cases, labels, strict=True)])
    scorer, repeats = ClassifyScorer(config, cases.tolist()), list[Results]()
    for fold in given.baseline.folds:
        points = {at: scorer.fit(cases[fold != at].tolist(), list(logits[fold != at])) for at in set(fold)}
        each = [scorer.results([case], [own], points[at]) for case, own, at in zip(cases, logits, fold, strict=True)]
        repeats.append({name: np.concatenate([results[name] for results in each]) for name in each[0]})
    return repeats


def _score_columns(table: Table, classes: Sequence[str]) -> list[str]:
    """Find a column for each class or, with two classes, one for the positive class."""
    own = [normalised_name(f"p_{name}") for name in classes]
    if all(map(table.has, own)):
        return own
    if len(classes) == 2 and len(found := [name for name in (own[1], *SCORE_COLUMNS) if table.has(name)]) == 1:
        return found
    single = f", or one column 'score' that is higher for '{classes[1]}'" if len(classes) == 2 else ""
    raise InputError(f"{table.path} needs the columns {quoted_list(own)}{single}. Rename its columns.")


def _logits(scores: np.ndarray) -> np.ndarray:
    """Convert probabilities, or scores on any other scale, to logits of cases × classes."""
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    if not are_probabilities:
        scores = (scores - scores.mean()) / (scores.std() or 1)
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores if are_probabilities else 0 * scores, scores])
    return np.log(scores.clip(1e-12)) if are_probabilities else scores
