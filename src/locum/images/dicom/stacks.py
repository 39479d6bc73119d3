"""Grouping of DICOM frames into stacks: the separate scans that a user can select."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from locum.images.choices import Choice
from locum.images.dicom.frames import Frame

PLANES = ("sagittal", "coronal", "axial")
STEP_TOLERANCE = 2e-3  # A fraction of the pixel spacing.
POSITION_TOLERANCE_MM = 0.01


@dataclass(frozen=True)
class Stack:
    frames: list[Frame]
    keys: Choice  # What selects it in `path#key=value`.

    @property
    def note(self) -> str:
        return ", ".join(filter(None, [self.keys["description"], f"{len(self.frames)} image(s)"]))


def normal(frame: Frame) -> np.ndarray:
    assert frame.steps is not None
    perpendicular = np.cross(frame.steps[1], frame.steps[0])
    return perpendicular / np.linalg.norm(perpendicular)


def by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group frames by slice position, in order along the slice normal."""
    slice_normal = normal(frames[0])
    depths = np.array([frame.position for frame in frames]) @ slice_normal
    order = np.argsort(depths, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(depths[order]) > POSITION_TOLERANCE_MM) + 1)
    return [[frames[index] for index in group] for group in groups]


def find_stacks(frames: Iterable[Frame]) -> list[Stack]:
    stacks = []
    for series in _group_by(frames, lambda frame: (frame.tags["SeriesInstanceUID"], frame.tags["SeriesNumber"])):
        tags = series[0].tags
        parts = list(_split_series(series))
        for number, (part, keys) in enumerate(parts, 1):
            first = {"series": tags["SeriesNumber"], "study": tags["StudyDate"]}
            description = tags["SeriesDescription"] or tags["ProtocolName"]
            last = {"uid": tags["SeriesInstanceUID"], "part": str(number), "description": description}
            stacks.append(Stack(part, first | keys | last))
    return sorted(stacks, key=lambda stack: (stack.keys["study"], stack.keys["series"].zfill(12)))


def _split_series(frames: Sequence[Frame]) -> Iterator[tuple[list[Frame], dict[str, str]]]:
    for picture in _group_by((frame for frame in frames if frame.position is None), lambda frame: frame.file):
        yield picture, {"image": str(picture[0].instance)}
    for parallel in _by_geometry([frame for frame in frames if frame.position is not None]):
        keys = {"orientation": PLANES[int(np.abs(normal(parallel[0])).argmax())]}
        for echo in sorted(_group_by(parallel, lambda frame: frame.echo), key=lambda each: each[0].echo or 0):
            yield from _split_repeats(echo, keys | {"echo": "" if echo[0].echo is None else str(echo[0].echo)})


def _by_geometry(frames: Sequence[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups if _same_geometry(group[0], frame)), None)
        if group is None:
            groups.append(group := [])
        group.append(frame)
    return groups


def _same_geometry(one: Frame, other: Frame) -> bool:
    assert one.steps is not None and other.steps is not None
    tolerance = STEP_TOLERANCE * np.abs(one.steps).max()
    return one.shape == other.shape and np.abs(one.steps - other.steps).max() <= tolerance


def _split_repeats(frames: list[Frame], keys: dict[str, str]) -> Iterator[tuple[list[Frame], dict[str, str]]]:
    """Split by echo, image type, b-value or time, but only if positions repeat: these also vary within one volume."""
    groups = by_position(frames)
    for name, tag in SPLIT_TAGS.items():
        if any(len({tag(frame) for frame in group}) > 1 for group in groups):
            parts = sorted(_group_by(frames, tag), key=lambda part: tag(part[0]))
            for number, part in enumerate(parts, 1):
                yield from _split_repeats(part, keys | {name: _split_label(name, number, part, frames)})
            return
    times = [sorted({frame.time_key for frame in group}) for group in groups]
    if len(set(map(len, times))) > 1 or len(times[0]) == 1:
        yield frames, keys  # Any remaining repeat is an exact duplicate, or is rejected when the stack is read.
        return
    for number, phase in enumerate(zip(*times, strict=True), 1):
        part = [frame for group, time in zip(groups, phase, strict=True) for frame in group if frame.time_key == time]
        yield part, keys | {"time": str(number)}


SPLIT_TAGS: dict[str, Callable[[Frame], float | tuple[str, ...]]] = {
    "echo": lambda frame: frame.echo_time or 0,
    "type": lambda frame: frame.image_type,
    "b": lambda frame: frame.b_value or 0,
}


def _split_label(name: str, number: int, part: Sequence[Frame], frames: Sequence[Frame]) -> str:
    if name == "type":
        counts = Counter(word for kind in {frame.image_type for frame in frames} for word in set(kind))
        return next((word.lower() for word in part[0].image_type if word and counts[word] == 1), str(number))
    return f"{part[0].b_value or 0:g}" if name == "b" else str(number)


def _group_by(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())
