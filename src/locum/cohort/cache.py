"""Prepared scans on disk, named by their content, so that studies share them and memory does not grow with a cohort."""

import json
import secrets
import shutil
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.patients import Case
from locum.errors import Problems, StorageError
from locum.files import file_lock, handle_write_errors
from locum.progress import Progress

SCANS = "scans"
CHECKSUMS = "checksums.json"  # Written last. An entry without it is unfinished.
PRIVATE = 0o700
SAMPLED = 3  # Entries that are made before the space for all is reckoned.
OPENING = threading.Lock()  # NumPy parses a header with `ast`, which two threads can derail before Python 3.11.8.

Prepare = Callable[[Case], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Cache:
    """One array of each case, which is its scans unless another `part` is asked for."""

    folder: Path
    contents: Mapping[Case, Mapping[str, str]]  # Digests of all that is read of each case.
    name: str = SCANS
    entries: dict[Case, Path] = field(default_factory=dict)

    def part(self, name: str) -> "Cache":
        return replace(self, name=name)

    def fill(
        self, label: str, cases: Sequence[Case], recipe: Callable[[Case], Any], prepare: Prepare, progress: Progress
    ) -> list[str]:
        """Prepares the cases that are missing or damaged, and returns the problems of those that could not be.

        `recipe` gives, as JSON, everything besides a case's content that its arrays depend on.
        """
        problems, wanted = Problems(), {case: self._entry(case, recipe(case)) for case in cases}

        def store(case: Case) -> None:
            with problems.collecting():
                self.store(case, recipe(case), prepare)

        missing = [case for case, entry in wanted.items() if not (entry / CHECKSUMS).exists()]
        sampled = missing[:: len(missing) // SAMPLED + 1]
        for case in sampled:
            store(case)
        if sizes := [
            sum(each.stat().st_size for each in wanted[case].iterdir()) for case in sampled if case in self.entries
        ]:
            require_space(self.folder, np.mean(sizes) * (len(missing) - len(sampled)), "The prepared scans", "--cache")
        # Jobs that start together each begin somewhere else, and so share the work.
        start = secrets.randbelow(len(cases) + 1)
        progress.in_parallel(label, store, [*cases[start:], *cases[:start]])
        return sorted(set(problems.found))

    def store(self, case: Case, recipe: Any, prepare: Prepare) -> None:
        entry = self._entry(case, recipe)
        if not _is_whole(entry):
            with handle_write_errors(self.folder):
                with suppress(FileExistsError):  # A folder that was there may have a .gitignore of the user's.
                    self.folder.mkdir(PRIVATE, parents=True)
                    (self.folder / ".gitignore").write_text("*\n")
                entry.parent.mkdir(PRIVATE, exist_ok=True)
            with file_lock(entry.parent / ".lock"):
                if not _is_whole(entry):
                    _write(entry, prepare(case))
        self.entries[case] = entry

    def _entry(self, case: Case, recipe: Any) -> Path:
        key = sha256(json.dumps([_code_digest(), recipe, self.contents[case]], sort_keys=True).encode()).hexdigest()
        return self.folder / key[:2] / key[2:32]

    def __getitem__(self, case: Case) -> np.ndarray:
        try:
            with OPENING:
                return np.load(f"{self.entries[case]}/{self.name}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise StorageError(
                f"The cache {self.folder} was damaged or removed while in use. Run the same command again, to mend it"
                " and go on."
            ) from error


def require_space(folder: Path, needed: float, what: str, option: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"{what} need about {needed / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB free. Free some space, or"
            f" choose another {option}."
        )


def _write(entry: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with handle_write_errors(entry):
        entry.mkdir(exist_ok=True)
        for name, array in arrays.items():
            np.save(entry / f"{name}.npy", array)
        (entry / CHECKSUMS).write_text(json.dumps(_checksums(entry)))


def _is_whole(entry: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((entry / CHECKSUMS).read_bytes()) == _checksums(entry)
    return False


def _checksums(entry: Path) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in entry.glob("*.npy")}


@cache
def _code_digest() -> str:
    """So that no entry outlives a change to how it is prepared."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
