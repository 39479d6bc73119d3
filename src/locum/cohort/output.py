"""Output folders and files, written safely even though case names and cells come from the user."""

import csv
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from locum.errors import InputError
from locum.files import OWNER_ONLY, atomic_write, write_bytes

MAX_NAME_BYTES = 100  # This leaves room for an ending and a folder within Windows' 260 characters.
RESERVED_NAME = re.compile(r"con|prn|aux|nul|(com|lpt)[\d¹²³]", re.IGNORECASE)  # Windows' devices, with any ending.


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and Locum overwrites nothing. Choose another --out, or remove it.")


def create_folder(folder: Path, *, private: bool = False) -> None:
    """Make a folder. Only its owner may list a `private` one, since its files are named after cases."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if private:
            with suppress(PermissionError):  # Some shared drives have no modes.
                folder.chmod(OWNER_ONLY)
    except OSError as error:
        raise InputError(f"{folder} cannot be created ({error.strerror}). Choose another --out.") from error


def file_stems(cases: Iterable[str]) -> dict[str, str]:
    """Give each case of one table the name of its files, to which tasks add endings such as `.score.nii.gz`.

    That is the case's own name, unless it is unsafe on some system, or its files could be another case's where letter
    case is ignored. It then gets a hash.
    """
    keys = {case: _folded(case) for case in cases}
    counts, hashed = Counter(keys.values()), {_folded(_hashed(case)) for case in keys}

    def is_free(case: str, key: str) -> bool:
        if key in hashed or (counts[key] > 1 and case != key):
            return False
        # The mask of the case `a.score` would be the score map of the case `a`.
        starts = (key[: dot.start()] for dot in re.finditer(r"\.(?=[a-z])", key))
        return not any(start in counts or start in hashed for start in starts)

    return {case: case if _is_safe(case) and is_free(case, key) else _hashed(case) for case, key in keys.items()}


def file_stem(name: str) -> str:
    """Give a file name that no other name can have, as for an arm. Run folders hold these, so the rule must stay."""
    return name if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) else _hashed(name)


def _is_safe(name: str) -> bool:
    is_plain = re.fullmatch(r"\w[\w .,+()-]*(?<![ .])", name) and len(name.encode()) <= MAX_NAME_BYTES
    return bool(is_plain) and not RESERVED_NAME.fullmatch(name.partition(".")[0].rstrip())


def _hashed(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:60] or "case"
    readable += "_" * bool(RESERVED_NAME.fullmatch(readable))
    return f"{readable}.{sha256(name.encode()).hexdigest()[:10]}"


def _folded(name: str) -> str:
    """Give the form in which Windows and macOS take two names for one."""
    return unicodedata.normalize("NFC", name.upper().casefold())


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str], *, public: bool = False) -> None:
    with atomic_write(path, public=public) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_safe_cell, columns))
        writer.writerows([_safe_cell(row.get(column, "")) for column in columns] for row in rows)


def write_json(path: Path, content: Any, *, public: bool = False) -> None:
    write_bytes(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode(), b"\n", public=public)


def read_versioned(path: Path, newest: int, hint: str) -> dict[str, Any]:
    """Read one of Locum's JSON files, and reject it if its format version is above `newest`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        is_newer = content["format"] > newest
    except FileNotFoundError:
        raise InputError(f"{path.parent} has no {path.name}. {hint}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). {hint}") from error
    if is_newer:
        raise InputError(f"{path} has format {content['format']}, and this Locum reads up to {newest}. Upgrade Locum.")
    return content


def _safe_cell(value: Any) -> Any:
    """Blank a NaN, and prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    is_formula = isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) and not re.fullmatch(r"-\d+", value)
    return f"'{value}" if is_formula else value
