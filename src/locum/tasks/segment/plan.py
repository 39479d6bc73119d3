"""Derives a segmentation study's plan from its fingerprint."""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from locum.errors import InputError, error_location, quoted_list
from locum.images.patches import SIDE_MULTIPLE, round_up_side
from locum.images.structures import structure_key
from locum.inference.config import Postprocessing, SlidingWindow
from locum.preprocessing.labels import Labels, Structure
from locum.preprocessing.plan import FixedSpacing, Preprocessing, Registration
from locum.preprocessing.planner import Choice, Planner, because
from locum.preprocessing.rules import plan_fixed_spacing, plan_inputs, plan_sector
from locum.tasks.segment.config import Augmentation, Distillation, Patch, SegmentNetwork, SegmentPlan, SegmentSettings
from locum.tasks.segment.data import LABELLED, TEACHER, SegmentData
from locum.tasks.segment.method import plan_schedules
from locum.training.weights import IMAGENET, plan_weights

MAX_3D_ANISOTROPY, MIN_3D_SLICES = 3, 16
PATCH_SHARE = {"cpu": 0.5, "gpu": 0.75}  # Of a slice's side. Small patches learn sooner.
MAX_PATCH = {"cpu": (1, 160), "gpu": (1, 320)}  # The slices, and the side.
MAX_3D_PATCH = {"cpu": (16, 64), "gpu": (64, 160)}
SMALL_SIDE = 160
ALWAYS_PRESENT = {"relative_thresholds": (55, 40, 25, 15), "max_false_alarms": None}
OFF_CENTRE, ONE_SIDED = 0.03, 0.8  # Of half the scan's width, and of the masks.


def make_plan(settings: SegmentSettings, data: SegmentData, planner: Planner) -> SegmentPlan:
    """Plan the grid, then the patch, and then the networks and their training."""
    own, fingerprint, device = planner["preprocessing"], data.fingerprint, settings.plan_for or "cpu"
    teachers = data.saved_teacher.config.preprocessing.inputs if data.saved_teacher else None
    inputs = plan_inputs(own, fingerprint, data.columns, "median_tissue", teachers)
    given = {"spacing": own.option("spacing")}
    if data.labels.drawn_plane is not None:
        given["plane"] = Choice(data.labels.drawn_plane, "The masks were drawn in this plane.")
    patch_choices: dict[str, Choice | None] = {}
    if data.saved_teacher:  # Both networks see the same patches, so they need the same grid.
        theirs, why = data.saved_teacher.config, "The saved teacher has this."
        grid = theirs.preprocessing.grid
        spacing = fingerprint.median_spacing(grid.plane) and grid.spacing
        given |= because(why, plane=grid.plane, spacing=spacing, side=grid.side)
        given |= because(why, slices=grid.slices) if data.labels.drawn_plane is None else {}
        patch_choices |= because(why, **dict(theirs.patch))

    grid = plan_fixed_spacing(own, fingerprint, **given)
    shape = fingerprint.median_shape(grid.plane, grid.spacing)
    patch = _patch(planner["patch"], grid, shape, data, device, patch_choices)
    if grid.plane is not None and data.labels.drawn_plane is None and "slices" not in given:
        resampled = Choice("resampled", "A 3D network, or a given --spacing, needs even slices.")
        kept = Choice("kept if near", "Interpolating thick slices only blurs them.")
        is_even = patch.is_3d or settings.spacing
        grid = plan_fixed_spacing(own, fingerprint, **given, slices=resampled if is_even else kept)
    registration = own["registration"].build(Registration, enabled=own.option("register"))
    sector = plan_sector(own, fingerprint, inputs)
    preprocessing = own.build(Preprocessing, inputs=inputs, sector=sector, registration=registration, grid=grid)
    if data.saved_teacher:
        with error_location("--teacher-model"):
            _require_fitting_teacher(preprocessing.only(settings.teacher_inputs), patch, data)

    is_small = not patch.is_3d and grid.side <= SMALL_SIDE
    networks = {"network": _network(planner["network"], is_small, None)}
    if settings.teacher_inputs and not data.saved_teacher:
        networks["teacher_network"] = _network(planner["teacher_network"], is_small, networks["network"])
    fading = _fading(data, preprocessing)
    augmentation = planner["augmentation"].build(Augmentation, flip=_flip(data, grid), fade_probability=fading)
    present = planner.option("always_present")
    faint = {name: replace(present, value=value) for name, value in ALWAYS_PRESENT.items() if present and present.value}
    flip_tta = Choice(augmentation.flip, "A scan is flipped only if training did so.", is_fixed=not augmentation.flip)
    voxels = np.prod(shape if grid.plane is not None and data.labels.drawn_plane is None else shape[1:])
    return planner.build(
        SegmentPlan,
        preprocessing=preprocessing,
        patch=patch,
        **networks,
        augmentation=augmentation,
        distillation=planner["distillation"].build(Distillation) if settings.teacher_inputs else None,
        **plan_schedules(planner, data, patch, float(voxels), device, trains_teacher="teacher_network" in networks),
        sliding_window=planner["sliding_window"].build(SlidingWindow, flip_tta=flip_tta),
        postprocessing=planner["postprocessing"].build(Postprocessing, **faint),
    )


