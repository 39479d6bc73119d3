"""Drafting of a table of cases from a DICOM export: a row for each study, and a column for each sequence and mask."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path

from locum.cohort.output import create_folder, write_csv
from locum.cohort.table import normalised_name
from locum.errors import InputError
from locum.images.choices import distinguishing_keys, format_choice
from locum.images.dicom.frames import Frame, files_under, frames_of
from locum.images.dicom.stacks import Stack, find_stacks
from locum.images.masks.dicom_headers import MaskHeader, mask_header
from locum.progress import Progress

FIXED_COLUMNS = ("case", "patient", "study", "date", "age", "sex", "body_part", "series")
YEARS_PER_UNIT = {"Y": 1, "M": 1 / 12, "W": 1 / 52, "D": 1 / 365}
SUBSERIES_KEYS = ("orientation", "echo", "type", "b", "time", "stack", "window", "detector")
StudyKey = tuple[str, str, str]  # The patient's id, and the study's date and UID.


@dataclass(frozen=True)
class Filter:
    """The criteria for including a series. Patterns match anywhere in the text, ignoring case; `*` is a wildcard."""

    descriptions: Sequence[str] = ()
    body_parts: Sequence[str] = ()
    min_age: float | None = None
    max_age: float | None = None
    sequences: Mapping[str, str] = field(default_factory=dict)  # Column name to series description pattern.

    def exclusion_reason(self, stack: Stack) -> str | None:
        tags, description = stack.frames[0].tags, stack.keys["description"]
        if not _matches(description, self.descriptions) or not _matches(description, list(self.sequences.values())):
            return "another description"
        if not _matches(tags["BodyPartExamined"], self.body_parts):
            return "another body part" if tags["BodyPartExamined"] else "no body part given"
        if self.min_age is not None or self.max_age is not None:
            if (age := _age(tags)) is None:
                return "no age given"
            if age < (self.min_age or 0) or (self.max_age is not None and age > self.max_age):
                return "another age"
        return None


@dataclass(frozen=True)
class Draft:
    rows: list[dict[str, str]]
    columns: Counter[str]  # How many rows have each sequence or mask.
    left_out: Counter[str]  # The number of excluded scans, by reason.
    damaged: list[str]  # An error message for each unreadable file.


def draft_table(folder: Path, out: Path, wanted: Filter, progress: Progress) -> Draft:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder of a DICOM export.")
    if out.exists():
        raise InputError(f"{out} exists, and Locum overwrites nothing. Choose another --out, or remove it.")
    stacks, masks, damaged = _read_headers(folder, progress)
    reasons = [wanted.exclusion_reason(stack) for stack in stacks]
    left_out = Counter(filter(None, reasons))
    studies = defaultdict(list)
    for stack, cell, excluded in zip(stacks, _path_cells(stacks, out.parent), reasons, strict=True):
        if not excluded:
            tags = stack.frames[0].tags
            studies[tags["PatientID"], tags["StudyDate"], tags["StudyInstanceUID"]].append((stack, cell))
    if not studies:
        why = "; ".join(f"{count} with {reason}" for reason, count in left_out.items()) or "it holds no DICOM image"
        raise InputError(f"No scan was found in {folder}: {why}. Check the folder and the filters.", *damaged)

    mask_cells = defaultdict(list)
    for mask in masks:
        if study := _study_of(mask, studies):
            mask_cells[study].append(_relative(mask.file, out.parent))
        else:
            left_out["a SEG or RTSTRUCT whose scan is not in the table"] += 1

    rows, visits = [], Counter[str]()
    counts = Counter(patient for patient, *_ in studies)
    for number, (study, scans) in enumerate(sorted(studies.items(), key=lambda item: item[0]), 1):
        visits[patient := study[0]] += 1
        case = f"study_{number}" if not patient else patient if counts[patient] == 1 else f"{patient}_{visits[patient]}"
        rows.append({"case": case} | _study_row(scans, mask_cells[study], wanted.sequences))
    columns = Counter(name for row in rows for name in row if name not in FIXED_COLUMNS)
    create_folder(out.parent)
    write_csv(out, rows, [*FIXED_COLUMNS, *(name for name, _ in columns.most_common())])
    return Draft(rows, columns, left_out, damaged)


def _read_headers(folder: Path, progress: Progress) -> tuple[list[Stack], list[MaskHeader], list[str]]:
    files = files_under(folder)
    damaged: list[str] = []
    frames: list[Frame] = []
    masks: list[MaskHeader] = []
    progress.begin("Reading headers", len(files))
    for file in files:
        try:
            frames += (found := frames_of(file))
            if not found and (mask := mask_header(file)):
                masks.append(mask)
        except InputError as error:
            damaged += error.problems
        progress.advance()
    return find_stacks(frames), masks, damaged


def _study_of(mask: MaskHeader, studies: Mapping[StudyKey, Sequence[tuple[Stack, str]]]) -> StudyKey | None:
    """Find the study with the series that a mask refers to, or else its own study if a scan there shares its frame."""
    own = None
    for study, scans in studies.items():
        for tags in (stack.frames[0].tags for stack, _ in scans):
            if tags["SeriesInstanceUID"] in mask.series and (study[0] == mask.patient or study[2] == mask.study):
                return study
            frame = tags["FrameOfReferenceUID"]
            if (study[0], study[2]) == (mask.patient, mask.study) and (
                frame in mask.frames or not (frame and mask.frames)
            ):
                own = study
    return own


def _path_cells(stacks: Sequence[Stack], table_folder: Path) -> list[str]:
    """Return each stack's table cell: the deepest path that holds its series, and any `#key=value` to select it."""
    files: dict[object, set[Path]] = defaultdict(set)
    for stack in stacks:
        files[_series_key(stack)].update(frame.file for frame in stack.frames)
    roots = {key: Path(os.path.commonpath(list(each))) for key, each in files.items()}
    stacks_under: dict[Path, list[Stack]] = {root: [] for root in roots.values()}
    for stack in stacks:
        paths = {path for frame in stack.frames for path in (frame.file, *frame.file.parents)}
        for path in paths & stacks_under.keys():
            stacks_under[path].append(stack)
    cells = []
    for stack in stacks:
        root = roots[_series_key(stack)]
        choice = distinguishing_keys(stack.keys, [each.keys for each in stacks_under[root]])
        cells.append(_relative(root, table_folder) + format_choice(choice))
    return cells


