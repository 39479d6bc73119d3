"""Finds a teacher's sequence that shows lesions as a student's does, and so is a second view to learn from."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.cohort.preparation import Preparation
from locum.tasks.segment.labels import UNKNOWN

STAND_IN_CHANCE = 0.35
LEAST_LIKENESS = 0.65  # A sequence that shows the lesion otherwise teaches the student to look for the wrong thing.
SURROUNDINGS = 4  # Pixels.
CASES_COMPARED = 30


def find_stand_ins(
    own: Sequence[str],
    theirs: Sequence[str],
    cases: Sequence[Case],
    preparation: Preparation,
    scans: Cache,
    masks: Cache,
) -> dict[str, str]:
    """For each of the student's grey columns, the teacher's that correlates best with it in and around lesions."""
    grey = [each for each in preparation.inputs if each.channels == 1]
    ours, known = preparation.only(own).inputs, preparation.only(theirs).inputs
    stand_ins = {}
    for one in (each for each in grey if each in ours):
        others = [each.column for each in grey if each in known and each not in ours and each.is_ct == one.is_ct]
        likeness = {other: _likeness((one.column, other), cases, preparation, scans, masks) for other in others}
        if likeness and max(likeness.values()) >= LEAST_LIKENESS:
            stand_ins[one.column] = max(likeness, key=likeness.__getitem__)
    return stand_ins


def _likeness(
    pair: Sequence[str], cases: Sequence[Case], preparation: Preparation, scans: Cache, masks: Cache
) -> float:
    correlations = []
    for case in [case for case in cases if all(case.row[column] for column in pair)][:CASES_COMPARED]:
        lesion = (masks[case] > 0) & (masks[case] != UNKNOWN)
        near = ndimage.maximum_filter(lesion, 2 * SURROUNDINGS + 1, axes=(1, 2))
        values = np.array([scans[case][channel][near] for channel in preparation.channels_of(pair)], float)
        if near.any() and values.std(axis=1).all():
            correlations.append(np.corrcoef(values)[0, 1])
    return float(np.median(correlations)) if correlations else 0.0
