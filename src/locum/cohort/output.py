"""Output folders and files, written safely even though case names and cells come from the user."""

import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from locum.errors import InputError
from locum.files import OWNER_ONLY, atomic_write, write_bytes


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


def file_stem(case: str) -> str:
    """Return a safe file name that is unique to the case, even on a case-insensitive file system."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", case):
        return case
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", case).strip("_-")[:60] or "case"
    return f"{readable}.{sha256(case.encode()).hexdigest()[:10]}"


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
