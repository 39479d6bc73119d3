"""A mask in memory: a label map whose values may stand for named structures, which may overlap."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from locum.images.scan import Kind, Scan


@dataclass(frozen=True, eq=False)
class Mask(Scan):
    """A label map. If its file names structures, each value of `array` stands for one combination of them."""

    names: tuple[str, ...] | None = None  # Every structure that the file declares, empty or not. None if unnamed.
    members: Mapping[int, frozenset[str]] = field(default_factory=dict)  # The names that each value but 0 stands for.

    @classmethod
    def of_structures(cls, structures: Iterable[tuple[str, np.ndarray]], like: Scan) -> "Mask":
        """Combine named boolean arrays on the grid of `like`, one at a time. Those of one name are united."""
        array, names, values = np.zeros(like.shape, np.int32), dict[str, int](), {frozenset[int](): 0}
        for name, inside in structures:
            index, before = names.setdefault(name, len(names)), array[inside := inside.reshape(like.shape)]
            combinations, after = list(values), np.zeros(len(values), np.int32)
            for value in np.flatnonzero(np.bincount(before)):
                after[value] = values.setdefault(combinations[value] | {index}, len(values))
            array[inside] = after[before]
        return cls.of_classes(array.astype(np.min_scalar_type(len(values))), list(names), list(values)[1:], like)

    @classmethod
    def of_classes(
        cls, classes: np.ndarray, names: Sequence[str], members: Sequence[Iterable[int]], like: Scan
    ) -> "Mask":
        """Name a label map shaped like one channel of `like`. `members` lists, from class 1, indices into `names`."""
        by_value = {value: frozenset(names[index] for index in each) for value, each in enumerate(members, 1)}
        kind: Kind = "volume" if like.kind == "volume" else "photograph"
        array = classes if kind == "volume" else classes[0]
        return cls(kind, array, like.affine, like.in_mm, names=tuple(names), members=by_value)

    def inside(self, name: str) -> np.ndarray:
        """Give one named structure as a boolean array."""
        return np.isin(self.array, [value for value, names in self.members.items() if name in names])

    @property
    def segments(self) -> dict[str, np.ndarray]:
        """Give each structure's name, or else its number, and a boolean array shaped like `array`."""
        if self.names is None:
            return {str(value): self.array == value for value in np.unique(self.array).tolist() if value}
        return {name: self.inside(name) for name in self.names}


def structure_key(name: str) -> str:
    """Give the form in which names are compared: letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def matches(name: str, pattern: str) -> bool:
    """Say whether a structure's name fits a pattern, in which `*` stands for any text."""
    return fnmatchcase(structure_key(name), re.sub(r"([\[?])", r"[\1]", structure_key(pattern)))
