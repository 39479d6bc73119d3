"""Plans spacing, patch and dimensions from the median scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from locum.cohort.preparation import Preparation
from locum.cohort.survey import Surveyed, plan_preparation
from locum.errors import InputError
from locum.images.patches import SIDE_MULTIPLE, round_up_side
from locum.tasks.segment.description import Description
from locum.tasks.segment.labels import BINARY, Labels
from locum.tasks.segment.settings import Dimensions, SegmentSettings

MOST_ANISOTROPY = 3  # Of slice thickness to pixel, for a 3D network.
LEAST_SLICES = 16  # For a 3D network.
PATCH_SHARE = {False: 0.5, True: 0.75}  # Of a slice's side, by whether there is a GPU. Small ones learn sooner.
SMALL_SIDE = 160
ENLARGEMENTS = {"student": 1.5, "teacher": 2}  # The teacher need not be fast, and sees edges that the student can't.
LONGEST_PATCH_SIDE = {False: 160, True: 320}
LONGEST_BLOCK = {False: (16, 64), True: (64, 160)}  # Slices, and side.


@dataclass(frozen=True)
class Layout:
    preparation: Preparation
    dimensions: Dimensions
    patch: tuple[int, int, int]
    patches_per_case: float
    has_gpu: bool
    enlarges: bool  # For a pretrained encoder, whose first layers shrink a slice fourfold.


def plan_layout(
    surveyed: Sequence[Surveyed],
    columns: Sequence[str],
    settings: SegmentSettings,
    dimensions: Dimensions | None,
    drawn_plane: int | None,
    *,
    has_gpu: bool,
) -> Layout:
    preparation, shape = plan_preparation(
        surveyed, columns, drawn_plane, register=settings.register_scans, keep_surround=settings.keep_surround
    )
    if settings.spacing:
        if not preparation.spacing:
            raise InputError("--spacing is in mm, and some scans have no voxel size in their headers. Leave it out.")
        shape = shape * np.divide(preparation.spacing, settings.spacing)[[0, 1, 1]]
        preparation.spacing, preparation.side = settings.spacing, round(shape[1:].max())

    if preparation.plane is None:
        if settings.dimensions not in (None, "2d"):
            raise InputError(
                f"--dimensions {settings.dimensions} needs volumes, and these are 2D images. Leave it out."
            )
        dimensions = "2d"
    elif dimensions is None:
        spacing = preparation.spacing
        is_even = spacing and spacing[0] <= MOST_ANISOTROPY * spacing[1] and shape[0] >= LEAST_SLICES
        dimensions = "3d" if has_gpu and is_even and drawn_plane is None else "slices"
    keeps_slices = preparation.plane is None or drawn_plane is not None
    if not keeps_slices:
        preparation.slices = "resampled" if dimensions == "3d" or settings.spacing else "kept if near"

    patch = _patch(shape, dimensions, has_gpu)
    patch = (*patch[: 3 - len(settings.patch or [])], *(settings.patch or []))
    patches = math.prod(shape[1:] if keeps_slices else shape) / math.prod(patch)
    enlarges = dimensions != "3d" and preparation.side <= SMALL_SIDE
    return Layout(preparation, dimensions, (patch[0], patch[1], patch[2]), patches, has_gpu, enlarges)


def as_the_teachers(layout: Layout, labels: Labels, teacher: Description, settings: SegmentSettings) -> Layout:
    """Both look at the same patches, so the student takes over the grid that a saved teacher was trained on."""
    ours, theirs, plan = layout.preparation, teacher.preparation, teacher.architecture
    kinds = [
        (each.kind, [(scan.channels, scan.is_ct) for scan in each.inputs])
        for each in (ours.only(settings.teacher_inputs), theirs)
    ]
    if kinds[0] != kinds[1] or labels.drawn_plane not in (None, theirs.plane):
        raise InputError("it was trained on another kind of scan, or another plane. Give a teacher for these scans.")
    values = labels.values, teacher.labels.values
    if values[0] != values[1] and not all(len(each) == 1 and each[0] in BINARY for each in values):
        raise InputError(f"it knows the labels {values[1]}, and these masks have {values[0]}. Relabel them.")
    grid: dict[str, object] = {"plane": theirs.plane, "spacing": ours.spacing and theirs.spacing, "side": theirs.side}
    grid |= {"slices": theirs.slices} if labels.drawn_plane is None else {}
    rows, columns = settings.patch[-2:] if settings.patch else plan.patch[1:]
    return replace(
        layout,
        preparation=ours.model_copy(update=grid),
        dimensions="3d" if plan.volumetric else "slices" if plan.context else "2d",
        patch=(plan.patch[0], rows, columns),
        enlarges=not plan.volumetric and theirs.side <= SMALL_SIDE,
    )


def _patch(shape: np.ndarray, dimensions: Dimensions, has_gpu: bool) -> tuple[int, ...]:
    slices, longest = LONGEST_BLOCK[has_gpu] if dimensions == "3d" else (1, LONGEST_PATCH_SIDE[has_gpu])
    sides = (round_up_side(PATCH_SHARE[has_gpu] * side) for side in shape[1:])
    return max(1, min(slices, round(shape[0]))), *(min(max(side, 2 * SIDE_MULTIPLE), longest) for side in sides)
