"""Logs the rows that a prediction has finished, so that the same command resumes where it stopped."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from locum.cohort.output import create_folder, require_unused
from locum.errors import InputError
from locum.files import file_lock, handle_write_errors, partial_path, write_bytes
from locum.progress import Progress
from locum.tasks.contract import Json

LOG, LOCK = ".unfinished", ".lock"


class ResumeLog:
    """A file with a line for each finished row, after one for the model and options. A truncated line is skipped."""

    def __init__(self, path: Path, identity: str) -> None:
        self._path, self._entries = path, dict[str, Json]()  # The latest for each case.
        if not path.exists():
            write_bytes(path, identity.encode())
        first, *lines = path.read_bytes().split(b"\n")
        if first != identity.encode():
            raise InputError(
                f"{path.parent} holds unfinished predictions of another model, or with other options. Repeat that"
                " command, or choose another --out."
            )
        for line in lines:
            with suppress(ValueError):
                self._entries |= json.loads(line)

    def finished(self, case: str, key: str) -> Json | None:
        """Give a case's row if it was made under this key, and its output files are as they were written."""
        entry = self._entries.get(case)
        is_valid = entry and entry["key"] == key and self._checksums(entry["outputs"]) == entry["outputs"]
        return entry["result"] if entry and is_valid else None

    def remove_outputs(self, cases: Iterable[str]) -> None:
        """Delete stale rows' files, so that none is left beside a new row that failed or has fewer."""
        for case in filter(self._entries.get, cases):
            for name in self._checksums(self._entries[case]["outputs"]):
                with handle_write_errors(file := self._path.with_name(name)):
                    file.unlink()
            self._append(case, {})

    def add(self, key: str, result: Json, stem: str) -> None:
        """Record a finished row. Its files are those cells that start with `stem`."""
        names = [name for name in result.values() if isinstance(name, str) and name.startswith(stem)]
        self._append(result["case"], {"key": key, "result": result, "outputs": self._checksums(names)})

    def _append(self, case: str, entry: Json) -> None:
        with handle_write_errors(self._path), self._path.open("a") as file:
            file.write("\n" + json.dumps({case: entry}))

    def _checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Give the checksum of each of these files that exists."""
        found = {}
        for name in names:
            with suppress(OSError, ValueError):
                found[name] = zlib.crc32(self._path.with_name(name).read_bytes())
        return found


@contextmanager
def open_resume_log(folder: Path, identity: str, progress: Progress) -> Iterator[ResumeLog]:
    """Open the log of a folder that is new, empty or unfinished. The log is removed when all is done."""
    path = folder / LOG

    def require_ours() -> None:
        ours = {folder / LOCK, partial_path(path)}
        if not path.exists() and not (folder.is_dir() and set(folder.iterdir()) <= ours):
            require_unused(folder)

    require_ours()
    create_folder(folder, private=True)
    with file_lock(folder / LOCK, progress):
        try:
            require_ours()
            yield ResumeLog(path, identity)
            path.unlink()
        finally:
            if not path.exists():
                with suppress(OSError):  # Windows removes it on release.
                    (folder / LOCK).unlink()
