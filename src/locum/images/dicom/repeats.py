"""Separation of the volumes that one series repeats at the same place, in the order of their acquisition."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from locum.images.dicom.acquisition import DAY
from locum.images.dicom.frames import Frame, group_by
from locum.images.dicom.slices import POSITION_TOLERANCE_MM, by_position, depths, is_even

Key = Callable[[Frame], Any]


def split_in_time(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Split parallel frames into volumes, earliest first. Frames that nothing tells apart stay together."""
    groups = by_position(frames)
    if all(len(group) == 1 for group in groups) and is_even(frames):
        return [list(frames)]
    time = _time_key(frames)
    full = _full_key(groups, time)
    # Time alone keeps a slice with its renumbered copy. But a coarse clock ties different volumes at each position.
    volumes = _by_rank(groups, time)
    if not volumes or any(len(set(map(len, by_position(volume)))) > 1 for volume in volumes):
        volumes = _by_rank(groups, full) or volumes
    if volumes:
        return [part for volume in volumes for part in split_in_time(volume)]
    # The positions repeat unequally, as when a scan was stopped early, so a rank would mix up the volumes.
    for key in WHOLE_VOLUME_TAGS:
        if _are_repeats(volumes := group_by(frames, key), len(groups)):
            volumes.sort(key=lambda volume: min(map(full, volume)))
            return [part for volume in volumes for part in split_in_time(volume)]
    return _by_instance(groups) or [list(frames)]


def is_timed(volumes: Sequence[Sequence[Frame]]) -> bool:
    """Say whether anything but their instance numbers tells volumes apart."""
    first = [by_position(volume)[0][0] for volume in volumes]
    return len({(frame.acquisition, frame.thickness) for frame in first}) > 1


WHOLE_VOLUME_TAGS: tuple[Key, ...] = (
    lambda frame: frame.acquisition.time_point,
    lambda frame: frame.acquisition.phase,
    lambda frame: frame.acquisition.stack,
    lambda frame: frame.acquisition.number,
    lambda frame: frame.acquisition.reference_time,
    lambda frame: (frame.acquisition.day, frame.acquisition.seconds),
    lambda frame: frame.acquisition.trigger,
    lambda frame: frame.thickness,
)


def _time_key(frames: Sequence[Frame]) -> Key:
    """Give a key that sorts the frames at one position by time."""
    seconds = [frame.acquisition.seconds for frame in frames]
    # Some files have no date, and others keep the first day's throughout.
    crosses_midnight = len({frame.acquisition.day for frame in frames}) == 1 and max(seconds) - min(seconds) > DAY / 2

    def key(frame: Frame) -> tuple[Any, ...]:
        each = frame.acquisition
        clock = (each.day + (crosses_midnight and each.seconds < DAY / 2), each.seconds)
        return each.time_point, each.phase, each.reference_time, clock, each.trigger, each.number, each.stack.zfill(16)

    return key


def _full_key(groups: Sequence[Sequence[Frame]], time: Key) -> Key:
    """Give a key that falls back on the order of the files, where the time is the same."""
    # Philips numbers the directions of a diffusion scan differently at each position, so one position's order is used.
    fullest = max(groups, key=len)
    in_order = sorted(fullest, key=_file_order)
    orders = {tuple(each.acquisition.direction for each in sorted(group, key=_file_order)) for group in groups}
    directions = list(dict.fromkeys(frame.acquisition.direction for frame in in_order)) if len(orders) > 1 else []
    rank = {direction: number for number, direction in enumerate(directions)}

    def key(frame: Frame) -> tuple[Any, ...]:
        each = frame.acquisition
        return time(frame), each.dimensions, rank.get(each.direction, 0), frame.thickness or 0, _file_order(frame)

    return key


def _file_order(frame: Frame) -> tuple[int, int]:
    return frame.instance, frame.number


def _by_rank(groups: Sequence[Sequence[Frame]], key: Key) -> list[list[Frame]] | None:
    """Give the first frame of every position, then the second, and so on, if all positions have as many."""
    ranked = [sorted(group_by(group, key), key=lambda equal: key(equal[0])) for group in groups]
    if len(set(map(len, ranked))) > 1 or len(ranked[0]) == 1:
        return None
    return [[frame for equal in volume for frame in equal] for volume in zip(*ranked, strict=True)]


def _are_repeats(volumes: Sequence[Sequence[Frame]], positions: int) -> bool:
    """Say whether these parts of a series cover the same place, and are not the pieces of one volume."""
    if len(volumes) < 2:
        return False
    along = [depths(volume, volumes[0][0]) for volume in volumes]
    longest = max(along, key=np.ptp)
    low, high = longest.min() - POSITION_TOLERANCE_MM, longest.max() + POSITION_TOLERANCE_MM
    if not all(((each >= low) & (each <= high)).mean() > 0.5 for each in along):
        return False
    counts = [len(by_position(volume)) for volume in volumes]
    # Interleaved acquisitions with a slice missing also overlap, but they share no position.
    return max(counts) == positions or (min(counts) > 2 and all(map(is_even, volumes)))


def _by_instance(groups: Sequence[Sequence[Frame]]) -> list[list[Frame]] | None:
    """Split by instance number, if each volume numbers the positions in the same order."""
    first, count = min(frame.instance for group in groups for frame in group), len(groups)
    places = [{(frame.instance - first) % count for frame in group} for group in groups]
    if any(len(each) > 1 for each in places) or len(set().union(*places)) < count:
        return None
    volumes = defaultdict(list)
    for frame in (frame for group in groups for frame in group):
        volumes[(frame.instance - first) // count].append(frame)
    has_repeats = any(len({frame.instance for frame in group}) > 1 for group in groups)
    return [volumes[number] for number in sorted(volumes)] if has_repeats else None
