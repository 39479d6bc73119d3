"""The order and the spacing of a volume's slices."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from locum.errors import InputError
from locum.images.dicom.frames import Frame
from locum.images.limits import require_plausible

STEP_TOLERANCE = 2e-3  # A fraction of the pixel spacing.
POSITION_TOLERANCE_MM = 0.01
SPACING_TOLERANCE = 0.1  # A fraction of the slice spacing. Positions in headers are rounded.
THICK_STEP_TOLERANCE = 0.02


def normal(frame: Frame) -> np.ndarray:
    assert frame.steps is not None
    perpendicular = np.cross(frame.steps[1], frame.steps[0])
    return perpendicular / np.linalg.norm(perpendicular)


def depths(frames: Sequence[Frame], reference: Frame) -> np.ndarray:
    """Give each frame's position along the normal of `reference`."""
    return np.array([frame.position for frame in frames]) @ normal(reference)


def by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group frames by slice position, in order along the slice normal."""
    along = depths(frames, frames[0])
    order = np.argsort(along, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(along[order]) > POSITION_TOLERANCE_MM) + 1)
    return [[frames[index] for index in group] for group in groups]


def is_even(frames: Sequence[Frame]) -> bool:
    """Say whether the frames' distinct positions are evenly spaced along one line."""
    positions = np.array([group[0].position for group in by_position(frames)])
    step = (positions[-1] - positions[0]) / max(len(positions) - 1, 1)
    deviation = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1)
    return bool(deviation.max() <= SPACING_TOLERANCE * np.linalg.norm(step) + POSITION_TOLERANCE_MM)


def same_geometry(one: Frame, other: Frame) -> bool:
    assert one.steps is not None and other.steps is not None
    tolerance = STEP_TOLERANCE * np.abs(one.steps).max()
    return one.shape == other.shape and np.abs(one.steps - other.steps).max() <= tolerance


def degrees_between(one: Frame, other: Frame) -> float:
    """Give the larger of the angles between two frames' rows and between their columns."""
    assert one.steps is not None and other.steps is not None
    sines, cosines = np.linalg.norm(np.cross(one.steps, other.steps), axis=1), (one.steps * other.steps).sum(axis=1)
    return float(np.degrees(np.arctan2(sines, cosines)).max())


def require_parallel(path: Path, frames: Sequence[Frame]) -> None:
    """Refuse a slice whose orientation or pixel size is not that of the first frame."""
    if odd := next((frame for frame in frames if not same_geometry(frames[0], frame)), None):
        degrees, tolerated = degrees_between(frames[0], odd), np.degrees(STEP_TOLERANCE)
        fault = f"is turned by {degrees:.2g} degrees from the others, and {tolerated:.1g} is tolerated"
        fault = fault if degrees > tolerated / 2 else "has another pixel size than the others"
        raise InputError(f"{path} is not one grid: {frame_name(odd)} {fault}. Export the whole series again.")


