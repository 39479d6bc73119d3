"""Converts between the values and names in users' masks, and the class numbers that networks learn.

A structure is what is learned and scored: one label, or a region of several. A class is a combination of structures
that occurs in a voxel, so that one label map holds structures that are nested or that overlap.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from locum.errors import InputError, quoted_list
from locum.images.geometry import regrid
from locum.images.masks import MAX_LABELS, drawn_slices
from locum.images.scan import Scan
from locum.images.structures import Mask, matches, structure_key
from locum.preprocessing.plan import Section
from locum.preprocessing.resampling import Grid

IGNORE = 255  # The class of a voxel whose label is unknown.
BINARY = (1, 255)  # Either means "foreground", according to the program that saved the mask.
Missing = Literal["absent", "undrawn"]
LACKING = (
    "If the patient has none, give --missing-structures absent. If it was not drawn, give --missing-structures undrawn."
    " If it has another name there, merge the names, as in --structures gtv=GTV-1+gtv_mass."
)


@dataclass(frozen=True)
class MaskContents:
    """What a mask holds, without its voxels."""

    values: Collection[int]  # Those that occur, besides 0.
    names: tuple[str, ...] | None  # As in `Mask`.
    members: Mapping[int, frozenset[str]]

    @classmethod
    def of(cls, mask: Mask) -> "MaskContents":
        return cls(np.unique(mask.array[mask.array != 0]).tolist(), mask.names, mask.members)

    @property
    def filled(self) -> set[str]:
        """Give the names of the structures that are not empty."""
        return {name for value in self.values for name in self.members.get(value, ())}


@dataclass(frozen=True, eq=False)
class Reference:
    """A mask as a model reads it."""

    classes: np.ndarray  # It is `IGNORE` where the labels are unknown.
    members: np.ndarray  # As in `Labels`.
    drawn: np.ndarray  # For each structure, whether the mask shows where it is, or that it is absent.


class Label(Section):
    """One thing that is drawn, with its values in numbered masks and its names in named ones."""

    name: str
    values: tuple[PositiveInt, ...] = ()
    spellings: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()  # Further spellings that the user gave, in which `*` stands for any text.

    def is_among(self, names: Collection[str]) -> bool:
        is_spelled = not set(map(structure_key, self.spellings)).isdisjoint(map(structure_key, names))
        return is_spelled or any(matches(name, pattern) for pattern in self.patterns for name in names)


class Structure(Section):
    """What is learned and scored under one name: a label, or a region of several."""

    name: str
    labels: tuple[Label, ...]

    @property
    def key(self) -> str:
        """Give the end of its columns' names, such as the `left_kidney` of `dice_left_kidney`."""
        return "_".join(self.name.split())

    @property
    def title(self) -> str:
        return f"label {self.name}" if self.name.isdecimal() else self.name

    @property
    def is_region(self) -> bool:
        """Say whether its name stands for all its labels together, and not for one of them."""
        return all(structure_key(label.name) != structure_key(self.name) for label in self.labels)

    def holds(self, value: int, mask: MaskContents) -> bool:
        """Say whether a value of a mask lies in this structure."""
        if mask.names is None:
            return any(value in label.values for label in self.labels)
        names = mask.members[value]
        return self._is_whole_among(names) or any(label.is_among(names) for label in self.labels)

    def lacking(self, mask: MaskContents, missing: Missing | None) -> list[str]:
        """Name the labels of which a mask says nothing. A number that does not occur is absent, unless `missing`."""
        if mask.names is not None:
            unnamed = [label.name for label in self.labels if not label.is_among(mask.names)]
            return [] if self._is_whole_among(mask.names) else unnamed
        occurring = [label for label in self.labels if set(label.values) & set(mask.values)]
        known = occurring if missing == "undrawn" else [label for label in self.labels if label.values]
        return [label.name for label in self.labels if mask.values and label not in known]

    def _is_whole_among(self, names: Collection[str]) -> bool:
        """Say whether a region is named as a whole, as it is in a prediction that was corrected."""
        return self.is_region and structure_key(self.name) in map(structure_key, names)


