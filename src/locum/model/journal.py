"""The rows that a prediction has finished, so that the same command goes on where it stopped."""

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

JOURNAL, LOCK = ".unfinished", ".lock"


class Journal:
    """Its first line names the model and the options. A line that was cut short is passed over."""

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
        """It changes with the row's cells, and with the size and time of their files."""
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
def journal_in(folder: Path, identity: str, columns: Sequence[str], progress: Progress) -> Iterator[Journal]:
    """The folder must be new, empty or unfinished. The journal is removed when all is done."""
    path = folder / JOURNAL

    def require_ours() -> None:
        ours = {folder / LOCK, partial_path(path)}
        if not path.exists() and not (folder.is_dir() and set(folder.iterdir()) <= ours):
            require_unused(folder)

    require_ours()
    create_folder(folder)
    with file_lock(folder / LOCK, progress):
        try:
            require_ours()
            yield Journal(path, identity, columns)
            path.unlink()
        finally:
            if not path.exists():
                with suppress(OSError):  # Windows removes it on release.
                    (folder / LOCK).unlink()
