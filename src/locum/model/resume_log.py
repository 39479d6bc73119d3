"""Logs the rows that a prediction has finished, so that the same command resumes where it stopped."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from locum.cohort.output import create_folder, file_stem, require_unused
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
        is_valid = entry and entry["key"] == key and self._outputs(entry["result"]) == entry["outputs"]
        return entry["result"] if entry and is_valid else None

    def remove_outputs(self, case: str) -> None:
        """Delete a stale row's files, so that none is left beside a new row that failed or has fewer."""
        for name in self._outputs(self._entries[case]["result"]) if case in self._entries else ():
            with handle_write_errors(file := self._path.with_name(name)):
                file.unlink()

    def add(self, key: str, result: Json) -> None:
        with handle_write_errors(self._path), self._path.open("a") as file:
            entry = {"key": key, "result": result, "outputs": self._outputs(result)}
            file.write("\n" + json.dumps({result["case"]: entry}))

    def _outputs(self, result: Json) -> dict[str, int]:
        """Give the checksum of each file that a row names. A task names its files after the case."""
        found, stem = {}, file_stem(result["case"])
        for name in result.values():
            if isinstance(name, str) and name.startswith(stem):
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
