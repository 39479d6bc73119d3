"""Sorts the rows of a segmentation study into cohorts, and preprocesses them for training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from locum.cohort.cache import SCANS, Arrays
from locum.cohort.datasets import declared_labels
from locum.cohort.patients import Case, Stratum
from locum.cohort.table import LeftOut, Row, normalised_name, normalised_value, read_table
from locum.errors import InputError, Problems, error_location
from locum.preprocessing.fingerprint import CaseFingerprint, Fingerprint
from locum.preprocessing.labels import IGNORE, Labels
from locum.preprocessing.loading import Columns, load_as_planned, load_case
from locum.preprocessing.plan import Preprocessing
from locum.preprocessing.resampling import preprocess
from locum.progress import Progress
from locum.tasks.contract import Dataset, SavedModel
from locum.tasks.segment.config import SegmentSettings
from locum.tasks.segment.structures import MaskOptions, choose_labels, describe_labels

# The cohorts, by the names that the report gives them. Arms are scored on the first two, and stages train on the rest.
SCORED, TEACHER_SCORED = "with a mask", "with a mask and the teacher's scans"
LABELLED, PSEUDO_LABELLED = "labelled", "labelled by the teacher"
TEACHER, PARTIAL = "teacher", "teacher, lacking a scan"
WITH_LESION, EMPTY = Stratum(0, "with a lesion"), Stratum(1, "empty mask")


@dataclass(frozen=True, kw_only=True)
class SegmentData(Dataset):
    columns: tuple[str, ...]  # Every column that any network reads.
    labels: Labels
    optional_cohorts: Mapping[str, tuple[str, ...]]  # The optional inputs that each of these cohorts has.
    saved_teacher: SavedModel | None


def read_data(
    settings: SegmentSettings, teacher: SavedModel | None, problems: Problems, progress: Progress
) -> SegmentData:
    """Read and check the tables, and sort their rows into cohorts."""
    spellings: dict[str, str] = {}
    for column in (*settings.inputs, *settings.optional_inputs, *settings.teacher_inputs):
        spellings.setdefault(normalised_name(column), column)
    columns, measured, left_out = tuple(spellings.values()), dict[Row, CaseFingerprint](), list[LeftOut]()

    def read(title: str, path: Path, required: Sequence[str], mask: str | None) -> None:
        with problems.collecting():
            table = read_table(path, problems)
            problems.add(*(missing := table.missing(required)))
            reasons = {row: _why_unused(row, settings, mask) for row in table.rows}
            left_out.extend(LeftOut(row, title, reason) for row, reason in reasons.items() if reason)
            rows = [row for row in table.rows if (missing or not reasons[row]) and any(row[each] for each in columns)]
            ignore = settings.ignore_label or declared_labels(path).ignore
            wanted = Columns(columns, mask, voxelwise=True, by_structure=True, ignore=ignore)
            measured.update(Fingerprint.measure(title, rows, wanted, problems, progress).cases)

    read("the cases", settings.table, [*columns, settings.mask, *settings.subgroups], settings.mask)
    if settings.unlabelled:
        read("the unlabelled cases", settings.unlabelled, [*settings.inputs, *settings.teacher_inputs], None)
    problems.raise_any()

    if empty := [column for column in columns if not any(row[column] for row in measured)]:
        raise InputError(f"{settings.table}: no usable row has a scan in column '{empty[0]}'. Fill it in.")
    fingerprint, masks = Fingerprint(measured), {row: each.mask.contents for row, each in measured.items() if each.mask}
    with error_location(f"{settings.table}, column '{settings.mask}'"):
        options = MaskOptions(**settings.model_dump(include=set(MaskOptions.model_fields)))
        labels = choose_labels(list(masks.values()), options, settings.table)
        labels = labels.replace(drawn_plane=_drawn_plane(fingerprint, settings.mask_slices))
    drawn = {row for row, mask in masks.items() if labels.drawn(mask).any()}
    if not settings.teacher_inputs:
        left_out += [LeftOut(row, "the cases", "none of the structures is drawn") for row in masks if row not in drawn]
    strata = {row: WITH_LESION if row in drawn and labels.classes_in(masks[row]) else EMPTY for row in measured}
    cases = [Case(row, each.signatures, strata[row], row in drawn) for row, each in measured.items()]
    cohorts = _cohorts(cases, settings)

    notes, optional_cohorts, optional = fingerprint.notes(), {}, settings.optional_inputs
    if all(case.stratum == WITH_LESION for case in cohorts[SCORED]):
        notes.append("No healthy case, with an empty mask, was tested. How often one gets a finding is unknown.")
    if settings.keep_masks < 1:
        notes.append(f"Training used the masks of only {settings.keep_masks:.0%} of the patients. All were tested on.")
    for extras in (each for count in range(len(optional)) for each in combinations(optional, count + 1)):
        if having := [case for case in cohorts[SCORED] if has_all(case.row, extras)]:
            name = f"{SCORED} and {', '.join(extras)}"
            cohorts[name], optional_cohorts[name] = having, extras
        else:
            notes.append(f"No case with a mask has {' and '.join(extras)}, so that was not scored.")
    return SegmentData(
        cohorts=cohorts,
        fingerprint=fingerprint,
        left_out=left_out,
        notes=notes,
        mask_columns=[settings.mask],
        columns=columns,
        labels=labels,
        summary=list(describe_labels(list(masks.values()), labels)),
        withheld={*cohorts[SCORED], *cohorts.get(TEACHER_SCORED, [])} - {*cohorts[LABELLED], *cohorts.get(TEACHER, [])},
        optional_cohorts=optional_cohorts,
        saved_teacher=teacher,
    )


def has_all(row: Row, columns: Iterable[str]) -> bool:
    return all(row[column] for column in columns)


def _why_unused(row: Row, settings: SegmentSettings, mask: str | None) -> str | None:
    has_mask = bool(mask and row[mask])
    if has_mask and any(row[column] for column in settings.teacher_inputs):
        return None
    if not has_mask and not settings.teacher_inputs:
        return "no mask, and no teacher to label it"
    empty = [column for column in (*settings.inputs, *([] if has_mask else settings.teacher_inputs)) if not row[column]]
    return f"{'' if has_mask else 'no mask, and '}nothing in column '{empty[0]}'" if empty else None


def _cohorts(cases: Sequence[Case], settings: SegmentSettings) -> dict[str, list[Case]]:
    masked = [case for case in cases if case.has_reference]
    patients = sorted({normalised_value(case.patient) for case in masked})
    with_masks = {patients[number] for number in kept_patients(len(patients), settings.keep_masks, settings.seed)}
    kept = dict.fromkeys(case for case in masked if normalised_value(case.patient) in with_masks)

    def having(among: Iterable[Case], columns: Sequence[str]) -> list[Case]:
        if not (found := [case for case in among if has_all(case.row, columns)]):
            raise InputError(f"{settings.table} has no row with a mask and all of {', '.join(columns)}. Fill them in.")
        return found

    cohorts = {SCORED: having(masked, settings.inputs), LABELLED: having(kept, settings.inputs)}
    if theirs := settings.teacher_inputs:
        cohorts |= {TEACHER_SCORED: having(masked, theirs), TEACHER: having(kept, theirs)}
        cohorts[PARTIAL] = [case for case in kept if 0 < sum(bool(case.row[each]) for each in theirs) < len(theirs)]
        without_masks = (case for case in cases if case not in kept)
        cohorts[PSEUDO_LABELLED] = [case for case in without_masks if has_all(case.row, settings.inputs + theirs)]
    return cohorts


def kept_patients(count: int, share: float, seed: int) -> list[int]:
    """Choose the patients whose masks `--keep-masks` keeps, as indices in the order of their ids."""
    return np.random.default_rng(seed).permutation(count)[: max(2, round(share * count))].tolist()


def _drawn_plane(fingerprint: Fingerprint, mask_slices: str | None) -> int | None:
    """Give the RAS axis along which only some slices were annotated, or None if the masks are complete."""
    plane, thin, count = fingerprint.thin_masks()
    if count and mask_slices == "drawn":
        volumes = fingerprint.only(row for row, case in fingerprint.cases.items() if case.plane is not None)
        return plane if thin > count / 2 else volumes.plane
    if not mask_slices and (warning := fingerprint.thin_mask_warning()):
        raise InputError(
            f"{warning} If only some slices were drawn on, give --mask-slices drawn, and the others count as unknown."
            " If the lesions really are so thin, give --mask-slices all."
        )
    return None


def training_arrays(
    row: Row, plan: Preprocessing, mask: str | None, labels: Labels, scored_on: Sequence[Sequence[str]]
) -> Arrays:
    """Give what the cache holds of a case: all its scans and any mask on the plan's grid, and what is drawn in it.

    `scored_on` lists each model's columns. A mask that they cannot place is refused now, and not after the training.
    """
    columns = Columns(tuple(plan.columns), mask, voxelwise=True, by_structure=True, ignore=labels.ignore)
    case = load_as_planned(row, columns, plan)
    frames = {scan.tag("FrameOfReferenceUID") for scan in case.scans.values()}
    if case.mask and len(frames) > 1 and not plan.registration.enabled:
        for own in (each for each in scored_on if each and has_all(row, each)):
            load_case(row, replace(columns, scans=tuple(own)))
    scans, grid = preprocess(case, plan)
    if not case.mask:
        return {SCANS: scans}
    if ((reference := labels.read(case.mask, grid)).classes == IGNORE).all():
        raise InputError(
            f"{row.place(mask)}: no voxel of the scan has a known label. Draw on the scan's own slices, or empty this"
            " cell."
        )
    return {SCANS: scans, "masks": reference.classes, "drawn": reference.drawn}
