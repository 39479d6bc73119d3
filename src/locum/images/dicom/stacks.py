"""Grouping of DICOM frames into stacks: the separate scans that a user can select."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from locum.images.choices import Choice
from locum.images.dicom.frames import Frame, group_by
from locum.images.dicom.repeats import is_timed, split_in_time
from locum.images.dicom.slices import by_position, degrees_between, is_even, normal, same_geometry

PLANES = ("sagittal", "coronal", "axial")
MAX_STRAY_DEGREES = 5  # A slice that is turned less, and fills a gap in a volume, belongs to that volume.


@dataclass(frozen=True)
class Stack:
    frames: list[Frame]
    keys: Choice  # What selects it in `path#key=value`.
    notices: tuple[str, ...] = ()
    by_instance: bool = False  # True if only instance numbers tell it from its repeats, which may then be copies.

    @property
    def note(self) -> str:
        return ", ".join(filter(None, [self.keys["description"], f"{len(self.frames)} image(s)"]))


def find_stacks(frames: Iterable[Frame]) -> list[Stack]:
    stacks = []
    for series in group_by(frames, lambda frame: (frame.tags["SeriesInstanceUID"], frame.tags["SeriesNumber"])):
        tags = series[0].tags
        for number, part in enumerate(_split_series(series), 1):
            first = {"series": tags["SeriesNumber"], "study": tags["StudyDate"]}
            description = tags["SeriesDescription"] or tags["ProtocolName"]
            last = {"uid": tags["SeriesInstanceUID"], "part": str(number), "description": description}
            stacks.append(replace(part, keys={**first, **part.keys, **last}))
    return sorted(stacks, key=lambda stack: (stack.keys["study"], stack.keys["series"].zfill(12)))


def _split_series(frames: Sequence[Frame]) -> Iterator[Stack]:
    pictures = (frame for frame in frames if frame.position is None)
    for picture in group_by(pictures, lambda frame: (frame.file, *frame.view.values())):
        yield Stack(picture, {"image": str(picture[0].instance), **picture[0].view})
    for view in group_by((frame for frame in frames if frame.position is not None), lambda each: (*each.view.items(),)):
        for parallel in _by_geometry(view):
            keys = {"orientation": PLANES[int(np.abs(normal(parallel[0])).argmax())], **view[0].view}
            for echo in sorted(group_by(parallel, lambda frame: frame.echo), key=lambda each: each[0].echo or 0):
                yield from _split_repeats(echo, keys | {"echo": "" if echo[0].echo is None else str(echo[0].echo)})


def _by_geometry(frames: Sequence[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups if same_geometry(group[0], frame)), None)
        if group is None:
            groups.append(group := [])
        group.append(frame)
    # Stray slices stay in their volume, so that reading names them and does not call them missing.
    main = max(groups, key=len)
    strays = [group for group in groups if group is not main and _is_near(main[0], group[0])]
    whole = [*main, *(frame for group in strays for frame in group)]
    if strays and not is_even(main) and is_even(whole):
        return [whole if group is main else group for group in groups if group not in strays]
    return groups


def _is_near(one: Frame, other: Frame) -> bool:
    return one.shape == other.shape and degrees_between(one, other) < MAX_STRAY_DEGREES


def _split_repeats(frames: list[Frame], keys: dict[str, str]) -> Iterator[Stack]:
    """Split by echo, image type, b-value or time, but only if positions repeat: these also vary within one volume."""
    groups = by_position(frames)
    for name, tag in SPLIT_TAGS.items():
        if any(len({tag(frame) for frame in group}) > 1 for group in groups):
            parts = sorted(group_by(frames, tag), key=lambda part: tag(part[0]))
            for number, part in enumerate(parts, 1):
                yield from _split_repeats(part, keys | {name: _split_label(name, number, part, frames)})
            return
    volumes, stacks = split_in_time(frames), group_by(frames, lambda frame: frame.acquisition.stack)
    if len(stacks) > 1 and not all(map(_is_one_volume, volumes)):  # Such as the stations of a whole-body scan.
        for part in sorted(stacks, key=lambda part: part[0].acquisition.stack.zfill(16)):
            yield from _split_repeats(part, keys | {"stack": part[0].acquisition.stack})
    elif len(volumes) == 1:
        yield Stack(frames, keys)  # Any remaining repeat is an exact duplicate, or is rejected when the stack is read.
    else:
        counts, by_instance = [len(by_position(volume)) for volume in volumes], not is_timed(volumes)
        for number, (volume, count) in enumerate(zip(volumes, counts, strict=True), 1):
            ids = {frame.acquisition.stack for frame in volume}
            own = ({"stack": ids.pop()} if len(ids) == 1 < len(stacks) else {}) | {"time": str(number)}
            is_short = count < max(counts) == len(groups) and len({frame.thickness for frame in frames}) == 1
            notices = (f"it has only {count} of the {max(counts)} slices of another volume in its series",) * is_short
            yield Stack(volume, keys | own, notices, by_instance)


def _is_one_volume(frames: Sequence[Frame]) -> bool:
    return len({frame.acquisition.stack for frame in frames}) == 1 or is_even(frames)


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
