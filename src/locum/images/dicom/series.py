"""Reading of one stack of DICOM frames as a volume, a clip or a photograph."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.dicom.frames import Frame, files_under, frames_of
from locum.images.dicom.pixels import decode
from locum.images.dicom.stacks import by_position, find_stacks, normal
from locum.images.limits import require_plausible
from locum.images.pictures import grey_or_rgb
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.volumes import checked_volume

TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT", "NM")
SPACING_TOLERANCE = 0.1  # A fraction of the slice spacing. Positions in headers are rounded.


def read_series(path: Path, choice: Choice) -> Scan | None:
    """Read the series that `choice` selects, or return None if there is no DICOM image at `path`."""
    stacks = find_stacks(frame for file in files_under(path) for frame in frames_of(file))
    if not stacks:
        return None
    frames = stacks[choose(path, [stack.keys for stack in stacks], choice, [stack.note for stack in stacks])].frames
    require_plausible(path, (len(frames), *frames[0].shape))
    if "MOSAIC" in frames[0].image_type:
        raise InputError(f"{path} is a mosaic: many slices tiled in one image. Convert it to NIfTI with dcm2niix.")
    return _read_2d(path, frames) if frames[0].position is None else _read_volume(path, frames)


def _read_2d(path: Path, frames: Sequence[Frame]) -> Scan:
    modality = frames[0].tags["Modality"]
    if modality in TOMOGRAPHIC_MODALITIES and "SECONDARY" not in frames[0].image_type:
        raise InputError(f"{path} is {modality} with no position, orientation or pixel size. Export it with them.")
    pixels = np.stack(decode(frames))
    pixels = grey_or_rgb(pixels) if pixels.ndim == 4 else pixels
    if len(frames) > 1:
        return Scan("clip", pixels, modality=modality, frames=tuple(frames))
    return Scan("photograph", pixels[0], modality=modality, frames=tuple(frames))


def _read_volume(path: Path, frames: Sequence[Frame]) -> Scan:
    groups = by_position(frames)
    kept = [group[0] for group in groups]
    step = _slice_step(path, kept)
    pixels = dict(zip(frames, decode(frames), strict=True))
    for first, *others in groups:
        for other in others:
            if not np.array_equal(pixels[first], pixels[other]):
                raise InputError(
                    f"{path} has different images at one position, {_position_text(first)}: {_frame_name(first)} and"
                    f" {_frame_name(other)}. Remove the one that does not belong."
                )
    if pixels[kept[0]].ndim > 2:
        raise InputError(f"{path} is a stack of colour pictures, not a grey volume. Export the original series.")
    assert kept[0].steps is not None
    affine = LPS_TO_RAS @ from_matvec(np.column_stack([*kept[0].steps[::-1], step]), kept[0].position)
    array = checked_volume(path, np.stack([pixels[frame] for frame in kept]).T, affine)
    copies = len(frames) - len(kept)
    notices = (f"{copies} exact copies of slices were dropped",) if copies else ()
    return Scan("volume", array, affine, True, modality=kept[0].tags["Modality"], frames=tuple(kept), notices=notices)


def _slice_step(path: Path, frames: Sequence[Frame]) -> np.ndarray:
    """Return the vector from one slice to the next. With gantry tilt, it is not perpendicular to the slices."""
    if len(frames) == 1:
        return normal(frames[0]) * (frames[0].thickness or 1.0)
    positions = np.array([frame.position for frame in frames])
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    deviation = np.linalg.norm(positions - positions[0] - np.arange(len(frames))[:, None] * step, axis=1)
    if deviation.max() > SPACING_TOLERANCE * np.linalg.norm(step) + 0.01:
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        median_gap = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - median_gap).argmax())
        cause = "a missing slice" if gaps[worst] > 1.5 * median_gap else "unevenly spaced slices"
        raise InputError(
            f"{path} has {cause}: the gap between {_frame_name(frames[worst])} at {_position_text(frames[worst])} and"
            f" {_frame_name(frames[worst + 1])} is {gaps[worst]:.3g} mm, and the usual one is {median_gap:.3g} mm."
            " Export the whole series again."
        )
    return step


def _frame_name(frame: Frame) -> str:
    return f"{frame.file.name} ({f'frame {frame.number + 1}' if frame.number else f'instance {frame.instance}'})"


def _position_text(frame: Frame) -> str:
    assert frame.position is not None
    return f"({', '.join(f'{value:.1f}' for value in frame.position)}) mm"
