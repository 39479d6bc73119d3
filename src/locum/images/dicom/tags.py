"""Lookup of a frame's tags, wherever a single-frame or a multi-frame file keeps them."""

from contextlib import suppress
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue


class FrameTags:
    """A tag lookup that tries the frame's own functional groups, then the shared ones, then the header."""

    def __init__(self, header: Dataset, index: int) -> None:
        self.header, self.index = header, index
        per_frame = header.get("PerFrameFunctionalGroupsSequence")
        self.is_enhanced = bool(per_frame)
        self.groups = [*([per_frame[index]] if per_frame else []), *header.get("SharedFunctionalGroupsSequence", [])]

    def __call__(self, name: str, group: str = "") -> Any:
        for item in (*(item for each in self.groups if group for item in each.get(group) or []), self.header):
            if (value := item.get(name)) not in (None, ""):
                return value
        return None

    def number(self, name: str, group: str = "") -> float | None:
        value = self(name, group)
        return None if value is None else float(value)

    def hint(self, name: str, group: str = "") -> float:
        """Give a number that only serves to sort frames, or 0. A malformed one is no reason to refuse a scan."""
        with suppress(TypeError, ValueError):
            return self.number(name, group) or 0.0
        return 0.0

    def items(self, sequence: str) -> list[Dataset]:
        """Give the items of a sequence that is a functional group in some files, and in the header in others."""
        return next((list(each.get(sequence)) for each in (*self.groups, self.header) if each.get(sequence)), [])

    def vector(self, name: str) -> int:
        """Give this frame's entry, from 1, in one of the vectors that index a nuclear medicine file's frames."""
        values = as_list(self.header.get(name))
        return int(values[self.index]) if self.index < len(values) else 0


def as_list(value: Any) -> list[Any]:
    """Give a tag's values as a list. pydicom gives a single one bare."""
    return list(value) if isinstance(value, list | MultiValue) else [] if value in (None, "") else [value]
