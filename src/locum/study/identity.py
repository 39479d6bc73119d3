"""Identifies a run by its code, settings and data, so that a changed one is never resumed."""

import json
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

import locum
from locum.cohort.patients import Case
from locum.cohort.table import normalised_name, normalised_value
from locum.errors import InputError, quoted_list
from locum.images.masks import mask_digest
from locum.preprocessing.planner import flattened
from locum.progress import Progress
from locum.study.study import Study
from locum.tasks import task_modules
from locum.tasks.contract import Dataset, Json
from locum.tasks.settings import StudySettings, flag
from locum.training.weights import is_local, weights_file

MAY_CHANGE = {"table", "out", "arms", "fold", "device", "precision", "cache", "subgroups", "init", "dry_run"}
MAY_CHANGE |= {"margin", "repeats"}  # Neither changes a network that is already trained.
DIGITS = 20


def read_contents(data: Dataset, progress: Progress) -> dict[Case, dict[str, str]]:
    """Give each case a digest of every cell that training or scoring reads. A file counts by its content."""

    def digests(case: Case) -> dict[str, str]:
        row, columns = case.row, (*data.mask_columns, *data.file_columns, *data.text_columns)
        found = {column: row[column] for column in columns if column and row[column]}
        for column in found.keys() - set(data.text_columns):
            with suppress(InputError, OSError):  # The data were checked, so this is another table's column.
                path = row.path(column)
                found[column] = mask_digest(path) if column in data.mask_columns else _file_digest(path)
        found |= {column: each.content for column, each in case.signatures.items()}
        return {normalised_name(column): sha256(text.encode()).hexdigest()[:DIGITS] for column, text in found.items()}

    cases = list(dict.fromkeys(case for cohort in data.cohorts.values() for case in cohort))
    return dict(zip(cases, progress.in_parallel("Hashing the cases", digests, cases), strict=True))


def _file_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def code_digest(task: str) -> str:
    """Give a checksum of the source of Locum and of the task, which may be another package's."""
    own = Path(import_module(task_modules()[task]).__file__ or "")
    folders = [Path(locum.__file__).parent, *[own.parent] * (own.stem == "__init__")]
    files = {own, *(file for folder in folders for file in folder.rglob("*.py"))}
    return sha256(b"".join(sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files))).hexdigest()[:12]


def identify_settings(task: str, settings: StudySettings) -> Json:
    """Give the code and the settings by the names that a message about a change would use."""

    def plain(name: str, value: Any) -> Any:
        if name.endswith(("weights", "model")) and is_local(str(value)) and weights_file(str(value)).is_file():
            return f"a file with the checksum {_file_digest(weights_file(str(value)))[:8]}"
        return "a table" if isinstance(value, Path) else value

    given = {flag(name): value for name, value in settings.model_dump(by_alias=True, exclude=MAY_CHANGE).items()}
    given |= {".".join(path): value for path, value in flattened(given.pop("--plan"), ("plan",))}
    code = {"Locum's version": locum.__version__, "The checksum of the code": code_digest(task), "The task": task}
    return json.loads(json.dumps(code | {name: plain(name, value) for name, value in given.items()}))


def identify_data(study: Study) -> Json:
    """List each cohort's cases in order, with their contents, patient ids and labels."""

    def of(case: Case) -> Json:
        fold = {"fold": study.splits.fold(case)} if study.settings.has_own_folds else {}
        label = case.stratum.name if case.has_reference else None
        return {**study.cache.contents[case], **fold, "patient id": normalised_value(case.patient), "label": label}

    return {name: [[case.row.case, of(case)] for case in cases] for name, cases in study.cohorts.items()}


def require_same(out: Path, earlier: Json, now: Json) -> None:
    """Refuse to resume a run whose identity has changed, and name the changes. `now` may hold the settings alone."""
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

    for name in ["The task"] if earlier["The task"] != now["The task"] else earlier | now:
        if earlier.get(name) != now.get(name):
            yield f"{name} was {shown(earlier.get(name))}, and is now {shown(now.get(name))}."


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
