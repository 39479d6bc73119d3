"""Logs the rows that a prediction has finished, so that the same command resumes where it stopped."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from locum.cohort.output import create_folder, require_unused
from locum.cohort.table import Row
from locum.errors import InputError
from locum.files import file_lock, handle_write_errors, partial_path, write_bytes
from locum.progress import Progress
from locum.tasks.contract import Json

LOG, LOCK = ".unfinished", ".lock"


class ResumeLog:
    """A file with a line for each finished row, after one for the model and options. A truncated line is skipped."""

    def __init__(self, path: Path, identity: str, columns: Sequence[str]) -> None:
        self._path, self._columns, self.finished = path, columns, dict[str, Json]()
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
                self.finished |= json.loads(line)

    def key(self, row: Row) -> str:
        """Give a digest of the row's cells, and of the size and modification time of their files."""
        cells: list[object] = [row.case]
        for column in filter(row.__getitem__, self._columns):
            cells.append((column, row[column]))
            with suppress(OSError):
                found = Path(str(row.path(column)).partition("#")[0]).stat()
                cells.append((found.st_size, found.st_mtime_ns))
        return sha256(repr(cells).encode()).hexdigest()

    def add(self, key: str, result: Json) -> None:
        with handle_write_errors(self._path), self._path.open("a") as file:
            file.write("\n" + json.dumps({key: result}))


@contextmanager
def open_resume_log(folder: Path, identity: str, columns: Sequence[str], progress: Progress) -> Iterator[ResumeLog]:
    """Open the log of a folder that is new, empty or unfinished. The log is removed when all is done."""
    path = folder / LOG

    def require_ours() -> None:
        ours = {folder / LOCK, partial_path(path)}
        if not path.exists() and not (folder.is_dir() and set(folder.iterdir()) <= ours):
            require_unused(folder)

    require_ours()
    create_folder(folder)
    with file_lock(folder / LOCK, progress):
        try:
            require_ours()
            yield ResumeLog(path, identity, columns)
            path.unlink()
        finally:
            if not path.exists():
                with suppress(OSError):  # Windows removes it on release.
                    (folder / LOCK).unlink()
