"""Preprocessed scans on disk, named by their content and their plan, so that studies share them."""

import json
import secrets
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_json

from locum.cohort.patients import Case
from locum.errors import InputError, Problems, StorageError
from locum.files import OWNER_ONLY, file_lock, handle_write_errors
from locum.progress import Progress

PREPROCESSING_VERSION = 3  # Raise it whenever the same plan would give other arrays, or stale ones will be served.
SCANS = "scans"
CHECKSUMS = "checksums.json"  # It is written last, and its modification time is the entry's last use.
ENTRIES = "/".join("[0-9a-f]" * digits for digits in (2, 30))
SAMPLED = 3  # The space for all entries is estimated from this many.
OPENING = threading.Lock()  # NumPy parses a header with `ast`, which is not thread-safe before Python 3.11.8.

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """How to compute a case's cached arrays. `key` holds everything besides the case's content that they depend on."""

    key: Any
    compute: Callable[[Case], Arrays]

    @classmethod
    def of(cls, name: str, function: Callable[..., Arrays], *arguments: Any) -> "Recipe":
        """Make the recipe `function(row, *arguments)`. The arguments, such as sections of the plan, are its key."""
        return cls([name, *arguments], lambda case: function(case.row, *arguments))


@dataclass(frozen=True)
class Cache:
    """Gives a case's preprocessed scans as `cache[case]`, and its other arrays as `cache.part(name)[case]`."""

    folder: Path
    contents: Mapping[Case, Mapping[str, str]]  # The digests of everything that is read of each case.
    recipes: Mapping[Case, Recipe]
    name: str = SCANS
    _entries: dict[Case, Path] = field(default_factory=dict)

    def part(self, name: str) -> "Cache":
        return replace(self, name=name)

    def fill(self, progress: Progress) -> None:
        """Compute the entries that are missing or damaged, and raise the faults of all that cannot be computed."""
        problems, cases = Problems(), list(self.recipes)

        def store(case: Case) -> None:
            with problems.collecting():
                self.store(case)

        missing = [case for case in cases if not (self.entry(case) / CHECKSUMS).exists()]
        sampled = missing[:: len(missing) // SAMPLED + 1]
        for case in sampled:
            store(case)
        if sizes := [size for case in sampled if (size := _size(self.entry(case)))]:
            require_space(
                self.folder, np.mean(sizes) * (len(missing) - len(sampled)), "The preprocessed scans", "--cache"
            )
        start = secrets.randbelow(len(cases) + 1)  # Jobs that start together begin at other cases, and share the work.
        progress.in_parallel("Preprocessing", store, [*cases[start:], *cases[:start]])
        problems.found.sort()
        problems.raise_any()

    def store(self, case: Case) -> None:
        """Compute a case's entry unless an intact one is there, and mark it as used now."""
        if not _is_intact(entry := self.entry(case)):
            with handle_write_errors(self.folder):
                with suppress(FileExistsError):  # A folder that was there may have a .gitignore of the user's.
                    self.folder.mkdir(OWNER_ONLY, parents=True)
                    (self.folder / ".gitignore").write_text("*\n")
                entry.parent.mkdir(OWNER_ONLY, exist_ok=True)
            with file_lock(entry.parent / ".lock"):
                if not _is_intact(entry):
                    _write(entry, self.recipes[case].compute(case))
        with suppress(OSError):  # A cache that is complete may be read-only.
            (entry / CHECKSUMS).touch()

    def entry(self, case: Case) -> Path:
        """Give the folder of a case's arrays."""
        if case not in self._entries:
            content = [PREPROCESSING_VERSION, self.recipes[case].key, sorted(self.contents[case].items())]
            key = sha256(to_json(content)).hexdigest()
            self._entries[case] = self.folder / key[:2] / key[2:32]
        return self._entries[case]

    def __getitem__(self, case: Case) -> np.ndarray:
        try:
            with OPENING:
                return np.load(f"{self.entry(case)}/{self.name}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise StorageError(
                f"The cache {self.folder} was damaged or removed while in use. Run the same command again, to mend it"
                " and go on."
            ) from error


def prune(folder: Path, days: float) -> tuple[int, int, int]:
    """Delete the entries that no study has used for so many days, and nothing else.

    Returns:
        The number of entries deleted, their size in bytes, and the number kept.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the cache: locum-cache beside your runs, or your --cache.")
    entries = [each for each in folder.glob(ENTRIES) if not each.is_symlink() and any(each.glob("*.npy"))]
    entries = [
        each for each in entries if all(file.suffix == ".npy" or file.name == CHECKSUMS for file in each.iterdir())
    ]
    stale = [each for each in entries if all(time.time() - f.stat().st_mtime >= days * 86_400 for f in each.iterdir())]
    size = sum(map(_size, stale))
    for entry in stale:
        with file_lock(entry.parent / ".lock"), handle_write_errors(entry):
            shutil.rmtree(entry)
    return len(stale), size, len(entries) - len(stale)


def require_space(folder: Path, needed: float, what: str, option: str) -> None:
    """Refuse to go on if the folder's disk has fewer than `needed` bytes free."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"{what} need about {needed / 1e6:,.0f} MB, and {folder} has {free / 1e6:,.0f} MB free. Free some space, or"
            f" choose another {option}."
        )


def _write(entry: Path, arrays: Arrays) -> None:
    with handle_write_errors(entry):
        entry.mkdir(exist_ok=True)
        for name, array in arrays.items():
            np.save(entry / f"{name}.npy", array)
        (entry / CHECKSUMS).write_text(json.dumps(_checksums(entry)))


def _is_intact(entry: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((entry / CHECKSUMS).read_bytes()) == _checksums(entry)
    return False


def _checksums(entry: Path) -> dict[str, int]:
    return {path.name: zlib.crc32(path.read_bytes()) for path in entry.glob("*.npy")}


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.glob("*"))