def slice_grid(path: Path, frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Fit an even grid to slices that are in order, or refuse them.

    Returns:
        The first slice's position, and the vector to the next. With gantry tilt, that is not perpendicular to the
        slices. Last, only if the thickness changes and they must be resampled, each new slice's fractional index
        into `frames`.
    """
    positions = np.array([frame.position for frame in frames])
    if len(frames) == 1:
        return positions[0], normal(frames[0]) * (frames[0].thickness or 1.0), None
    if is_even(frames):
        return positions[0], (positions[-1] - positions[0]) / (len(frames) - 1), None
    along = depths(frames, frames[0])
    per_mm = (positions[-1] - positions[0]) / (along[-1] - along[0])
    runs = [list(run) for _, run in groupby(frames, lambda frame: round(frame.thickness or 0, 2))]
    off_line = np.linalg.norm(positions - positions[0] - (along - along[0])[:, None] * per_mm, axis=1)
    if off_line.max() > SPACING_TOLERANCE * np.median(np.diff(along)) + POSITION_TOLERANCE_MM:
        worst = frames[int(off_line.argmax())]
        raise InputError(
            f"{path} is not one grid: its slices are shifted sideways, {frame_name(worst)} by {off_line.max():.3g} mm."
            " Export the whole series again."
        )
    _require_complete(path, frames, runs, np.diff(along))

    # The finest run keeps its own slices, and the grid reaches the outer faces of the first and the last slice.
    spaced = [depths(run, frames[0]) for run in runs if len(run) > 1] or [along[:2]]
    finest = min(spaced, key=lambda run: np.diff(run).mean())
    anchor, spacing = finest[0], np.diff(finest).mean()
    faces = along[0] - (along[1] - along[0]) / 2, along[-1] + (along[-1] - along[-2]) / 2
    first = int(np.ceil((faces[0] - anchor) / spacing + 1e-3))
    last = int(np.floor((faces[1] - anchor) / spacing - 1e-3))
    require_plausible(path, (last - first + 1, *frames[0].shape))
    new = anchor + spacing * np.arange(first, last + 1)
    return positions[0] + (new[0] - along[0]) * per_mm, spacing * per_mm, np.interp(new, along, range(len(frames)))


def _require_complete(path: Path, frames: Sequence[Frame], runs: Sequence[Sequence[Frame]], gaps: np.ndarray) -> None:
    """Refuse uneven slices, unless a change of thickness explains every gap."""
    if len(runs) > 1 and all(frame.thickness for frame in frames):
        thickness = np.array([frame.thickness for frame in frames])
        mean = (thickness[1:] + thickness[:-1]) / 2
        # Slices may have a gap between them by design, in proportion to their thickness.
        pitch = max(1.0, _lower_median(gaps / mean))
        usual = np.concatenate([[_lower_median(np.diff(depths(run, frames[0])))] * len(run) for run in runs])[:-1]
        is_junction = np.abs(np.diff(thickness)) > POSITION_TOLERANCE_MM
        usual = np.where(is_junction, mean * pitch, np.fmin(usual, mean * pitch))
        # Where the thickness changes, the slices may overlap, or the table may move on by one thick slice.
        is_thick_step = np.isclose(gaps, np.maximum(thickness[1:], thickness[:-1]) * pitch, rtol=THICK_STEP_TOLERANCE)
        excess = np.where(is_junction, (gaps - usual) * ~is_thick_step, np.abs(gaps - usual)) / usual
        if excess.max() <= SPACING_TOLERANCE:
            return
        worst = int(excess.argmax())
        expected = usual[worst]
        is_missing = gaps[worst] > expected + thickness[worst : worst + 2].min() / 2
    else:
        expected = _lower_median(gaps)
        worst = int(np.abs(gaps - expected).argmax())
        is_run = np.isclose(gaps, gaps[worst], rtol=SPACING_TOLERANCE)[max(worst - 2, 0) : worst + 3].sum() >= 3
        is_missing = gaps[worst] > 1.5 * expected and not is_run
    raise InputError(
        f"{path} has {'a missing slice' if is_missing else 'unevenly spaced slices'}: the gap between"
        f" {frame_name(frames[worst])} at {position_text(frames[worst])} and {frame_name(frames[worst + 1])} is"
        f" {gaps[worst]:.3g} mm, and the usual one is {expected:.3g} mm. Export the whole series again"
        + ("." if is_missing else " or, if it was acquired so, even it out with dcm2niix.")
    )


def _lower_median(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2]) if len(values) else np.nan


def interpolated(planes: Sequence[np.ndarray], indices: np.ndarray) -> list[np.ndarray]:
    """Interpolate linearly between slices, at fractional indices."""
    below, weights = np.divmod(indices.round(4), 1)
    return [
        planes[at].astype(np.float32) * (1 - weight) + planes[at + (weight > 0)].astype(np.float32) * weight
        for at, weight in zip(below.astype(int).tolist(), weights.tolist(), strict=True)
    ]


def frame_name(frame: Frame) -> str:
    return f"{frame.file.name} ({f'frame {frame.number + 1}' if frame.number else f'instance {frame.instance}'})"


def position_text(frame: Frame) -> str:
    assert frame.position is not None
    return f"({', '.join(f'{value:.1f}' for value in frame.position)}) mm"
