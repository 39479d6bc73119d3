"""Sorts the photographs and test pairs of a match study into cohorts, and preprocesses the photographs for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.morphology import skeletonize

from locum.cohort.cache import SCANS, Arrays
from locum.cohort.patients import Case, Stratum
from locum.cohort.scans import read_rows
from locum.cohort.table import LeftOut, Row, normalised_value, read_table, rows_with_cells
from locum.errors import Problems, error_location
from locum.images.signature import signatures
from locum.preprocessing.fingerprint import CaseFingerprint, Fingerprint
from locum.preprocessing.loading import Columns, LoadedCase, load_case
from locum.progress import Progress
from locum.tasks.contract import Dataset, SavedModel
from locum.tasks.match import pairs
from locum.tasks.match.config import Junctions, MatchSettings, Preprocessing
from locum.tasks.match.retina import Retina, resize
from locum.tasks.match.transform import apply_affine

# The cohorts, by the names that the report gives them. Arms are scored on one of the two kinds of pairs.
LABELLED, UNLABELLED = TRAINING = "labelled", "unlabelled"
TEST_PAIRS, SYNTHETIC_PAIRS = "test pairs", "synthetic pairs"
NEIGHBOURS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))  # In order around a pixel.
SYNTHETIC_NOTICE = (
    "The pairs are synthetic: each is a photograph left out of training and a known warp of it. Real visits differ"
    " more, so test on real --pairs."
)
MatchColumns = tuple[str, str | None, str | None]  # Those of the photographs, the point files and the vessel masks.


@dataclass(frozen=True, kw_only=True)
class MatchData(Dataset):
    columns: MatchColumns
    saved_teacher: SavedModel | None


def read_data(settings: MatchSettings, teacher: SavedModel | None, problems: Problems, progress: Progress) -> MatchData:
    """Read and check the photographs, their keypoints and any test pairs. With none, synthetic pairs are scored."""
    table, [image] = read_table(settings.table, problems), settings.inputs
    named = [column for column in (settings.keypoints, settings.vessels) if column]
    columns = (image, settings.keypoints, settings.vessels) if named else (image, "keypoints", "vessels")
    if missing := table.missing([image, *named, *([] if settings.pairs else settings.subgroups)]):
        problems.add(*missing)
        problems.raise_any()

    def measure(row: Row) -> tuple[CaseFingerprint, int]:
        case, points = _load(row, *columns)
        return CaseFingerprint.of(case), len(points)

    rows, left_out = rows_with_cells(table.rows, [image], "the cases")
    measured = read_rows("the cases", rows, measure, problems, progress)
    fingerprint = Fingerprint({row: each for row, (each, _) in measured.items()})
    cases = [Case(row, each.signatures, has_reference=False) for row, each in fingerprint.cases.items()]
    labelled = {row for row, (each, points) in measured.items() if points or each.labels}
    cohorts = {LABELLED: [case for case in cases if case.row in labelled]}
    cohorts[UNLABELLED] = [case for case in cases if case.row not in labelled]
    if not labelled and not problems.found:
        problems.add(f"No case in {table.path} has keypoints. Name a column with --keypoints or --vessels.")

    notes = fingerprint.notes()
    if settings.pairs:
        cohorts[TEST_PAIRS], lacking = _read_pairs(settings.pairs, settings.subgroups, problems, progress)
        left_out += lacking
        if not any(case.id_source for case in cohorts[TEST_PAIRS]):
            notes.append("With no patient ids, pairs count as one patient only if they share a photograph.")
    else:
        in_turn = zip(cases, cycle(enumerate(pairs.SYNTHETIC)), strict=False)
        cohorts[SYNTHETIC_PAIRS] = [replace(case, stratum=Stratum(*each), has_reference=True) for case, each in in_turn]
    problems.raise_any()
    return MatchData(
        cohorts=cohorts,
        fingerprint=fingerprint,
        left_out=left_out,
        notes=notes,
        mask_columns=[columns[2]],
        file_columns=[columns[1], pairs.POINTS],
        text_columns=["scale"],
        has_test_set=bool(settings.pairs),
        notice="" if settings.pairs or settings.folds == 1 else SYNTHETIC_NOTICE,
        columns=columns,
        saved_teacher=teacher,
    )


def _read_pairs(
    path: Path, subgroups: Sequence[str], problems: Problems, progress: Progress
) -> tuple[list[Case], list[LeftOut]]:
    table, columns = read_table(path, problems), [*pairs.PHOTOGRAPHS, pairs.POINTS]
    rows, left_out = rows_with_cells(table.rows, columns, "the pairs")
    problems.add(*(table.missing([*columns, *subgroups]) or ([] if rows else [table.no_row_with(columns)])))
    found = read_rows("the pairs", rows, lambda row: signatures(pairs.read_pair(row).scans), problems, progress)
    cases = [Case(row, each, pairs.category_of(row)) for row, each in found.items()]
    with problems.collecting():
        strata = {key: Stratum(rank, name) for rank, (key, name) in enumerate(pairs.categories(cases).items())}
        cases = [replace(case, stratum=strata[normalised_value(case.stratum.name)]) for case in cases]
    return cases, left_out


def _load(row: Row, image: str, keypoints: str | None, vessels: str | None) -> tuple[LoadedCase, np.ndarray]:
    """Read a photograph and the points of its point file. Only if it has no such file is its vessel mask read."""
    column = keypoints if keypoints and row[keypoints] else None
    case = load_case(row, Columns((image,), None if column else vessels))
    pairs.require_photographs(row, case.scans)
    with error_location(row.place(column)):
        return case, pairs.read_points(row.path(column), "", case.lead.shape[1:]) if column else np.empty((0, 2))


def training_arrays(row: Row, columns: MatchColumns, preprocessing: Preprocessing, plan: Junctions) -> Arrays:
    """Give what the cache holds of a photograph: the networks' input, and any keypoints in its pixels."""
    case, points = _load(row, *columns)
    retina = Retina.of(case.lead.array, preprocessing)
    if case.mask:  # Junctions are found at the working size, so that they do not depend on the mask's own.
        shares, scaling = resize((case.mask.array > 0).astype(np.float32), scale := retina.affine[0, 0])
        points = apply_affine(junctions(shares > (plan.threshold if scale < 1 else 0.5), plan), np.linalg.inv(scaling))
    return {SCANS: retina.network_input(), "keypoints": apply_affine(points, retina.affine)}


def junctions(vessels: np.ndarray, plan: Junctions) -> np.ndarray:
    """Find the points (count × (x, y)) where the skeleton of a boolean vessel mask forks or crosses."""

    def branches() -> np.ndarray:
        around = np.array([np.roll(skeleton, step, (0, 1)) for step in NEIGHBOURS])
        return (around & ~np.roll(around, 1, axis=0)).sum(axis=0)

    skeleton = np.pad(skeletonize(vessels), 1)
    for _ in range(plan.max_spur):
        skeleton &= branches() > 1
    forks = skeleton & (branches() > 2)
    groups, count = ndimage.label(ndimage.binary_dilation(forks, iterations=plan.merge_radius))
    return np.reshape(ndimage.center_of_mass(forks, groups, range(1, count + 1)), (-1, 2))[:, ::-1] - 1