class Labels(Section):
    """The structures of a model, and how masks are read and written."""

    structures: tuple[Structure, ...]
    classes: tuple[tuple[int, ...], ...]  # From class 1, the indices of its structures.
    values: tuple[PositiveInt, ...]  # From class 1, its value in a label map that is written.
    background: tuple[PositiveInt, ...] = ()  # The values that belong to no structure. Any other is refused.
    ignore: PositiveInt | None = None  # The value of voxels that nobody labelled.
    missing: Missing | None = None  # What it means that a mask lacks a structure. With None, it is refused.
    drawn_plane: int | None = None  # If set, a mask's empty slices along this RAS axis are unknown.

    @property
    def members(self) -> np.ndarray:
        """Give classes × structures, from the background, which is true where a class lies in a structure."""
        return np.array([[at in each for at in range(len(self.structures))] for each in ((), *self.classes)])

    @property
    def by_name(self) -> tuple[Structure, ...]:
        """Give the structures that have figures of their own: all, unless there is only one and it has no name."""
        return () if len(self.structures) == 1 and self.structures[0].name.isdecimal() else self.structures

    def classes_in(self, mask: MaskContents) -> dict[int, tuple[int, ...]]:
        """Give the indices of the structures that each of a mask's values lies in."""
        found = {
            value: tuple(at for at, each in enumerate(self.structures) if each.holds(value, mask))
            for value in mask.values
        }
        unknown = {value for value, within in found.items() if not within} - {*self.background, self.ignore}
        if unknown and mask.names is None:
            known = quoted_list(each.name for each in self.structures)
            raise InputError(
                f"the mask has the values {sorted(unknown)}, and the model does not know which of {known} they are."
                " Name them, as in --labels 1=liver,2=spleen."
            )
        return {value: within for value, within in found.items() if within}

    def drawn(self, mask: MaskContents) -> np.ndarray:
        """Say which structures count as drawn in a mask, and refuse it if that is unclear."""
        lacking = [each.lacking(mask, self.missing) for each in self.structures]
        if any(lacking) and not self.missing:
            names = dict.fromkeys(name for names in lacking for name in names)
            has = f", but has {quoted_list(mask.names)}" if mask.names else ""
            if mask.names and not self.by_name:
                raise InputError(
                    f"the model's one structure has no name, and the mask has {quoted_list(mask.names)}. Say which is"
                    f" meant, as in --structures '{self.structures[0].labels[0].name}={mask.names[0]}'."
                )
            raise InputError(f"the mask lacks {quoted_list(names)}{has}. {LACKING}")
        return np.array([not names or self.missing == "absent" for names in lacking])

    def read(self, mask: Mask, grid: Grid) -> Reference:
        """Put a mask on a grid. Overlaps that no training mask had become further classes."""
        contents = MaskContents.of(mask)
        classes = tuple(dict.fromkeys([*self.classes, *self.classes_in(contents).values()]))
        if len(classes) > MAX_LABELS:
            raise InputError(f"the structures overlap in more than {MAX_LABELS} ways, which cannot be scored.")
        extended = self.replace(classes=classes)
        return Reference(extended._to_classes(mask, contents, grid), extended.members, self.drawn(contents))

    def _to_classes(self, mask: Mask, contents: MaskContents, grid: Grid) -> np.ndarray:
        within, values = self.classes_in(contents), [0, *sorted(contents.values)]
        numbers = np.array([self.classes.index(within[each]) + 1 if each in within else 0 for each in values], np.uint8)
        if contents.names is None:
            numbers[np.equal(values, self.ignore or -1)] = IGNORE
        classes = numbers[np.searchsorted(values, mask.channels[0])]
        if self.drawn_plane is None or not within:
            return regrid(classes, mask.affine, grid.affine, grid.shape, outside=0)
        axis, drawn = drawn_slices(Scan("volume", classes, mask.affine), self.drawn_plane)
        np.moveaxis(classes, axis, 0)[~drawn] = IGNORE
        return regrid(classes, mask.affine, grid.affine, grid.shape, outside=IGNORE)

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        """Convert class numbers to the user's label values."""
        return np.array([0, *self.values], np.uint8 if max(self.values) < 256 else np.int32)[classes]


def in_structure(classes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Say which voxels of a map of classes lie in any of the structures whose columns of `Labels.members` are given."""
    numbers = np.flatnonzero(members.reshape(len(members), -1).any(axis=1))
    return classes == int(numbers[0]) if len(numbers) == 1 else np.isin(np.arange(IGNORE + 1), numbers)[classes]


def innermost(members: np.ndarray) -> np.ndarray:
    """Give, for each class but the background, the structure that shows on top: the one that overlaps fewest others."""
    return np.where(members[1:], members.sum(axis=0) - np.arange(members.shape[1]) / 1000, np.inf).argmin(axis=1)
