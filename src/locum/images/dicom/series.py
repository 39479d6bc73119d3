"""Reading of one stack of DICOM frames as a volume, a clip or a photograph."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from locum.errors import InputError
from locum.images.choices import Choice, choose, matching_options
from locum.images.dicom.frames import Frame, files_under, frames_of
from locum.images.dicom.pixels import decode
from locum.images.dicom.slices import by_position, frame_name, interpolated, position_text, require_parallel, slice_grid
from locum.images.dicom.stacks import Stack, find_stacks
from locum.images.limits import require_plausible
from locum.images.pictures import grey_or_rgb
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.units import picture_affine
from locum.images.volumes import checked_volume

TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
MOSAIC_TYPES = {"MOSAIC", "VFRAME"}  # Siemens's word and United Imaging's.
PROJECTION_TYPES = {"TOMO", "GATED TOMO"}


def read_series(path: Path, choice: Choice) -> Scan | None:
    """Read the series that `choice` selects, or return None if there is no DICOM image at `path`."""
    stacks = find_stacks(frame for file in files_under(path) for frame in frames_of(file))
    if not stacks:
        return None
    stack = _choose_stack(path, stacks, choice)
    require_plausible(path, (len(stack.frames), *stack.frames[0].shape))
    scan = (_read_unplaced if stack.frames[0].position is None else _read_volume)(path, stack.frames)
    return replace(scan, notices=(*stack.notices, *scan.notices))


def _choose_stack(path: Path, stacks: Sequence[Stack], choice: Choice) -> Stack:
    options = [stack.keys for stack in stacks]
    matching = [stacks[index] for index in matching_options(options, choice)]
    if matching and all(MOSAIC_TYPES & set(stack.frames[0].image_type) for stack in matching):
        raise InputError(f"{path} is a mosaic: many slices tiled in one image. Convert it to NIfTI with dcm2niix.")
    if len(matching) > 1 and _are_copies(matching):
        return Stack([frame for stack in matching for frame in stack.frames], matching[0].keys)
    return stacks[choose(path, options, choice, [stack.note for stack in stacks])]


def _are_copies(stacks: Sequence[Stack]) -> bool:
    """Say whether these are one volume that was exported more than once, under new instance numbers."""
    others = {tuple(value for key, value in stack.keys.items() if key not in ("time", "part")) for stack in stacks}
    if len(others) > 1 or not all(stack.by_instance for stack in stacks):
        return False
    for stack in stacks[1:]:
        frames = [*stacks[0].frames, *stack.frames]
        if _first_difference(by_position(frames), dict(zip(frames, decode(frames), strict=True))):
            return False
    return True


def _first_difference(groups: Sequence[Sequence[Frame]], pixels: dict[Frame, np.ndarray]) -> tuple[Frame, Frame] | None:
    pairs = ((first, other) for first, *others in groups for other in others)
    return next(((one, other) for one, other in pairs if not np.array_equal(pixels[one], pixels[other])), None)


def _read_unplaced(path: Path, frames: Sequence[Frame]) -> Scan:
    """Read frames with no patient coordinates: a picture, a clip, or a SPECT that has lost its position."""
    first, modality = frames[0], frames[0].tags["Modality"]
    if modality in TOMOGRAPHIC_MODALITIES and "SECONDARY" not in first.image_type:
        raise InputError(f"{path} is {modality} with no position, orientation or pixel size. Export it with them.")
    pixels = np.stack(decode(frames))
    pixels = grey_or_rgb(pixels) if pixels.ndim == 4 else pixels
    if first.spect_spacing is not None:
        return _unplaced_spect(path, frames, pixels)
    is_raw = modality == "NM" and bool(PROJECTION_TYPES & set(first.image_type))
    return Scan(
        "clip" if len(frames) > 1 else "photograph",
        pixels if len(frames) > 1 else pixels[0],
        picture_affine(first.pixel_size, in_mm=first.in_mm),
        first.in_mm,
        modality=modality,
        frames=tuple(frames),
        notices=("it holds a SPECT's projections, and not the reconstructed slices",) * is_raw,
    )


def _unplaced_spect(path: Path, frames: Sequence[Frame], pixels: np.ndarray) -> Scan:
    first = frames[0]
    if len({frame.acquisition.phase for frame in frames}) > 1:
        raise InputError(f"{path} is a gated SPECT with no position, orientation or voxel size. Export it with them.")
    in_mm = first.in_mm and bool(first.spect_spacing)
    affine = LPS_TO_RAS @ np.diag([*first.pixel_size[::-1], first.spect_spacing, 1] if in_mm else [1.0] * 4)
    notices = ("it has no position or orientation, so its slices were taken to be axial",)
    array = checked_volume(path, pixels.T, affine)
    return Scan("volume", array, affine, in_mm, None, "NM", tuple(frames), notices=notices, has_position=False)


def _read_volume(path: Path, frames: Sequence[Frame]) -> Scan:
    require_parallel(path, frames)
    groups = by_position(frames)
    kept = [group[0] for group in groups]
    origin, step, indices = slice_grid(path, kept)
    pixels = dict(zip(frames, decode(frames), strict=True))
    if different := _first_difference(groups, pixels):
        first, other = different
        counts = [len(group) for group in groups]
        remedy = "Remove the one that does not belong."
        if np.median(counts) > 1:
            remedy = (
                f"It repeats, with {min(counts)} to {max(counts)} images at each position, and no tag tells its volumes"
                " apart. Export the whole series again."
            )
        raise InputError(
            f"{path} has different images at one position, {position_text(first)}: {frame_name(first)} and"
            f" {frame_name(other)}. {remedy}"
        )
    planes = [grey_or_rgb(pixels[frame]) if pixels[frame].ndim > 2 else pixels[frame] for frame in kept]
    if any(plane.ndim > 2 for plane in planes):
        raise InputError(f"{path} is a stack of colour pictures, not a grey volume. Export the original series.")
    notices = [f"{len(frames) - len(kept)} exact copies of slices were dropped"] * (len(frames) > len(kept))
    if indices is not None:
        thicknesses = " and ".join(dict.fromkeys(f"{frame.thickness:g}" for frame in kept))
        notices.append(
            f"its slice thickness changes ({thicknesses} mm), so it was resampled to slices"
            f" {np.linalg.norm(step):.3g} mm apart"
        )
        planes, kept = interpolated(planes, indices), [kept[round(index)] for index in indices]
    assert kept[0].steps is not None
    affine = LPS_TO_RAS @ from_matvec(np.column_stack([*kept[0].steps[::-1], step]), origin)
    return Scan(
        "volume",
        checked_volume(path, np.stack(planes).T, affine),
        affine,
        in_mm=True,
        modality=kept[0].tags["Modality"],
        frames=tuple(kept),
        notices=tuple(notices),
        has_thickness=len(kept) > 1 or bool(kept[0].thickness),
    )
