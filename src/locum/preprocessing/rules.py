"""Derives the preprocessing sections of a plan from a fingerprint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from locum.cohort.table import normalised_name
from locum.errors import InputError
from locum.preprocessing.fingerprint import Fingerprint, most_common
from locum.preprocessing.modality import GUESS, Evidence
from locum.preprocessing.plan import FixedShape, FixedSpacing, Input, Preprocessing, Registration, Sector, lead_kind
from locum.preprocessing.planner import Choice, Planner, because

SIDE_MULTIPLE, MIN_SIDE = 8, 32  # Of a fixed shape's rows and columns.
MAX_STRAY_MASKS = 0.05  # With a larger share of the masks outside the supposed sector, the pictures are not ultrasound.
MAX_SUV = 50  # Tissue above this is in Bq/ml.
NORMALISATIONS = {
    "ct": "Hounsfield units mean the same on every scanner, so every scan follows one fixed curve.",
    "quantitative": "The values are measurements, so every scan follows one fixed curve.",
    "zscore": "The units are arbitrary, so each scan is z-scored.",
    "median_tissue": "The units are arbitrary, so each scan is scaled to its own median tissue.",
}
SCALE_FIELDS = ("normalisation", "outliers", "suv", "floor_value", "tissue_value")


def plan_inputs(
    planner: Planner,
    fingerprint: Fingerprint,
    columns: Sequence[str],
    relative: str,
    teacher: Mapping[str, Input] | None = None,
    **derived: Choice | None,
) -> dict[str, Input]:
    """Plan each column's modality and intensities.

    Args:
        relative: The normalisation for scans whose units are arbitrary.
        teacher: The inputs of a saved teacher that will see these same arrays.
    """
    inputs, named = {}, planner.option("modality")
    given = {normalised_name(column): each for column, each in named.value.items()} if named else {}
    theirs = {normalised_name(column): each for column, each in (teacher or {}).items()}
    for column in columns:
        own, evidence = planner["inputs"][column], fingerprint.evidence(column)
        detected, name = _detected(evidence), normalised_name(column)
        asked = replace(named, value=given[name]) if named and name in given else detected
        modality = own.resolve(Input, "modality", asked)
        choices = own.following(Input, *(_intensities(each, evidence, relative) for each in (detected, modality)))
        if name in theirs and (theirs[name].normalisation == "ct") == (choices["normalisation"].value == "ct"):
            choices |= because("The saved teacher has this.", **theirs[name].model_dump(include=set(SCALE_FIELDS)))
        choices["kind"] = Choice(fingerprint.kind(column), "This is what the files hold.")
        is_colour = fingerprint.is_colour(column)
        choices["channels"] = Choice(3 if is_colour else 1, f"Most scans are {'in colour' if is_colour else 'grey'}.")
        inputs[column] = own.build(Input, modality=modality, **choices | derived)
    return inputs


def _detected(evidence: Sequence[Evidence]) -> Choice:
    """Give the modality of most of a column's scans. Guesses count only if over three quarters are guesses."""
    known = [each for each in evidence if each.reason != GUESS]
    voters = known if 4 * len(known) >= len(evidence) else evidence
    usual = most_common(each.modality for each in voters)
    return Choice(usual, most_common(each.reason for each in voters if each.modality == usual))


def _intensities(modality: Choice, evidence: Sequence[Evidence], relative: str) -> dict[str, Choice]:
    """Derive from a column's modality how it is normalised, and which scans it refuses."""
    values = [each.intensities for each in evidence]
    is_hu = modality.value == "ct" and most_common(each.may_be_hu for each in values)
    is_map = modality.value == "mr" and most_common(each.is_map for each in evidence)
    name = "ct" if is_hu else "quantitative" if is_map or modality.value in ("ct", "pet") else relative
    choices = {"normalisation": Choice(name, NORMALISATIONS[name])}
    if modality.reason != GUESS:
        header = most_common(each.header for each in evidence)
        seen = {modality.value, header or modality.value}
        seen |= {"ct"} if not header and np.mean([each.has_ct_air for each in values]) > 0.25 else set()
        choices |= because("A scan of another modality would get a meaningless result.", accepts=tuple(sorted(seen)))
    if is_hu and np.mean([each.low < 0 for each in values]) >= 0.9:
        choices |= because("The training scans have fat or air, and an MRI is never negative.", needs_negatives=True)
    if name == "quantitative" and not most_common(each.is_counts for each in evidence):
        low, tissue = np.median([(each.low, each.tissue) for each in values], axis=0)
        span, floor = (float(f"{each:.2g}") for each in (tissue - min(low, 0), min(low, 0)))
        choices |= because("This is the cohort's median.", floor_value=floor, tissue_value=floor + span)
        if modality.value == "pet" and tissue < MAX_SUV:
            choices |= because("SUV can be compared between patients, and Bq/ml cannot.", suv=True)
    return choices


def plan_sector(planner: Planner, fingerprint: Fingerprint, inputs: Mapping[str, Input]) -> Sector:
    """Decide whether the surround of an ultrasound sector is blanked."""
    strays = sum(mask.lies_outside_sector for mask in fingerprint.masks)

    def blanks(modalities: Iterable[str]) -> dict[str, Choice]:
        if "us" not in compress(modalities, (each.kind != "volume" for each in inputs.values())):
            return because("No picture or clip is known to be ultrasound. --modality can say so.", enabled=False)
        if strays > MAX_STRAY_MASKS * len(fingerprint.cases):
            return because("Masks lie in what would be blanked.", enabled=False)
        return {}

    detected = blanks(_detected(fingerprint.evidence(column)).value for column in inputs)
    derived = planner["sector"].following(Sector, detected, blanks(each.modality for each in inputs.values()))
    enabled = planner.option("keep_surround", lambda keeps: not keeps)
    return planner["sector"].build(Sector, enabled=enabled if enabled and not enabled.value else derived.get("enabled"))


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
    registration = planner["registration"].build(Registration, enabled=planner.option("register"))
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
