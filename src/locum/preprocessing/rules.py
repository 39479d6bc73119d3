"""Derives the preprocessing sections of a plan from a fingerprint."""

from collections.abc import Mapping, Sequence

import numpy as np

from locum.errors import InputError
from locum.preprocessing.fingerprint import Fingerprint
from locum.preprocessing.plan import FixedShape, FixedSpacing, Input, Preprocessing, Registration, Sector, lead_kind
from locum.preprocessing.planner import Choice, Planner

SIDE_MULTIPLE, MIN_SIDE = 8, 32  # Of a fixed shape's rows and columns.
MAX_STRAY_MASKS = 0.05  # With a larger share of the masks outside the supposed sector, the pictures are not ultrasound.
NORMALISATIONS = {
    "ct": "Hounsfield units mean the same on every scanner, so every scan follows one fixed curve.",
    "zscore": "The units are arbitrary, so each scan is z-scored.",
    "median_tissue": "The units are arbitrary, so each scan is scaled to its own median tissue.",
}


def plan_inputs(
    planner: Planner, fingerprint: Fingerprint, columns: Sequence[str], relative: str, **derived: Choice | None
) -> dict[str, Input]:
    """Plan each column's intensities. `relative` is the normalisation for scans whose units are arbitrary."""
    inputs = {}
    for column in columns:
        own, kind, is_colour = planner["inputs"][column], fingerprint.kind(column), fingerprint.is_colour(column)
        modality = own.resolve(Input, "modality", detected := Choice(*fingerprint.modality(column)))
        before, normalisation = (
            "ct" if each.value == "ct" and relative != "zscore" else relative for each in (detected, modality)
        )
        # A modality that was corrected in study.toml must not be undone by the normalisation written below it.
        is_stale = own.resolve(Input, "normalisation", Choice(before, "")).value == before != normalisation
        choices = {
            "kind": Choice(kind, "This is what the files hold."),
            "channels": Choice(3 if is_colour else 1, f"Most of the scans are {'in colour' if is_colour else 'grey'}."),
            "normalisation": Choice(normalisation, NORMALISATIONS[normalisation], is_fixed=is_stale),
        }
        inputs[column] = own.build(Input, modality=modality, **choices | derived)
    return inputs


def plan_sector(planner: Planner, fingerprint: Fingerprint, inputs: Mapping[str, Input]) -> Sector:
    """Decide whether the surround of an ultrasound sector is blanked."""
    enabled = planner.option("keep_surround", lambda keeps: not keeps)
    if all(each.kind == "volume" for each in inputs.values()):
        enabled = enabled or Choice(False, "Volumes have no burned-in text.")
    elif sum(mask.lies_outside_sector for mask in fingerprint.masks) > MAX_STRAY_MASKS * len(fingerprint.cases):
        enabled = enabled or Choice(False, "Masks lie in what would be blanked.")
    return planner["sector"].build(Sector, enabled=enabled)


def plan_fixed_shape(
    planner: Planner,
    fingerprint: Fingerprint,
    inputs: dict[str, Input],
    limit: tuple[int, int],
    *,
    box: Choice | None = None,
    shape: Choice | None = None,
    all_frames: bool = False,
) -> Preprocessing:
    """Plan a grid like the median crop, with at most `limit` slices and pixels along a side, unless it is given."""
    sector, own = plan_sector(planner, fingerprint, inputs), planner["grid"]
    box, margin = own.resolve(FixedShape, "box", box), own.resolve(FixedShape, "roi_margin")
    has_volumes = any(each.kind == "volume" for each in inputs.values())
    if box.value and not has_volumes:
        raise InputError(f"A box is in mm, so it needs volumes, and {', '.join(inputs)} has none. Crop with a mask.")
    crops = [case.crop.region(box.value, margin.value, sector.enabled) for case in fingerprint.cases.values()]
    extent = np.median([crop.extent for crop in crops], axis=0)
    native = np.median([crop.extent / crop.voxel for crop in crops], axis=0)
    sides = extent[1:] / extent[1:].max() * min(native[1:].max(), limit[1])
    rows, columns = (max(MIN_SIDE, SIDE_MULTIPLE * round(side / SIDE_MULTIPLE)) for side in sides)
    why = f"The median crop is {' × '.join(f'{side:.0f}' for side in native)}; the limit is {limit[0]} × {limit[1]}²."
    if all_frames and lead_kind(inputs) == "clip":  # Frames are picked and never blended, so any left out are lost.
        native[0] = max(crop.extent[0] / crop.voxel[0] for crop in crops)
        why += f" The longest clip has {native[0]:.0f} frames."
    slices = max(1, min(round(native[0]), limit[0]))
    shape = own.resolve(FixedShape, "shape", shape or Choice((slices, rows, columns), why))
    pixel = Choice(float(max(extent[1:] / shape.value[1:])), "Size may be the finding, so a small crop is padded.")
    grid = own.build(FixedShape, box=box, shape=shape, min_pixel=pixel if has_volumes else None)
    registration = planner["registration"].build(Registration)
    return planner.build(Preprocessing, inputs=inputs, sector=sector, registration=registration, grid=grid)


def plan_fixed_spacing(planner: Planner, fingerprint: Fingerprint, **given: Choice | None) -> FixedSpacing:
    """Plan a grid with the median scan's spacing, in the plane that most were acquired in, except as `given`."""
    own = planner["grid"]
    acquired = Choice(fingerprint.plane, "Most scans were acquired in this plane.")
    plane = own.resolve(FixedSpacing, "plane", given.get("plane") or acquired)
    median = fingerprint.median_spacing(plane.value)
    why = "This is the median." if median else "Some scans have no voxel size, so all are scaled to one width."
    spacing = own.resolve(FixedSpacing, "spacing", given.get("spacing") or Choice(median, why))
    if spacing.value and not median:
        raise InputError("--spacing is in mm, and some scans have no voxel size in their headers. Leave it out.")
    side = Choice(round(fingerprint.median_shape(plane.value, spacing.value)[1:].max()), "This is the median.")
    return own.build(FixedSpacing, **given | {"plane": plane, "spacing": spacing, "side": given.get("side") or side})