def _patch(
    planner: Planner,
    grid: FixedSpacing,
    shape: np.ndarray,
    data: SegmentData,
    device: str,
    given: dict[str, Choice | None],
) -> Patch:
    is_even = grid.spacing and grid.spacing[0] <= MAX_3D_ANISOTROPY * grid.spacing[1] and shape[0] >= MIN_3D_SLICES
    if grid.plane is None or planner.is_paper:
        derived = Choice("2d", "The paper preset." if planner.is_paper else "The scans are 2D images.")
    elif device == "gpu" and is_even and data.labels.drawn_plane is None:
        derived = Choice("3d", "The voxels are nearly isotropic, and there is a GPU.")
    else:
        derived = Choice("slices", "3D needs a GPU, nearly isotropic voxels and complete masks.")
    derived = planner.option("dimensions") or given.get("dimensions") or derived
    dimensions = planner.resolve(Patch, "dimensions", derived)
    if grid.plane is None and dimensions.value != "2d":
        raise InputError(f"--dimensions {dimensions.value} needs volumes, and these are 2D images. Leave it out.")

    slices, longest = (MAX_3D_PATCH if dimensions.value == "3d" else MAX_PATCH)[device]
    sides = (min(max(round_up_side(PATCH_SHARE[device] * side), 2 * SIDE_MULTIPLE), longest) for side in shape[1:])
    why = f"This is about {PATCH_SHARE[device]:.0%} of a median slice's side, and at most {longest} pixels."
    size = given.get("size") or Choice((max(1, min(slices, round(shape[0]))), *sides), why)
    asked = planner.option("patch", lambda sides: (*size.value[: 3 - len(sides)], *sides))
    patch = planner.build(Patch, **given | {"dimensions": dimensions, "size": asked or size})
    if patch.is_3d != (patch.size[0] > 1):
        raise InputError("A 3D patch needs several slices, and any other needs one. Change plan.patch.size.")
    return patch


