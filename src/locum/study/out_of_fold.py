"""Writes a run's held-out results, masks and folds, and reads the results back for `locum compare`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from locum.cohort.datasets import SPLITS_JSON
from locum.cohort.output import create_folder, file_stem, file_stems, read_versioned, write_csv, write_json
from locum.cohort.patients import Case
from locum.evidence.estimates import Outcomes, Results
from locum.files import write_bytes
from locum.images.reading import read_scan
from locum.images.writing import write_map
from locum.progress import Progress
from locum.report.pages import RUN_FORMAT
from locum.study.crossvalidation import Trained, fold_operating_point
from locum.study.figures import result_rows
from locum.study.study import Study
from locum.tasks.contract import Json
from locum.tasks.stages import Arm

MASKS, RESULTS = "out_of_fold", "out_of_fold.json"


@dataclass(frozen=True)
class StoredResults:
    """The results of a finished run's arms on its main cohort."""

    table: Path
    cases: list[str]
    arms: dict[str, Outcomes]


def write_results(study: Study, outcomes: Mapping[Arm, Outcomes]) -> None:
    """Write out_of_fold.csv and, if other tools can be compared with the run, its exact results and its folds."""
    out, cohort = study.settings.out, study.experiment.main_arm.cohort
    rows = [
        {"arm": arm.name, "repeat": repeat} | row
        for arm, scored in outcomes.items()
        for repeat, (results, fold) in enumerate(zip(scored.repeats, scored.folds, strict=True))
        for row in result_rows(study.cohorts[arm.cohort], {"fold": fold, **results})
    ]
    columns = ["case", "patient", "arm", "repeat", "fold"]
    write_csv(out / "out_of_fold.csv", rows, list(dict.fromkeys([*columns, *(rows[0] if rows else [])])))
    arms = {arm.name: each for arm, each in outcomes.items() if arm.cohort == cohort}
    if study.task.score_external and arms:
        cases, folds = [case.row.case for case in study.cohorts[cohort]], next(iter(arms.values())).folds[0]
        content = {"format": RUN_FORMAT, "table": str(study.settings.table.absolute()), "cases": cases}
        content |= {"arms": {name: vars(each) for name, each in arms.items()}}
        write_bytes(out / RESULTS, json.dumps(content, default=np.ndarray.tolist).encode())
        parts = [{"train": folds != fold, "val": folds == fold} for fold in np.unique(folds)]
        write_json(
            out / SPLITS_JSON, [{key: np.array(cases)[at].tolist() for key, at in each.items()} for each in parts]
        )


def read_results(run: Path) -> StoredResults:
    hint = "Name the folder of a finished, cross-validated study of segment or classify."
    content = read_versioned(run / RESULTS, RUN_FORMAT, hint)

    def outcomes(stored: Json) -> Outcomes:
        repeats: list[Results] = [
            {name: np.array(values) for name, values in each.items()} for each in stored["repeats"]
        ]
        return Outcomes(np.array(stored["patients"]), repeats, list(map(np.array, stored["folds"])))

    arms = {name: outcomes(each) for name, each in content["arms"].items()}
    return StoredResults(Path(content["table"]), content["cases"], arms)


def write_masks(study: Study, trained: Trained, progress: Progress) -> None:
    """Write each arm's held-out masks on the scans' own grids. A later repeat has a folder inside the arm's."""
    if not study.splits.tests or "mask" not in study.task.predictor(study.experiment.main_arm.config).writes:
        return
    cases = list(dict.fromkeys(case for arm in study.arms for case in study.cohorts[arm.cohort]))
    root, stems = study.settings.out / MASKS, file_stems(case.row.case for case in cases)
    create_folder(root, private=True)
    jobs: dict[tuple[Case, str], list[tuple[Path, partial[np.ndarray | None]]]] = {}
    for arm in study.arms:
        scorer, column = study.scorer(arm), study.task.predictor(arm.config).reads[0]
        for split in study.splits.all:
            name = arm.name if arm.name.replace("+", "").isidentifier() else file_stem(arm.name)
            create_folder(folder := root / name / (f"repeat-{split.repeat}" if split.repeat else ""))
            point, outputs = fold_operating_point(study, arm, trained, split), trained.outputs[arm, split.repeat]
            for case in study.test_cases(arm, split):
                jobs.setdefault((case, column), []).append((folder, partial(scorer.mask, outputs[case], point)))

    def write(job: tuple[Case, str]) -> None:
        case, column = job
        scan = read_scan(case.row.path(column))
        for folder, make in jobs[job]:
            if (mask := make()) is not None:
                write_map(folder / stems[case.row.case], mask, scan)

    progress.in_parallel("Writing the held-out masks", write, list(jobs))
