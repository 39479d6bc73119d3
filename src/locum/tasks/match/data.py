"""Reads and checks the photographs, their keypoints and the pairs to test on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.scans import survey_rows
from locum.cohort.table import LeftOut, Row, read_table, rows_with_cells
from locum.errors import Problems, error_location
from locum.images.masks import read_mask
from locum.images.signature import signatures
from locum.progress import Progress
from locum.tasks.contract import Cohorts
from locum.tasks.match.pairs import PHOTOGRAPHS, POINTS, read_pair
from locum.tasks.match.points import junctions, read_points
from locum.tasks.match.preparation import Retina, read_photographs, resized
from locum.tasks.match.scoring import MatchScorer
from locum.tasks.match.settings import MatchSettings
from locum.tasks.match.synthetic import KINDS
from locum.tasks.match.transform import moved

LABELLED, UNLABELLED, PAIRS, WARPS = "labelled", "unlabelled", "test pairs", "synthetic pairs"
VESSEL_SHARE = 0.3  # Of a working pixel, which keeps thin vessels whole.
SYNTHETIC = (
    "The pairs are synthetic: each is a photograph left out of training and a known warp of it. Real visits differ"
    " more, so test on real --pairs."
)


@dataclass(frozen=True)
class Data:
    cohorts: Cohorts
    scored: str
    scorer: MatchScorer
    keypoints: dict[Case, np.ndarray]  # In the working image's pixels.
    left_out: list[LeftOut]
    notes: list[str]
    has_gpu: bool


def read_data(settings: MatchSettings, side: int, problems: Problems, progress: Progress) -> Data:
    table, [image] = read_table(settings.table, problems), settings.inputs
    named = [column for column in (settings.keypoints, settings.vessels) if column]
    files, masks = (settings.keypoints or "", settings.vessels or "") if named else ("keypoints", "vessels")
    if missing := table.missing([image, *named, *([] if settings.pairs else settings.subgroups)]):
        problems.add(*missing)
        problems.raise_any()

    def look(row: Row) -> tuple[Case, np.ndarray | None]:
        scans = read_photographs(row, [image])
        case, scan, column = Case(row, signatures(scans), None), scans[image], files if row[files] else masks
        if not (column and row[column]):
            return case, None
        affine = Retina.of(scan.array, side).affine
        with error_location(row.place(column)):
            if column == files:
                return case, moved(read_points(row.path(column), "", scan.shape[1:]), affine)
            vessels = read_mask(row.path(column), scan).array > 0
        return case, moved(_junctions_at(vessels, affine[0, 0]), affine)

    rows, left_out = rows_with_cells(table.rows, [image], "the cases")
    found = dict(survey_rows("Reading the cases", rows, look, problems, progress).values())
    keypoints = {case: points for case, points in found.items() if points is not None and len(points)}
    cohorts: dict[str, Sequence[Case]] = {LABELLED: list(keypoints)}
    cohorts[UNLABELLED] = [case for case in found if case not in keypoints]
    if not keypoints and not problems.found:
        problems.add(f"No case in {table.path} has keypoints. Name a column with --keypoints or --vessels.")

    notes = [] if table.has("patient") else ["With no patient ids, each photograph counts as a patient of its own."]
    if settings.pairs:
        scorer = MatchScorer()
        cohorts[PAIRS] = _read_pairs(settings, scorer, left_out, notes, problems, progress)
    else:
        scorer = MatchScorer(KINDS)
        cohorts[WARPS] = [replace(case, stratum=number % len(KINDS)) for number, case in enumerate(found)]
    problems.raise_any()
    has_gpu = settings.plan_for == "gpu"
    return Data(cohorts, PAIRS if settings.pairs else WARPS, scorer, keypoints, left_out, notes, has_gpu)


def _junctions_at(vessels: np.ndarray, zoom: float) -> np.ndarray:
    """Found at the working size, so that a mask gives the same ones whatever its own size."""
    shares, scaling = resized(vessels.astype(np.float32), zoom)
    return moved(junctions(shares > (VESSEL_SHARE if zoom < 1 else 0.5)), np.linalg.inv(scaling))


def _read_pairs(
    settings: MatchSettings,
    scorer: MatchScorer,
    left_out: list[LeftOut],
    notes: list[str],
    problems: Problems,
    progress: Progress,
) -> list[Case]:
    assert settings.pairs
    table, columns = read_table(settings.pairs, problems), [*PHOTOGRAPHS, POINTS]
    if missing := table.missing([*columns, *settings.subgroups]):
        problems.add(*missing)
        return []
    rows, lacking = rows_with_cells(table.rows, columns, "the pairs")
    left_out += lacking
    if not rows:
        problems.add(table.no_row_with(columns))
    if not table.has("patient"):
        notes.append("With no patient ids, pairs count as one patient only if they share a photograph.")
    found = survey_rows("Reading the pairs", rows, lambda row: signatures(read_pair(row).scans), problems, progress)
    return [Case(row, scans, scorer.stratum(row)) for row, scans in found.items()]