def _relative(path: Path, table_folder: Path) -> str:
    return f"./{Path(os.path.relpath(path, table_folder)).as_posix()}".replace("./../", "../", 1)


def _series_key(stack: Stack) -> object:
    return stack.frames[0].file if "image" in stack.keys else (stack.keys["uid"], stack.keys["series"])


def _study_row(
    scans: Sequence[tuple[Stack, str]], masks: Sequence[str], sequences: Mapping[str, str]
) -> dict[str, str]:
    tags = scans[0][0].frames[0].tags
    age = _age(tags)
    row = {
        "patient": tags["PatientID"],
        "study": tags["StudyDescription"],
        "date": re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", tags["StudyDate"]),
        "age": "" if age is None else str(age),
        "sex": tags["PatientSex"],
        "body_part": tags["BodyPartExamined"],
        "series": "; ".join(dict.fromkeys(stack.keys["description"] for stack, _ in scans)),
    }
    names = []
    for stack, _ in scans:
        description = stack.keys["description"]
        name = next((column for column, pattern in sequences.items() if _matches(description, [pattern])), description)
        siblings = [other.keys for other, _ in scans if other.keys["uid"] == stack.keys["uid"]]
        choice = distinguishing_keys(stack.keys, siblings)
        parts = [f"{key} {value}" for key, value in choice.items() if key in SUBSERIES_KEYS]
        name = normalised_name(" ".join([name or stack.frames[0].tags["Modality"], *parts]))
        name = re.sub(r"\W+", "_", name).strip("_")
        names.append(f"{name}_scan" if name in (*FIXED_COLUMNS, "") else name)
    names += ["mask"] * len(masks)
    # A repeated sequence or mask goes in numbered columns (t1.1, t1.2) only, because the user must choose which to use.
    for index, (name, cell) in enumerate(zip(names, [*(cell for _, cell in scans), *masks], strict=True)):
        row[name if names.count(name) == 1 else f"{name}.{names[: index + 1].count(name)}"] = cell
    return row


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(
        fnmatchcase(normalised_name(text), f"*{normalised_name(each).replace('[', '[[]')}*") for each in patterns
    )


def _age(tags: Mapping[str, str]) -> int | None:
    """Return the patient's age in whole years, or None if the tags do not give it."""
    if match := re.fullmatch(r"(\d+)([YMWD]?)", tags["PatientAge"].upper()):
        return int(int(match[1]) * YEARS_PER_UNIT[match[2] or "Y"])
    try:
        born, scanned = (datetime.strptime(tags[name], "%Y%m%d") for name in ("PatientBirthDate", "StudyDate"))
    except ValueError:
        return None
    return scanned.year - born.year - ((scanned.month, scanned.day) < (born.month, born.day))
