"""Drafts a table of cases from a DICOM export: a row for each study, and a column for each sequence."""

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
from locum.progress import Progress

FIXED_COLUMNS = ("case", "patient", "study", "date", "age", "sex", "body_part", "series")
YEARS_PER_UNIT = {"Y": 1, "M": 1 / 12, "W": 1 / 52, "D": 1 / 365}
WITHIN_SERIES = ("orientation", "echo", "type", "b", "time")


@dataclass(frozen=True)
class Filter:
    """Patterns match anywhere in the text, in any letter case; `*` stands for anything."""

    descriptions: Sequence[str] = ()
    body_parts: Sequence[str] = ()
    least_age: float | None = None
    most_age: float | None = None
    sequences: Mapping[str, str] = field(default_factory=dict)  # A column for the descriptions that match a pattern.

    def objection(self, stack: Stack) -> str | None:
        tags, description = stack.frames[0].tags, stack.keys["description"]
        if not _matches(description, self.descriptions) or not _matches(description, list(self.sequences.values())):
            return "another description"
        if not _matches(tags["BodyPartExamined"], self.body_parts):
            return "another body part" if tags["BodyPartExamined"] else "no body part given"
        if self.least_age is not None or self.most_age is not None:
            if (age := _age(tags)) is None:
                return "no age given"
            if age < (self.least_age or 0) or (self.most_age is not None and age > self.most_age):
                return "another age"
        return None


@dataclass(frozen=True)
class Draft:
    rows: list[dict[str, str]]
    columns: Counter[str]  # How many rows have each sequence.
    left_out: Counter[str]  # How many scans, by reason.
    damaged: list[str]


def draft_table(folder: Path, out: Path, wanted: Filter, progress: Progress) -> Draft:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder of a DICOM export.")
    if out.exists():
        raise InputError(f"{out} exists, and Locum overwrites nothing. Choose another --out, or remove it.")
    stacks, damaged = _read_headers(folder, progress)
    objections = [wanted.objection(stack) for stack in stacks]
    left_out = Counter(filter(None, objections))
    studies = defaultdict(list)
    for stack, cell, objection in zip(stacks, _cells(stacks, out.parent), objections, strict=True):
        if not objection:
            tags = stack.frames[0].tags
            studies[tags["PatientID"], tags["StudyDate"], tags["StudyInstanceUID"]].append((stack, cell))
    if not studies:
        why = "; ".join(f"{count} with {reason}" for reason, count in left_out.items()) or "it holds no DICOM image"
        raise InputError(f"No scan was found in {folder}: {why}. Check the folder and the filters.", *damaged)

    rows, visits = [], Counter[str]()
    counts = Counter(patient for patient, *_ in studies)
    for number, ((patient, *_), scans) in enumerate(sorted(studies.items(), key=lambda item: item[0]), 1):
        visits[patient] += 1
        case = f"study_{number}" if not patient else patient if counts[patient] == 1 else f"{patient}_{visits[patient]}"
        rows.append({"case": case} | _row(scans, wanted.sequences))
    columns = Counter(name for row in rows for name in row if name not in FIXED_COLUMNS)
    create_folder(out.parent)
    write_csv(out, rows, [*FIXED_COLUMNS, *(name for name, _ in columns.most_common())])
    return Draft(rows, columns, left_out, damaged)


def _read_headers(folder: Path, progress: Progress) -> tuple[list[Stack], list[str]]:
    files = files_under(folder)
    damaged: list[str] = []
    frames: list[Frame] = []
    progress.begin("Reading headers", len(files))
    for file in files:
        try:
            frames += frames_of(file)
        except InputError as error:
            damaged += error.problems
        progress.advance()
    return find_stacks(frames), damaged


def _cells(stacks: Sequence[Stack], beside: Path) -> list[str]:
    """For each stack, the nearest path that holds all its series' files, and what tells it from the rest there."""
    files: dict[object, set[Path]] = defaultdict(set)
    for stack in stacks:
        files[_unit(stack)].update(frame.file for frame in stack.frames)
    homes = {unit: Path(os.path.commonpath(list(each))) for unit, each in files.items()}
    within: dict[Path, list[Stack]] = {home: [] for home in homes.values()}
    for stack in stacks:
        for place in {place for frame in stack.frames for place in (frame.file, *frame.file.parents)} & within.keys():
            within[place].append(stack)
    cells = []
    for stack in stacks:
        home = homes[_unit(stack)]
        choice = distinguishing_keys(stack.keys, [each.keys for each in within[home]])
        cells.append(
            f"./{Path(os.path.relpath(home, beside)).as_posix()}".replace("./../", "../", 1) + format_choice(choice)
        )
    return cells


def _unit(stack: Stack) -> object:
    return stack.frames[0].file if "image" in stack.keys else (stack.keys["uid"], stack.keys["series"])


def _row(scans: Sequence[tuple[Stack, str]], sequences: Mapping[str, str]) -> dict[str, str]:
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
        parts = [
            f"{key} {value}" for key, value in distinguishing_keys(stack.keys, siblings).items() if key in WITHIN_SERIES
        ]
        name = re.sub(r"\W+", "_", normalised_name(" ".join([name or stack.frames[0].tags["Modality"], *parts]))).strip(
            "_"
        )
        names.append(f"{name}_scan" if name in (*FIXED_COLUMNS, "") else name)
    # A sequence that was repeated fills no plain column: which to use is the user's choice.
    for index, (name, (_, cell)) in enumerate(zip(names, scans, strict=True)):
        row[name if names.count(name) == 1 else f"{name}.{names[: index + 1].count(name)}"] = cell
    return row


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(
        fnmatchcase(normalised_name(text), f"*{normalised_name(each).replace('[', '[[]')}*") for each in patterns
    )


def _age(tags: Mapping[str, str]) -> int | None:
    """In whole years."""
    if match := re.fullmatch(r"(\d+)([YMWD]?)", tags["PatientAge"].upper()):
        return int(int(match[1]) * YEARS_PER_UNIT[match[2] or "Y"])
    try:
        born, seen = (datetime.strptime(tags[name], "%Y%m%d") for name in ("PatientBirthDate", "StudyDate"))
    except ValueError:
        return None
    return seen.year - born.year - ((seen.month, seen.day) < (born.month, born.day))
