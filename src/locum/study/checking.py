"""The `locum check` command: read every file in a table, and report its contents and problems."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from locum.cohort.copies import same_images
from locum.cohort.datasets import DeclaredLabels, declared_labels
from locum.cohort.patients import Case, describe_ids, dicom_id_problems, link_patients
from locum.cohort.table import Row, Table, normalised_name, normalised_value, read_table
from locum.errors import InputError, Problems, error_location
from locum.images.choices import split_choice
from locum.images.masks import read_mask
from locum.images.reading import READERS, read_checked_scan
from locum.images.scan import Scan
from locum.images.signature import Signature, signature
from locum.images.structures import Mask, structure_key
from locum.preprocessing.labels import MaskContents
from locum.preprocessing.modality import Evidence
from locum.preprocessing.plan import MODALITY_NAMES, OodMargins
from locum.progress import Progress
from locum.study.shortcuts import find_shortcuts
from locum.study.training_scans import misplaced_scans

MASK_COLUMNS = ("mask", "roi", "vessels", "seg", "segmentation")
NOT_SCANS = (".csv", ".tsv", ".txt", ".json", ".xlsx")
ROWS_SAMPLED = 50
MISPLACED, NOTICES = "Scans in the wrong column", "Notices"


@dataclass
class _RowContents:
    scans: dict[str, Signature] = field(default_factory=dict)
    modalities: dict[str, tuple[str, str]] = field(default_factory=dict)  # Each with the evidence for it.
    masks: dict[str, MaskContents] = field(default_factory=dict)
    notices: dict[str, tuple[str, ...]] = field(default_factory=dict)
    problems: Problems = field(default_factory=Problems)


@dataclass(frozen=True)
class Checked:
    sections: dict[str, list[str]]
    problems: list[str]


def check_table(path: Path, label: str | None, masks: Sequence[str], progress: Progress) -> Checked:
    """Check a table. Path columns are detected from their cells; masks are those in `masks` or `MASK_COLUMNS`."""
    problems = Problems()
    table = read_table(path, problems)
    problems.add(*table.missing([*masks, *filter(None, [label])]))
    columns = [column for column in table.columns if _holds_paths(table, column)]
    named = {*MASK_COLUMNS, *map(normalised_name, masks)}
    mask_columns = [column for column in columns if {column, column.partition(".")[0]} & named]  # As in mask.2.
    scan_columns = [column for column in columns if column not in mask_columns]
    if not scan_columns:
        problems.add(f"{path} has no column of scans that exist. Paths are relative to the table.")

    declared = declared_labels(path)
    read = partial(_read_row, scan_columns=scan_columns, mask_columns=mask_columns, ignore=declared.ignore)
    contents = progress.in_parallel("Reading", read, table.rows)
    found = dict(zip(table.rows, contents, strict=True))
    problems.add(*(problem for each in contents for problem in each.problems.found))
    cases = {row: Case(row, each.scans) for row, each in found.items()}
    problems.add(*dicom_id_problems(cases.values()))
    sections = {
        "Cases": [_case_counts(table.rows, found), describe_ids(cases.values())],
        "Scans": [line for column in scan_columns for line in _describe_scans(column, found, problems)],
        "Masks": [line for column in mask_columns for line in _describe_masks(column, found, declared)],
        "Duplicate images": _duplicates(found) or ["none"],
        NOTICES: [
            f"{row.place(column)}: {notice}."
            for row, each in found.items()
            for column, notices in each.notices.items()
            for notice in notices
        ],
        MISPLACED: [f"{row.place()}: {text}" for row, text in misplaced_scans([*cases.values()], OodMargins())],
    }
    if label and table.has(label):
        sections |= _describe_labels(label, found)
    return Checked({name: lines for name, lines in sections.items() if lines}, problems.found)


def _case_counts(rows: Sequence[Row], found: dict[Row, _RowContents]) -> str:
    return f"{len(rows)} cases of {len({_patient(row, found) for row in rows})} patients"


def _patient(row: Row, found: dict[Row, _RowContents]) -> str:
    return normalised_value(Case(row, found[row].scans).patient)


def _holds_paths(table: Table, column: str) -> bool:
    rows = [row for row in table.rows if row[column]]
    rows = rows[:: len(rows) // ROWS_SAMPLED + 1]

    def is_scan(row: Row) -> bool:
        name = row[column].lower().partition("#")[0]
        if name.endswith((*READERS, ".dcm")):
            return "://" not in name
        try:
            is_path = not name.endswith(NOT_SCANS) and name.strip("./") != ""
            return is_path and split_choice(row.path(column))[0].exists()
        except (InputError, OSError):
            return "#" in row[column]

    # A folder is often named after its case, patient or class, and those columns do not point to a scan.
    is_repeated = len({row[column] for row in rows}) < len(rows) / 2 and not any("/" in row[column] for row in rows)
    is_id = column in ("case", *(row.id_column for row in rows))
    return not is_id and not is_repeated and any(map(is_scan, rows))


def _read_row(row: Row, scan_columns: Sequence[str], mask_columns: Sequence[str], ignore: int | None) -> _RowContents:
    found = _RowContents()
    scans: list[Scan] = []
    for column in filter(row.__getitem__, [*scan_columns, *mask_columns]):
        with found.problems.collecting(), error_location(row.place(column)):
            if column in mask_columns:
                mask = _read_mask_for_any_scan(row.path(column), scans, ignore)
                found.masks[column] = MaskContents.of(mask)
                found.notices[column] = mask.notices
            else:
                scans.append(read_checked_scan(row.path(column)))
                found.scans[column] = signature(scans[-1])
                found.notices[column] = scans[-1].notices
                evidence = Evidence.of(scans[-1], column)
                found.modalities[column] = evidence.modality, evidence.reason
    return found


def _read_mask_for_any_scan(path: Path, scans: Sequence[Scan], ignore: int | None) -> Mask:
    """Read a mask that fits any of the scans, as the table does not say which. Errors refer to the first scan."""
    for scan in scans:
        with suppress(InputError):
            return read_mask(path, scan, [other for other in scans if other is not scan], ignore=ignore)
    return read_mask(path, scans[0] if scans else None, scans[1:], ignore=ignore)


def _describe_scans(column: str, found: dict[Row, _RowContents], problems: Problems) -> Iterator[str]:
    stats = {row: each.scans[column].stats for row, each in found.items() if column in each.scans}
    kinds = Counter(each.kind for each in stats.values())
    counts = [f"{count} {kind}(s)" for kind, count in kinds.most_common()]
    yield f"{column}: {', '.join([*counts, *_unusable_counts(column, found, len(stats))])}"
    for usual, _ in kinds.most_common(1):
        for row, each in stats.items():
            if each.kind != usual:
                problems.add(f"{row.place(column)}: this is a {each.kind}. Give a {usual}, as in other rows.")
        for (modality, reason), count in Counter(found[row].modalities[column] for row in stats).most_common():
            yield f"  modality {MODALITY_NAMES[modality]} in {count}. {reason}"
        yield f"  size     {_ranges([each.shape for each in stats.values()])} (slices or frames × rows × columns)"
        spacings = [each.spacing for each in stats.values() if each.spacing]
        if usual == "volume":
            known = [f"{_ranges(spacings)} mm"] if spacings else []
            unknown = [f"unknown in {len(stats) - len(spacings)}"] if len(spacings) < len(stats) else []
            yield f"  spacing  {', '.join(known + unknown)}"


def _describe_masks(column: str, found: dict[Row, _RowContents], declared: DeclaredLabels) -> Iterator[str]:
    """Count the masks that hold each value, and each name in all its spellings."""
    masks = [each.masks[column] for each in found.values() if column in each.masks]
    values = Counter(value for mask in masks if mask.names is None for value in mask.values)
    empty = sum(not mask.values for mask in masks)
    counts = [f"{len(masks)} mask(s)", f"{empty} empty", *_unusable_counts(column, found, len(masks))]
    names = {value: f" ({name})" for value, name in declared.names.items() if not name.isdecimal()}
    names |= {declared.ignore: " (ignored)"} if declared.ignore else {}
    per_value = [f"label {value}{names.get(value, '')} in {values[value]}" for value in sorted(values)]
    yield "; ".join(filter(None, [f"{column}: {', '.join(counts)}", ", ".join(per_value)]))
    yield from (f"  region {name}: {'+'.join(map(str, own))}" for name, own in declared.regions.items())
    named, spellings = [mask for mask in masks if mask.names is not None], defaultdict[str, dict[str, None]](dict)
    for name in (name for mask in named for name in mask.names or ()):
        spellings[structure_key(name)][name] = None
    for _, own in sorted(spellings.items()):
        filled = sum(bool(own.keys() & mask.filled) for mask in named)
        listed = sum(bool(own.keys() & set(mask.names or ())) for mask in named)
        others = {"empty": listed - filled, "lacking": len(named) - listed}
        yield f"  {' or '.join(own)} in {filled}" + "".join(f", {how} in {n}" for how, n in others.items() if n)


def _unusable_counts(column: str, found: dict[Row, _RowContents], usable: int) -> list[str]:
    named = sum(bool(row[column]) for row in found)
    counts = {"missing": len(found) - named, "refused": named - usable}
    return [f"{count} {what}" for what, count in counts.items() if count]


def _ranges(values: Sequence[Sequence[float]]) -> str:
    ends = [(f"{low:.4g}", f"{high:.4g}") for low, high in zip(np.min(values, 0), np.max(values, 0), strict=True)]
    return " × ".join(low if low == high else f"{low}–{high}" for low, high in ends)


def _duplicates(found: dict[Row, _RowContents]) -> list[str]:
    """List duplicate images. Within a case only exact ones count, as pre- and post-contrast scans look alike."""
    scans = [(row, column, scan) for row, each in found.items() for column, scan in each.scans.items()]
    lines: dict[tuple[Row, Row], list[str]] = defaultdict(list)
    for one, other in sorted(same_images([scan for *_, scan in scans])):
        (row, column, scan), (its_row, its_column, its_scan) = scans[one], scans[other]
        is_exact = scan.digest == its_scan.digest
        if is_exact or row is not its_row:
            lines[row, its_row].append(f"{column} {'=' if is_exact else 'is nearly'} {its_column}")
    return [
        f"{row.case} and {other.case}: {', '.join(pairs)}"
        + ("" if _patient(row, found) == _patient(other, found) else "; their patient ids differ")
        for (row, other), pairs in lines.items()
    ]


def _describe_labels(label: str, found: dict[Row, _RowContents]) -> dict[str, list[str]]:
    classes = defaultdict(list)
    for row in found:
        classes[normalised_value(row[label])].append(row)
    balance = [f"{rows[0][label] or '(no label)'}: {_case_counts(rows, found)}" for _, rows in sorted(classes.items())]
    cases = [
        Case(row, found[row].scans, label=number)
        for number, (name, rows) in enumerate(sorted(classes.items()))
        for row in rows
        if name and found[row].scans
    ]
    if not cases:
        return {"Labels": balance}
    shortcuts = find_shortcuts(cases, link_patients(cases).of)
    figures = [f"  {name}: AUC {each['value']:.2f}" for name, each in shortcuts["auc"].items()]
    return {"Labels": balance, "Shortcuts": [shortcuts["summary"], *figures]}
