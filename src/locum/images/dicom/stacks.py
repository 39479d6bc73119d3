"""Sorts frames into stacks: the scans that a user can choose between."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from locum.images.choices import Choice
from locum.images.dicom.frames import Frame

PLANES = ("sagittal", "coronal", "axial")
SAME_STEP = 2e-3  # Of a pixel's side.
SAME_PLACE_MM = 0.01


@dataclass(frozen=True)
class Stack:
    frames: list[Frame]
    keys: Choice

    @property
    def note(self) -> str:
        return ", ".join(filter(None, [self.keys["description"], f"{len(self.frames)} image(s)"]))


def normal(frame: Frame) -> np.ndarray:
    assert frame.steps is not None
    across = np.cross(frame.steps[1], frame.steps[0])
    return across / np.linalg.norm(across)


def by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each place, in order through the stack."""
    across = normal(frames[0])
    depths = np.array([frame.position for frame in frames]) @ across
    order = np.argsort(depths, kind="stable")
    places = np.split(order, np.flatnonzero(np.diff(depths[order]) > SAME_PLACE_MM) + 1)
    return [[frames[index] for index in place] for place in places]


def find_stacks(frames: Iterable[Frame]) -> list[Stack]:
    stacks = []
    for series in _grouped(frames, lambda frame: (frame.tags["SeriesInstanceUID"], frame.tags["SeriesNumber"])):
        tags = series[0].tags
        parts = list(_split_series(series))
        for number, (part, keys) in enumerate(parts, 1):
            first = {"series": tags["SeriesNumber"], "study": tags["StudyDate"]}
            description = tags["SeriesDescription"] or tags["ProtocolName"]
            last = {"uid": tags["SeriesInstanceUID"], "part": str(number), "description": description}
            stacks.append(Stack(part, first | keys | last))
    return sorted(stacks, key=lambda stack: (stack.keys["study"], stack.keys["series"].zfill(12)))


def _split_series(frames: Sequence[Frame]) -> Iterator[tuple[list[Frame], dict[str, str]]]:
    for picture in _grouped((frame for frame in frames if frame.position is None), lambda frame: frame.file):
        yield picture, {"image": str(picture[0].instance)}
    for parallel in _by_geometry([frame for frame in frames if frame.position is not None]):
        keys = {"orientation": PLANES[int(np.abs(normal(parallel[0])).argmax())]}
        for echo in sorted(_grouped(parallel, lambda frame: frame.echo), key=lambda each: each[0].echo or 0):
            yield from _split_repeats(echo, keys | {"echo": "" if echo[0].echo is None else str(echo[0].echo)})


def _by_geometry(frames: Sequence[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups if _are_parallel(group[0], frame)), None)
        if group is None:
            groups.append(group := [])
        group.append(frame)
    return groups


def _are_parallel(one: Frame, other: Frame) -> bool:
    assert one.steps is not None and other.steps is not None
    return one.shape == other.shape and np.abs(one.steps - other.steps).max() <= SAME_STEP * np.abs(one.steps).max()


def _split_repeats(frames: list[Frame], keys: dict[str, str]) -> Iterator[tuple[list[Frame], dict[str, str]]]:
    """Only frames that share a position are told apart further: these tags also vary within one sound volume."""
    places = by_position(frames)
    for name, trait in REPEAT_TRAITS.items():
        if any(len({trait(frame) for frame in place}) > 1 for place in places):
            parts = sorted(_grouped(frames, trait), key=lambda part: trait(part[0]))
            for number, part in enumerate(parts, 1):
                yield from _split_repeats(part, keys | {name: _trait_name(name, number, part, frames)})
            return
    moments = [sorted({frame.moment for frame in place}) for place in places]
    if len(set(map(len, moments))) > 1 or len(moments[0]) == 1:
        yield frames, keys  # Whatever still repeats is a copy, or is refused when it is read.
        return
    for time in range(len(moments[0])):
        part = [frame for place, at in zip(places, moments, strict=True) for frame in place if frame.moment == at[time]]
        yield part, keys | {"time": str(time + 1)}


REPEAT_TRAITS: dict[str, Callable[[Frame], float | tuple[str, ...]]] = {
    "echo": lambda frame: frame.echo_time or 0,
    "type": lambda frame: frame.image_type,
    "b": lambda frame: frame.b_value or 0,
}


def _trait_name(name: str, number: int, part: Sequence[Frame], frames: Sequence[Frame]) -> str:
    if name == "type":
        counts = Counter(word for kind in {frame.image_type for frame in frames} for word in set(kind))
        return next((word.lower() for word in part[0].image_type if word and counts[word] == 1), str(number))
    return f"{part[0].b_value or 0:g}" if name == "b" else str(number)


def _grouped(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())
