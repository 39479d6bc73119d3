"""A saved classifier as a study's teacher."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from locum.cohort.table import normalised_value
from locum.errors import InputError, quoted_list
from locum.tasks.classify.description import Description


@dataclass
class TrainedTeacher:
    described: Description
    has_students_names: bool  # A study's teacher arm is saved with the classes of that study's student.
    class_order: tuple[int, ...] = ()  # Its own number for each of this study's classes.

    @classmethod
    def of(cls, model: Path, columns: list[str]) -> "TrainedTeacher":
        saved = json.loads((model / "model.json").read_bytes())
        described = Description(**saved["description"])
        for each, column in zip(described.preparation.inputs, columns, strict=True):
            each.column = column
        return cls(described, saved["arm"] == "teacher")

    def match_classes(self, ours: Mapping[str, int], its_tables: Mapping[str, int]) -> None:
        """Both give this study's number for each name."""
        numbers, classes = ours if self.has_students_names else its_tables, self.described.classes
        meant = [numbers.get(normalised_value(name), -1) for name in classes]
        if sorted(meant) != list(range(len(ours))):
            raise InputError(
                f"--teacher-model knows the classes {quoted_list(classes)}, and needs to know {quoted_list(numbers)}. Rename them"
                " in the table."
            )
        self.class_order = tuple(map(meant.index, range(len(ours))))
