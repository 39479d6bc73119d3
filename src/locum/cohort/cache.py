"""Prepared scans on disk, so that each is preprocessed once and memory does not grow with the cohort."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from locum.cohort.patients import Case
from locum.errors import Problems
from locum.progress import Progress


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Case, Path] = {}

    def fill(
        self, label: str, cases: Sequence[Case], prepare: Callable[[Case], np.ndarray], progress: Progress
    ) -> list[str]:
        """Prepares and stores the cases, and returns the problems of those that could not be."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for case in cases:
            self._files[case] = self._folder / f"{len(self._files)}.npy"
        problems = Problems()

        def store(case: Case) -> None:
            with problems.gathering():
                np.save(self._files[case], prepare(case))

        progress.in_parallel(label, store, cases)
        return sorted(problems.found)

    def __getitem__(self, case: Case) -> np.ndarray:
        return np.load(self._files[case], mmap_mode="r")
