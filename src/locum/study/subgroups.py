"""Groups the cases by a column, for the results by subgroup and for the table of the cohort."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from locum.cohort.patients import Case
from locum.cohort.table import normalised_name, normalised_value, parse_number
from locum.errors import InputError
from locum.evidence.estimates import Outcomes, estimate
from locum.tasks.contract import Json, Scorer

MIN_SUBGROUP = 5  # Patients. A smaller group shows nothing, and its name or its figures could point to a person.
POOLED, EMPTY = "(smaller groups)", "(empty)"
MAX_BINS = 4
MAX_CODES = 20  # A column with more distinct numbers than this is a measurement, and not a code such as a site's.
ALWAYS_DESCRIBED = ("age", "sex")


def group_cases(column: str, cases: Sequence[Case], patients: np.ndarray, *, bins: bool = True) -> dict[str, list[int]]:
    """Give the indices of the cases with each value. Measurements go into bins, and small groups are pooled."""
    names = {index: case.row[column] or EMPTY for index, case in enumerate(cases)}
    by_value: dict[str, list[int]] = defaultdict(list)
    for index in sorted(names, key=lambda index: _in_order(names[index])):
        by_value[normalised_value(names[index])].append(index)
    groups = {names[min(members)]: members for members in by_value.values()}
    if bins and (numbers := _measurements(column, cases, patients)):
        groups = _bins(numbers, patients) | {name: each for name, each in groups.items() if each[0] not in numbers}
    kept: dict[str, list[int]] = defaultdict(list)
    for name, members in groups.items():
        kept[name if len(set(patients[members])) >= MIN_SUBGROUP else POOLED] += members
    return dict(sorted(kept.items(), key=lambda group: group[0] in (POOLED, EMPTY)))


def describe_subgroups(
    columns: Sequence[str],
    cases: Sequence[Case],
    outcomes: Mapping[str, Outcomes],
    scorer: Scorer,
    split_by: str | None = None,
) -> Json:
    """Estimate the metrics for each group of each column. `outcomes` are those of the arms tested on `cases`."""
    if not outcomes:
        return {}
    patients = next(iter(outcomes.values())).patients

    def describe(members: list[int]) -> Json:
        count, hidden = len(set(patients[members])), dict.fromkeys(("value", "low", "high"))
        arms = {
            arm: estimate(each.take(np.sort(members)), scorer.metrics, scorer.ranges())
            if count >= MIN_SUBGROUP
            else dict.fromkeys(scorer.metric_names, hidden)
            for arm, each in outcomes.items()
        }
        return {"cases": len(members), "patients": count, "arms": arms}

    return {
        column: {
            name: describe(members)
            for name, members in group_cases(column, cases, patients, bins=not _is(column, split_by)).items()
        }
        for column in columns
    }


def describe_characteristics(
    columns: Sequence[str], cases: Sequence[Case], patients: np.ndarray, split_by: str | None = None
) -> Json:
    """Build the table of the cohort: a row for each characteristic, and a cell for all cases and for each stratum."""
    strata = {name: [at for at, case in enumerate(cases) if case.stratum.name == name] for _, name in _strata(cases)}
    is_large = [len(set(patients[members])) >= MIN_SUBGROUP for members in strata.values()]
    # Beside the total, the other strata would give a small one away.
    parts = [list(range(len(cases))), *(strata.values() if len(strata) > 1 and all(is_large) else ())]

    def quartiles(numbers: Mapping[int, float], part: Sequence[int]) -> str:
        known = [index for index in part if index in numbers]
        if len(set(patients[known])) < MIN_SUBGROUP:
            return ""
        low, median, high = (_short(each) for each in np.quantile([numbers[at] for at in known], (0.25, 0.5, 0.75)))
        return f"{median} ({low} to {high})"

    def counts(members: Sequence[int]) -> list[str]:
        return [f"{(count := len(set(members) & set(part)))} ({count / len(part):.0%})" for part in parts]

    rows = [
        ("Cases", [str(len(part)) for part in parts]),
        ("Patients", [str(len(set(patients[part]))) for part in parts]),
    ]
    usual = [name for name in ALWAYS_DESCRIBED if not any(_is(name, column) for column in columns)]
    for column in [*(name for name in usual if any(case.row[name] for case in cases)), *columns]:
        if numbers := {} if _is(column, split_by) else _measurements(column, cases, patients):
            rows.append((f"{column}, median (quartiles)", [quartiles(numbers, part) for part in parts]))
            unknown = [index for index in parts[0] if index not in numbers]
            rows += [(f"{column}: unknown", counts(unknown))] if unknown else []
        else:
            groups = group_cases(column, cases, patients, bins=False)
            rows += [(f"{column}: {name}", counts(members)) for name, members in groups.items()]
    for column in dict.fromkeys(column for case in cases for column in case.signatures):
        scans = {at: case.signatures[column].stats for at, case in enumerate(cases) if column in case.signatures}
        spacings = {at: scan.spacing for at, scan in scans.items() if scan.spacing}
        for title, side in (("finest", min), ("coarsest", max)) if spacings else ():
            numbers = {at: side(spacing) for at, spacing in spacings.items()}
            rows.append(
                (f"{column}: {title} spacing in mm, median (quartiles)", [quartiles(numbers, p) for p in parts])
            )
    return {"columns": ["All", *strata][: len(parts)], "rows": [{"name": name, "cells": cells} for name, cells in rows]}


def _strata(cases: Sequence[Case]) -> list[tuple[int, str]]:
    return sorted({case.stratum for case in cases})


def _is(column: str, other: str | None) -> bool:
    return normalised_name(column) == normalised_name(other or "")


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), normalised_value(name))


def _short(number: float) -> str:
    return f"{float(f'{number:.3g}'):g}"


def _measurements(column: str, cases: Sequence[Case], patients: np.ndarray) -> dict[int, float]:
    """Give the number of each case that has one, if the column holds a measurement. Ids and codes are not one."""
    if _is(column, "case") or _is(column, cases[0].row.id_column):
        return {}
    numbers, by_value = {}, defaultdict(set)
    for index, case in enumerate(cases):
        with suppress(InputError):
            numbers[index] = parse_number(case.row[column])
            by_value[numbers[index]].add(patients[index])
    if 2 * len(numbers) <= sum(bool(case.row[column]) for case in cases) or len(by_value) <= MAX_BINS + 1:
        return {}
    pooled = sum(len(by_value[number]) < MIN_SUBGROUP for number in numbers.values())
    return numbers if len(by_value) > MAX_CODES or 4 * pooled > len(numbers) else {}


def _bins(numbers: Mapping[int, float], patients: np.ndarray) -> dict[str, list[int]]:
    """Cut the numbers near their quantiles, at the roundest edges that leave every bin enough patients."""
    indices, values = np.array(list(numbers)), np.array(list(numbers.values()))
    for count in range(MAX_BINS, 1, -1):
        quantiles = np.quantile(values, np.arange(1, count) / count)
        unit = 10.0 ** np.ceil(np.log10(np.ptp(values)))
        for step in (unit * 10.0**-power * share for power in range(1, 6) for share in (1, 0.5)):
            edges = [-np.inf, *(float(f"{edge:z.12g}") for edge in np.round(quantiles / step) * step), np.inf]
            members = [indices[(low <= values) & (values < high)] for low, high in pairwise(edges)]
            if all(
                len(set(patients[each])) >= MIN_SUBGROUP and 2 * count * len(each) >= len(values) for each in members
            ):
                names = [f"{low:.12g} to under {high:.12g}" for low, high in pairwise(edges[1:-1])]
                names = [f"under {edges[1]:.12g}", *names, f"{edges[-2]:.12g} or more"]
                return {name: each.tolist() for name, each in zip(names, members, strict=True)}
    return {"(any number)": indices.tolist()}
