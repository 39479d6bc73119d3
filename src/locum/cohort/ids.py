"""Recognises patient ids outside the column `patient`, and says when they cannot be trusted."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from locum.errors import InputError, quoted_list

DICOM = "DICOM's PatientID"
REMEDY = "Add a column named 'patient' with each row's true id, or with its case's name if all are different people."
_ID = "(id|identifier|uid|no|nr|num|number|code|key)"
# Without a suffix, `pt` is a PET scan and `sub` a subtraction image.
ID_COLUMN = re.compile(
    "(anon|anonymous|anonymi[sz]ed|pseudo|dicom|study|unique)?"
    f"((patient|subject|subj|participant|person|individual)s?{_ID}?|(pat|pt|sub|animal){_ID}|id(patient|subject))"
    f"|pid|usubjid|mrn{_ID}?|(medicalrecord|hospital|nhs)(no|number)"
)
NAME_COLUMN = re.compile("(patient|subject|participant)s?name")
PLACEHOLDER = re.compile(r"anon(ymous|ymi[sz]ed)?|unknown|none|null|nan?|missing|removed|noid|patient(id)?|x*|00+")
MANY_ROWS = 10


def id_column(columns: Mapping[str, Sequence[str]]) -> str:
    """Choose the column of patient ids, given each column's normalised cells. It is "" if there is none."""
    if "patient" in columns:
        return "patient"
    filled = sorted((name for name in columns if any(columns[name])), key=lambda name: (columns[name].count(""), name))
    found = [name for name in filled if ID_COLUMN.fullmatch(_letters(name))]
    found = found or [name for name in filled if NAME_COLUMN.fullmatch(_letters(name))]
    if len({_grouping(columns[name]) for name in found}) > 1:
        raise InputError(
            f"the columns {quoted_list(found)} look like patient ids, but group the rows differently. Rename the right"
            " one to 'patient'."
        )
    if found and (doubts := list(doubtful_ids(columns[found[0]], f"the column '{found[0]}'"))):
        raise InputError(*doubts)
    return found[0] if found else ""


def doubtful_ids(ids: Sequence[str], source: str) -> Iterator[str]:
    """Give a problem for each id of a table's rows that seems to stand for several people."""
    for value, count in Counter(filter(None, ids)).items():
        is_common = count == len(ids) or count >= max(MANY_ROWS, len(ids) / 2)
        if count > 1 and (is_common or PLACEHOLDER.fullmatch(_letters(value))):
            yield f"{source} is '{value}' in {count} of {len(ids)} rows, which may not be one person. {REMEDY}"


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _grouping(ids: Sequence[str]) -> tuple[int, ...]:
    first: dict[str, int] = {}
    return tuple(first.setdefault(value, index) if value else index for index, value in enumerate(ids))
