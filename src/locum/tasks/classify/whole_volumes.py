"""Prepares volumes as the paper pre-trains on them: uncropped, at one spacing in mm, and larger than the grid."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from locum.cohort.cache import SCANS, Arrays
from locum.cohort.table import LeftOut, Row
from locum.images.geometry import full_region
from locum.preprocessing.fingerprint import CaseFingerprint
from locum.preprocessing.loading import Columns, LoadedCase, load_as_planned
from locum.preprocessing.plan import Preprocessing
from locum.preprocessing.resampling import preprocess
from locum.tasks.classify.data import PRETRAINING
from locum.tasks.contract import Dataset

AnyDataset = TypeVar("AnyDataset", bound=Dataset)


def whole_volume(case: LoadedCase, plan: Preprocessing, spacing: float) -> np.ndarray:
    """Give a case as channels × slices × rows × columns, in voxels of `spacing` mm and without CLAHE."""
    shape = tuple(np.rint(full_region(case.lead).extent / spacing).clip(1).astype(int).tolist())
    inputs = {column: each.replace(clahe=False) for column, each in plan.inputs.items()}
    return preprocess(
        case, plan.replace(inputs=inputs, grid=plan.grid.replace(box=None, shape=shape, min_pixel=spacing))
    )[0]


def whole_volume_arrays(row: Row, columns: Columns, plan: Preprocessing, spacing: float) -> Arrays:
    """Give what the cache holds of a volume that training takes random crops from."""
    return {SCANS: whole_volume(load_as_planned(row, Columns(columns.scans), plan), plan, spacing)}


def without_small_volumes(
    data: AnyDataset, volumes: Mapping[Row, CaseFingerprint], title: str, plan: Preprocessing, spacing: float
) -> AnyDataset:
    """Leave out of pre-training any of the `volumes` that is no larger than the grid along some axis.

    With a grid of 64³ at 1 mm, that is the paper's limit of 65 slices. `title` is the report's name for their table.
    """
    sizes = {row: np.rint(case.crop.scan.extent / spacing) for row, case in volumes.items()}
    small = dict.fromkeys(row for row, size in sizes.items() if (size <= plan.fixed_shape).any())
    left_out = [LeftOut(row, title, f"no larger than the grid at {spacing:g} mm") for row in small]
    cohorts = {**data.cohorts, PRETRAINING: [case for case in data.cohorts[PRETRAINING] if case.row not in small]}
    return replace(data, cohorts=cohorts, left_out=[*data.left_out, *left_out])