def _network(planner: Planner, is_small: bool, student: SegmentNetwork | None) -> SegmentNetwork:
    """Plan the student's network or, given that, the teacher's, which by default has the same encoder and weights."""
    papers = Choice("fused", "The paper preset.") if student and planner.is_paper else None
    architecture = planner.resolve(SegmentNetwork, "architecture", papers)
    is_light, prefix = architecture.value == "light", "teacher_" if student else ""
    weights, encoder = planner.option(f"{prefix}weights"), planner.option(f"{prefix}encoder")
    if (
        student
        and is_light
        and student.architecture == "light"
        and not planner.resolve(SegmentNetwork, "encoder", encoder).value
    ):
        why = "The student has the same."
        encoder = None if weights and "encoder" not in planner.options else Choice(student.encoder, why)
        weights = weights or Choice(student.weights, why)
    start = plan_weights(planner, weights, encoder, IMAGENET if is_light else "none", on_timm=is_light)
    standard = None if is_light else Choice(32, "As in nnU-Net.")
    width = planner.resolve(SegmentNetwork, "width", planner.option("width") or standard)
    upscale = Choice(2.0 if student else 1.5, "The encoder's stem would shrink these small slices fourfold.")
    is_upscaled = is_small and is_light and not width.value
    start |= {"architecture": architecture, "width": width}
    return planner.build(SegmentNetwork, **start, upscale=upscale if is_upscaled else None)


def _flip(data: SegmentData, grid: FixedSpacing) -> Choice:
    """Allow flipping unless a label keeps to one side, as the left kidney does: flipped, it would be another organ.

    Patients do not lie in the middle, so a side is also judged from the body, and from each other label.
    """
    offsets = defaultdict(list)
    for row in dict.fromkeys(case.row for name in (LABELLED, TEACHER) for case in data.cohorts.get(name, [])):
        case = data.fingerprint.cases[row]
        assert case.mask
        region, mask, labels = case.regions[grid.plane], case.mask, {}
        for each in data.labels.structures:
            if values := [value for value in mask.voxels if each.holds(value, mask.contents)]:
                weights = [mask.voxels[value] for value in values]
                labels[each.title] = np.average([mask.centroids[value] for value in values], 0, weights)
        origins = {"the body": case.mask.body_centre, "the scan": region.centre} | labels
        for (label, centroid), (other, origin) in product(labels.items(), origins.items()):
            offsets[label, other].append(2 * (centroid - origin) @ region.directions[:, 2] / region.extent[2])
    for (label, other), own in offsets.items():
        if max(np.mean(np.array(own) > OFF_CENTRE), np.mean(np.array(own) < -OFF_CENTRE)) >= ONE_SIDED:
            return Choice(False, f"{label[0].upper()}{label[1:]} keeps to one side of {other}.")
    return Choice(True, "No label keeps to one side.")


def _fading(data: SegmentData, preprocessing: Preprocessing) -> Choice | None:
    if all(each.keeps_scale for each in preprocessing.inputs.values()):
        return Choice(0.0, "The values are measurements, and must keep their scale.")
    is_several = len(data.labels.classes) > 1
    return Choice(0.0, "Several labels may be told apart by their contrast.") if is_several else None


def _require_fitting_teacher(ours: Preprocessing, patch: Patch, data: SegmentData) -> None:
    assert data.saved_teacher
    theirs = data.saved_teacher.config
    plans = ours, theirs.preprocessing
    kinds = [[(each.kind, each.channels, each.normalisation) for each in plan.channels] for plan in plans]
    is_alike = kinds[0] == kinds[1] and (patch.is_3d, patch.neighbours) == (theirs.patch.is_3d, theirs.patch.neighbours)
    if not is_alike or data.labels.drawn_plane not in (None, theirs.preprocessing.grid.plane):
        raise InputError("it was trained on another kind of scan, or another plane. Give a teacher for these scans.")
    if not _same_classes(data.labels, theirs.labels):
        known, given = (quoted_list(each.name for each in labels.structures) for labels in (theirs.labels, data.labels))
        raise InputError(
            f"it knows the labels {known}, and these masks have {given}. They must have the same order and overlaps:"
            " see --labels and --structures."
        )


def _same_classes(ours: Labels, theirs: Labels) -> bool:
    def is_same(one: Structure, other: Structure) -> bool:
        if not (one.name.isdecimal() or other.name.isdecimal()):
            return structure_key(one.name) == structure_key(other.name)
        return [label.values for label in one.labels] == [label.values for label in other.labels]

    return ours.classes == theirs.classes and all(map(is_same, ours.structures, theirs.structures))
