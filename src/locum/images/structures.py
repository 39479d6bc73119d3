"""A mask in memory: a label map whose values may stand for named structures, which may overlap."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property

import numpy as np
from scipy import ndimage

from locum.images.scan import Kind, Scan

VOXELS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Crop:
    """One structure within its bounding box. A hundred of these fit in memory, where whole volumes would not."""

    corner: tuple[int, ...] = (0, 0, 0)
    inside: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0), bool))

    @classmethod
    def of(cls, array: np.ndarray, corner: Sequence[int] = (0, 0, 0)) -> "Crop":
        """Crop an array with three axes, which itself starts at `corner`, to its non-zero values."""
        box = bounding_box(array)
        return cls(tuple(int(at + side.start) for at, side in zip(corner, box, strict=True)), array[box] != 0)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + side) for at, side in zip(self.corner, self.inside.shape, strict=True))

    def parts(self) -> Iterator["Crop"]:
        """Split along the last axis, which keeps the temporary arrays of a large structure small."""
        step = max(1, VOXELS_AT_ONCE // max(1, self.inside[..., :1].size))
        for start in range(0, self.inside.shape[2], step):
            yield Crop((*self.corner[:2], self.corner[2] + start), self.inside[..., start : start + step])


def bounding_box(array: np.ndarray) -> tuple[slice, ...]:
    """Give the smallest box that holds an array's non-zero values. It has no size if there are none."""
    box = [slice(None)] * array.ndim
    for axis in np.argsort(np.abs(array.strides))[::-1].tolist():
        filled = np.flatnonzero(array[tuple(box)].any(axis=tuple(set(range(array.ndim)) - {axis})))
        box[axis] = slice(int(filled[0]), int(filled[-1]) + 1) if len(filled) else slice(0, 0)
    return tuple(box)


@dataclass(frozen=True, eq=False)
class Mask(Scan):
    """A label map. If its file names structures, each value of `array` stands for one combination of them."""

    names: tuple[str, ...] | None = None  # Every structure that the file declares, empty or not. None if unnamed.
    members: Mapping[int, frozenset[str]] = field(default_factory=dict)  # The names that each value but 0 stands for.
    series: str = ""  # The UID of the scan's DICOM series, if the file says that it was drawn on that.

    @classmethod
    def of_structures(cls, structures: Iterable[tuple[str, np.ndarray]], like: Scan) -> "Mask":
        """Combine named boolean arrays on the grid of `like`, one at a time. Those of one name are united."""
        return cls.of_crops(((name, Crop.of(inside.reshape(like.shape))) for name, inside in structures), like)

    @classmethod
    def of_crops(cls, structures: Iterable[tuple[str, Crop]], like: Scan) -> "Mask":
        """Combine named crops of the grid of `like`, in a time that follows their sizes and not the grid's."""
        array, names = np.zeros(like.shape, np.uint8, order="F"), dict[str, int]()
        combinations, values, voxels = [frozenset[int]()], {frozenset[int](): 0}, Counter[int]()
        for name, crop in structures:
            index = names.setdefault(name, len(names))
            for part in crop.parts():
                before = array[part.box].T[part.inside.T]  # Transposed, so that memory is walked in order.
                counts = np.bincount(before)
                after = np.zeros(len(counts), int)
                for value in np.flatnonzero(counts).tolist():
                    if (combination := combinations[value] | {index}) not in values:
                        values[combination] = len(combinations)
                        combinations.append(combination)
                    after[value] = values[combination]
                    voxels[value] -= counts[value]
                    voxels[values[combination]] += counts[value]
                array = array.astype(np.min_scalar_type(len(values)), copy=False)
                array[part.box].T[part.inside.T] = after.astype(array.dtype)[before]
        used = [value for value in range(1, len(values)) if voxels[value]]
        if len(used) < len(values) - 1:  # A later structure covered all of some combination.
            array = np.searchsorted([0, *used], range(len(values))).astype(np.min_scalar_type(len(used)))[array]
        return cls.of_classes(array, list(names), [combinations[value] for value in used], like)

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

    def crops(self) -> Iterator[tuple[str, Crop]]:
        """Yield each structure's name, or else its number, with its crop of `channels[0]`."""
        labels = self.channels[0]
        if self.names is None:
            whole = bounding_box(labels)
            for value in filter(None, np.unique(labels[whole]).tolist()):
                yield str(value), Crop.of(labels[whole] == value, [side.start for side in whole])
            return
        boxes = ndimage.find_objects(labels.T, max(self.members, default=1))
        for name in self.names:
            values = [value for value, names in self.members.items() if name in names and boxes[value - 1]]
            if not values:
                yield name, Crop()
                continue
            sides = np.array([[(side.start, side.stop) for side in boxes[value - 1][::-1]] for value in values])
            corner, is_member = sides[..., 0].min(axis=0).tolist(), np.isin(range(len(boxes) + 1), values)
            yield name, Crop(tuple(corner), is_member[labels[tuple(map(slice, corner, sides[..., 1].max(axis=0)))]])

    @cached_property
    def segments(self) -> dict[str, np.ndarray]:
        """Give each structure's name, or else its number, and a boolean array shaped like `array`."""
        found = {}
        for name, crop in self.crops():
            whole = np.zeros(self.shape, bool, order="F")  # The system gives it memory only where it is written to.
            whole[crop.box] = crop.inside
            found[name] = whole.reshape(self.array.shape)
        return found


@cache
def structure_key(name: str) -> str:
    """Give the form in which names are compared: letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def matches(name: str, pattern: str) -> bool:
    """Say whether a structure's name fits a pattern, in which `*` stands for any text."""
    return fnmatchcase(structure_key(name), re.sub(r"([\[?])", r"[\1]", structure_key(pattern)))
