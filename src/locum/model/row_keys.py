"""Digests of the files that a row is read from, so that a resumed prediction notices a change without reading them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from locum import __version__
from locum.cohort.table import Row
from locum.errors import InputError
from locum.images.choices import split_choice

MAY_BE_DETACHED = (".mhd", ".nhdr", ".mha", ".nrrd")
MAX_HEADER_BYTES = 2**18


def row_keys(rows: Sequence[Row], columns: Sequence[str], model_version: str) -> list[str]:
    """Give each row a digest of these cells, of the files behind them, and of the versions of Locum and the model."""

    @cache  # Many rows may choose their series from one folder.
    def digest(path: Path) -> str:
        return sha256(repr([file_stamp(file) for file in _source_files(path)]).encode()).hexdigest()

    def key(row: Row) -> str:
        parts = [__version__, model_version]
        for column in filter(row.__getitem__, columns):
            parts += [column, row[column]]
            with suppress(OSError, ValueError, InputError):  # Reading will name the fault.
                parts.append(digest(split_choice(row.path(column))[0]))
        return sha256(repr(parts).encode()).hexdigest()

    return [key(row) for row in rows]


def file_stamp(file: Path) -> tuple[str, int, int, int, int]:
    """Identify a file's version. A copy can keep the size and the modification time, but not the change time."""
    found = file.stat()
    return file.name, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


def _source_files(path: Path) -> list[Path]:
    """List a folder's files, or a file and the data files that its header names."""
    if path.is_dir():
        from locum.images.dicom.frames import files_under

        return files_under(path)
    if path.name.lower().removesuffix(".gz").endswith((".hdr", ".img")):
        from nibabel import Nifti1Pair

        return [Path(str(half.filename)) for half in Nifti1Pair.filespec_to_file_map(path).values()]
    if path.suffix.lower() not in MAY_BE_DETACHED:
        return [path]
    with path.open("rb") as file:
        header = file.read(MAX_HEADER_BYTES).decode(errors="surrogateescape")
    found = re.search(r"^\s*(?:ElementDataFile\s*=|data ?file:)(.*)$", header, re.IGNORECASE | re.MULTILINE)
    if not found or (name := found[1].strip()).upper() == "LOCAL":
        return [path]
    if name.startswith("LIST"):
        files = [path.parent / line.strip() for line in header[found.end() :].splitlines()]
    elif numbered := re.match(r"(.*)%\d*d(\S*)", name):  # As in "slice%03d.raw 1 40 1".
        pattern = path.parent / f"{numbered[1]}*{numbered[2]}"
        files = sorted(pattern.parent.glob(pattern.name))
    else:
        files = [path.parent / name]
    return [path, *filter(Path.is_file, files)]
