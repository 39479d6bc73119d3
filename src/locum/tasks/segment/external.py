"""Scores another tool's masks as it wrote them, with no threshold or post-processing."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from locum.cohort.output import file_stems
from locum.cohort.patients import Case
from locum.cohort.scans import read_rows
from locum.cohort.table import Row, normalised_name, read_table
from locum.errors import InputError, Problems, error_location, quoted_list
from locum.evidence.estimates import Results
from locum.images.masks import read_mask
from locum.images.reading import READERS
from locum.inference.config import OperatingPoint
from locum.inference.postprocessing import ProbabilityMap
from locum.preprocessing.labels import Labels, MaskContents
from locum.preprocessing.loading import Columns, load_case
from locum.preprocessing.resampling import Grid
from locum.progress import Progress
from locum.tasks.contract import ExternalPredictions
from locum.tasks.segment.config import SegmentConfig
from locum.tasks.segment.metrics import VOLUMES, Output, SegmentScorer

ENDINGS = (".seg.nrrd", *READERS, ".seg.dcm", ".dcm", "")  # In order of preference. The last is a folder's.


def score_masks(config: SegmentConfig, given: ExternalPredictions, progress: Progress) -> list[Results]:
    """Give the results of a folder of masks, which are the same in every repeat."""
    problems, own = Problems(), given.baseline.repeats[0]
    rows = {row.case: row for row in read_table(given.table, problems).rows}
    if gone := [case for case in given.cases if case not in rows]:
        raise InputError(f"{given.table} no longer has {quoted_list(gone)}. Give the table that the run had.")
    files = find_masks(given.path, given.cases)
    theirs = config.for_table(given.path, given.options).labels.replace(missing="absent", ignore=None, drawn_plane=None)
    config = config.replace(postprocessing=config.postprocessing.replace(relative_thresholds=()))
    scans = tuple(config.preprocessing.columns)
    columns = Columns(scans, config.mask, voxelwise=True, by_structure=True, ignore=config.labels.ignore)

    contents: list[MaskContents] = []

    def assess(row: Row) -> Output:
        case = load_case(row, columns, config.preprocessing.registration)
        with error_location(row.place(config.mask)):
            if not case.mask:
                raise InputError("the cell is empty. Give the table that the run had.")
            reference = config.labels.read(case.mask, grid := Grid.of(case.lead))
        with error_location(str(files[row.case])):
            predicted = theirs.read(mask := read_mask(files[row.case], case.lead), grid)
        contents.append(MaskContents.of(mask))
        certain = np.uint8(100) * (predicted.classes > 0)
        found = ProbabilityMap(certain, predicted.classes, certain, config.postprocessing, predicted.members)
        return Output.of(found, reference, case.lead, config)

    outputs = read_rows(f"the masks in {given.path}", [rows[case] for case in given.cases], assess, problems, progress)
    problems.raise_any()
    require_known_names(given.path, contents, theirs)
    cases = [Case(row, {}) for row in outputs]
    unchanged = OperatingPoint(threshold=50, rules=("all",) * len(config.labels.structures))
    results = SegmentScorer(config, cases).results(cases, list(outputs.values()), unchanged)
    if changed := np.flatnonzero(~np.isclose(results[VOLUMES[1]], own[VOLUMES[1]], equal_nan=True)).tolist():
        names = quoted_list(given.cases[index] for index in changed)
        raise InputError(f"The reference masks of {names} have changed since the run. Restore them, or train again.")
    return [{**results, "weight": own["weight"], "uncertainty": np.full(len(cases), np.nan)}] * len(
        given.baseline.repeats
    )


def require_known_names(folder: Path, masks: Sequence[MaskContents], labels: Labels) -> None:
    """Refuse masks that never name a structure but do name others, since a spelling would cost the tool its score."""
    named = [mask for mask in masks if mask.names is not None]
    lacking = [each.name for each in labels.structures if all(each.lacking(mask, "absent") for mask in named)]
    unplaced = (mask.members[value] for mask in named for value in set(mask.values) - set(labels.classes_in(mask)))
    if lacking and (others := sorted(frozenset[str]().union(*unplaced))):
        raise InputError(
            f"No mask in {folder} has {quoted_list(lacking)}, but they have {quoted_list(others)}. Give the structures"
            " the run's names. If the tool does not predict one, add it to a mask as an empty structure."
        )


def find_masks(folder: Path, cases: Sequence[str]) -> dict[str, Path]:
    """Find each case's mask by its name, in the folder or below it, as in nnU-Net's fold_0/validation."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one that has a mask for each case, such as CASE.nii.gz.")
    by_name, found, stems, problems = defaultdict(list), {}, file_stems(cases), Problems()
    for path in sorted(folder.rglob("*")):
        by_name[normalised_name(path.name)].append(path)
    for case in cases:
        names = (normalised_name(stem + ending) for stem in (case, stems[case]) for ending in ENDINGS)
        if paths := next(filter(None, map(by_name.get, names)), None):
            paths = [path for path in paths if path.name.startswith(case)] or paths
            found[case], *others = [path for path in paths if len(path.parts) == min(len(each.parts) for each in paths)]
            problems.add(*(f"Case {case} has two masks, {found[case]} and {other}. Remove one." for other in others))
    if lacking := [case for case in cases if case not in found]:
        problems.add(f"{folder} has no mask for {quoted_list(lacking)}. Name each after its case, as in CASE.nii.gz.")
    problems.raise_any()
    return found
