"""Prepared scans on disk, so that each is preprocessed once and memory does not grow with the cohort."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

import numpy as np

from locum.cohort.patients import Case
from locum.errors import Problems
from locum.progress import Progress


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Case, Path] = {}
        self._numbers = count()

    def part(self, name: str) -> "Cache":
        """Room for one more array of each case, such as its mask."""
        return Cache(self._folder / name)

    def fill(
        self, label: str, cases: Sequence[Case], prepare: Callable[[Case], np.ndarray], progress: Progress
    ) -> list[str]:
        """Prepares and stores the cases, and returns the problems of those that could not be."""
        problems = Problems()

        def store(case: Case) -> None:
            with problems.gathering():
                self[case] = prepare(case)

        progress.in_parallel(label, store, cases)
        return sorted(problems.found)

    def __setitem__(self, case: Case, array: np.ndarray) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        np.save(self._files.setdefault(case, self._folder / f"{next(self._numbers)}.npy"), array)

    def __getitem__(self, case: Case) -> np.ndarray:
        return np.load(self._files[case], mmap_mode="r")
