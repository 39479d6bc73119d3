"""What makes a run that run: its data and settings, and not its arms, fold or device."""

import json
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from locum import __version__
from locum.cohort.patients import Case
from locum.cohort.table import normalised_name, normalised_value
from locum.errors import InputError, quoted_list
from locum.images.masks import read_mask
from locum.images.signature import content_digest
from locum.progress import Progress
from locum.study.study import Study
from locum.tasks.contract import Experiment, Json
from locum.tasks.settings import StudySettings, flag
from locum.training.weights import is_local, weights_file

FREE = ("table", "out", "arms", "fold", "device", "precision", "cache", "subgroups", "init")
DIGITS = 20
Contents = dict[Case, dict[str, str]]


def read_contents(experiment: Experiment, progress: Progress) -> Contents:
    """For each case, a digest of every cell that training or scoring reads. A file counts by what is in it."""

    def look(case: Case) -> dict[str, str]:
        row, read = case.row, experiment.also_reads
        found = {column: row[column] for column in (*read.masks, *read.files, *read.cells) if column and row[column]}
        for column in found.keys() - set(read.cells):
            with suppress(InputError, OSError):  # The survey passed, so this is another table's column of that name.
                path = row.path(column)
                found[column] = content_digest(read_mask(path)) if column in read.masks else _file_digest(path)
        found |= {column: each.content for column, each in case.signatures.items()}
        return {normalised_name(column): sha256(text.encode()).hexdigest()[:DIGITS] for column, text in found.items()}

    cases = list(dict.fromkeys(case for cohort in experiment.cohorts.values() for case in cohort))
    return dict(zip(cases, progress.in_parallel("Fingerprinting", look, cases), strict=True))


def _file_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def identify_settings(task: str, settings: StudySettings) -> Json:
    def plain(name: str, value: Any) -> Any:
        if name.endswith(("weights", "model")) and value and is_local(str(value)) and weights_file(value).is_file():
            return f"a file with the checksum {_file_digest(weights_file(value))[:8]}"
        return "a table" if isinstance(value, Path) else value

    given = settings.model_dump(by_alias=True, exclude=set(FREE))
    named = {flag(name): plain(name, value) for name, value in given.items()}
    return json.loads(json.dumps({"Locum's version": __version__, "The task": task} | named))


def identify_data(study: Study, contents: Contents) -> Json:
    def of(case: Case) -> Json:
        fold = {"fold": study.splits.fold(case)} if study.settings.split_by else {}
        return contents[case] | fold | {"patient id": normalised_value(case.row.patient), "label": case.stratum}

    return {name: [[case.row.case, of(case)] for case in cases] for name, cases in study.experiment.cohorts.items()}


def require_same(out: Path, earlier: Json, now: Json) -> None:
    """`now` may hold the settings alone."""
    differences = list(_changed_settings(earlier["settings"], now["settings"]))
    if "data" in now and not differences:
        differences = list(dict.fromkeys(_changed_data(earlier["data"], now["data"])))
    if differences:
        raise InputError(
            f"{out} holds a run that differs. Undo these changes to resume it, or choose another --out.", *differences
        )


def _changed_settings(earlier: Json, now: Json) -> Iterator[str]:
    def shown(value: Any) -> str:
        return "not given" if value in (None, []) else ",".join(map(str, value)) if isinstance(value, list) else value

    for name in ["The task"] if earlier["The task"] != now["The task"] else now:
        if earlier.get(name) != now[name]:
            yield f"{name} was {shown(earlier.get(name))}, and is now {shown(now[name])}."


def _changed_data(earlier: Json, now: Json) -> Iterator[str]:
    for cohort in dict.fromkeys([*earlier, *now]):
        listings = [each.get(cohort, []) for each in (earlier, now)]
        if listings[0] == listings[1]:
            continue
        # A paired case is listed once with the student's scans and once with the teacher's.
        before, after = (dict[str, Json]((name, {}) for name, _ in each) for each in listings)
        for cases, listing in zip((before, after), listings, strict=True):
            for name, cells in listing:
                cases[name] |= cells
        found = []
        for words, one, other in (("gained", after, before), ("lost", before, after)):
            if names := [name for name in one if name not in other]:
                found.append(f"The cohort '{cohort}' has {words} {quoted_list(names)}.")
        for name in (name for name in after if name in before):
            cells = {*before[name], *after[name]}
            if changed := sorted(cell for cell in cells if before[name].get(cell) != after[name].get(cell)):
                found.append(f"Case {name} has changed in {quoted_list(changed)}.")
        yield from found or [f"The cases of the cohort '{cohort}' are in another order."]
