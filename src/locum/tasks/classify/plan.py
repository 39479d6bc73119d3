"""Derives a classification study's plan from its fingerprint."""

import math
from collections.abc import Sequence
from typing import Any

from locum.errors import InputError
from locum.preprocessing.fingerprint import Fingerprint
from locum.preprocessing.plan import Preprocessing, lead_kind
from locum.preprocessing.planner import Choice, Planner, because
from locum.preprocessing.rules import plan_fixed_shape, plan_inputs
from locum.tasks.classify.config import ClassifierNetwork, ClassifyPlan, ClassifySettings, Distillation
from locum.tasks.classify.data import ClassifyData, shares_crop
from locum.tasks.classify.method import build_encoder, plan_schedules
from locum.tasks.settings import flag
from locum.training.config import ScanAugmentation
from locum.training.weights import IMAGENET, KINETICS, is_model, plan_weights

GRID_LIMITS = {"volume": (16, 128), "clip": (8, 128), "photograph": (1, 224)}  # The slices or frames, and the side.
PAPER_GRID_LIMITS = GRID_LIMITS | {"clip": (16, 112)}  # Kinetics clips have this size.
MAX_SLICES = (
    256  # The 2D network keeps this many, since it reads them in as many slabs as the limits above have slices.
)
MIN_SLABS_BY_PLACE = 4  # With fewer, a batch has too few values at one place to standardise them.
FREE_ROTATION = 45  # In degrees. From here on, pinned edges would fold the picture.
DEFAULTS = {"slices": (IMAGENET, None), "video": (KINETICS, 64), "vit": ("none", 768)}  # The weights, and the width.
MIN_FEATURE_MAP = 7  # ImageNet networks end on a map of this side.


def make_plan(settings: ClassifySettings, data: ClassifyData, planner: Planner) -> ClassifyPlan:
    """Plan the teacher's side and the student's, and then their training."""
    sections, teacher = dict[str, Any](), data.saved_teacher.config if data.saved_teacher else None
    teacher_model = teacher and (teacher.network, teacher.preprocessing)
    if data.teacher_fingerprint and not teacher:
        box = planner.option("teacher_box") or (planner.option("box") if shares_crop(settings) else None)
        if settings.teacher_box and (settings.roi or settings.centre):  # Then it also decides which columns are read.
            planner.shorthands.discard("teacher_box")
        sections = plan_side(planner, "teacher_", data.teacher_fingerprint, data.teacher_columns.scans, box)
        teacher_model = sections["teacher_network"], sections["teacher_preprocessing"]

    distillation, projection = None, None
    if teacher_model:
        own = planner["distillation"]
        distillation = own.build(Distillation, target=own.option("distil"), alpha=own.option("alpha"))
        if distillation.target == "features":
            network = teacher_model[0]
            width = network.projection or build_encoder(*teacher_model).pooled_width(network.peaks)
            projection = Choice(width, "The features must be as wide as the teacher's.", is_fixed=True)
    projection = projection or (Choice(512, "The paper preset.") if planner.is_paper else None)
    sections |= plan_side(planner, "", data.fingerprint, data.columns.scans, planner.option("box"), projection)
    for prefix, columns in (("", data.columns), ("teacher_", data.teacher_columns)):
        if columns.centre and (own_plan := sections.get(f"{prefix}preprocessing")) and not own_plan.grid.box:
            raise InputError(f"{flag(f'{prefix}centre')} needs {flag(f'{prefix}box')}.")
    has_start = is_model(sections["network"].weights)
    pretrained = Choice(False, "The initial weights are pre-trained.") if has_start else None
    schedules = plan_schedules(planner, data, has_teacher=bool(teacher_model))
    return planner.build(ClassifyPlan, **sections, distillation=distillation, schedules=schedules, pretrains=pretrained)


def plan_side(
    planner: Planner,
    prefix: str,
    fingerprint: Fingerprint,
    columns: Sequence[str],
    box: Choice | None,
    projection: Choice | None = None,
    *,
    classifies: bool = True,
) -> dict[str, Any]:
    """Plan the preprocessing, network and augmentation of the student or, with the prefix `teacher_`, the teacher."""
    own = planner[f"{prefix}network"]
    papers = Choice("video", "The paper preset.") if prefix and planner.is_paper else None
    architecture = own.resolve(ClassifierNetwork, "architecture", own.option(f"{prefix}network") or papers)
    is_slices, (weights, width) = architecture.value == "slices", DEFAULTS[architecture.value]
    finds_peaks = is_slices and not planner.is_paper
    preprocessing = _preprocessing(
        planner, prefix, fingerprint, columns, box, planner.is_paper and classifies, in_slabs=finds_peaks
    )
    kind, shape = preprocessing.kind, preprocessing.fixed_shape
    augmentation = _augmentation(planner[f"{prefix}augmentation"], kind)
    is_rotated = classifies and is_slices and augmentation.enabled and augmentation.rotation >= 180
    dropped = sum(max(shape[1:]) < MIN_FEATURE_MAP * stride for stride in (32, 16))
    motion, no_peaks = kind == "clip" and shape[0] > 1, Choice(False, "The paper has the mean alone.")
    network = own.build(
        ClassifierNetwork,
        **plan_weights(own, own.option(f"{prefix}weights"), own.option(f"{prefix}encoder"), weights, on_timm=is_slices),
        architecture=architecture,
        width=own.option(f"{prefix}width") or Choice(width, "This is the standard width."),
        depth=own.option("depth"),
        dropped_stages=Choice(dropped, "A stage is dropped if it would see under 7 pixels across."),
        motion=Choice(motion, "Only a clip has motion between its frames."),
        **_small_findings(own, kind, shape[0] - motion, motion) if finds_peaks else {"peaks": no_peaks},
        rotation_tta=Choice(is_rotated, "Prediction rotates a scan only if training did so freely.", not is_rotated),
        pooling=Choice("centre" if finds_peaks else "mean", "Only the default 2D network has peaks for the edges."),
        projection=projection,
    )
    sections = {"preprocessing": preprocessing, "network": network, "augmentation": augmentation}
    return {prefix + name: section for name, section in sections.items()}


def _augmentation(planner: Planner, kind: str) -> ScanAugmentation:
    derived = because("A volume's size is known in mm, and may be the finding.", scale=0.0) if kind == "volume" else {}
    if planner.resolve(ScanAugmentation, "rotation").value >= FREE_ROTATION:
        derived["pinned_edges"] = Choice(False, "So large a rotation must be rigid.", is_fixed=True)
    return planner.build(ScanAugmentation, **derived)


def _small_findings(planner: Planner, kind: str, steps: int, motion: bool) -> dict[str, Choice]:
    """Plan how the 2D network finds what is small. `steps` counts the slices, or the steps between frames."""
    most = GRID_LIMITS[kind][0] - motion
    why = f"At most {most} slabs are read, each with its brightest and darkest values."
    slab = planner.resolve(ClassifierNetwork, "slab", Choice(math.ceil(steps / most), why))
    by_place = steps >= MIN_SLABS_BY_PLACE * slab.value
    why = "A finding is what is unusual for its place." if by_place else "A batch has too few slices for that."
    peaks = Choice(True, "A mean dilutes a small finding, and cannot tell where it is.")
    gain = because("Motion adds to the top-hats.", top_hat_gain=2.0) if motion else {}
    return {"slab": slab, "peaks": peaks, "peaks_by_place": Choice(by_place, why), **gain}


def _preprocessing(
    planner: Planner,
    prefix: str,
    fingerprint: Fingerprint,
    columns: Sequence[str],
    box: Choice | None,
    clahe: bool,
    *,
    in_slabs: bool,
) -> Preprocessing:
    own = planner[f"{prefix}preprocessing"]
    equalised = own.option("clahe") or (Choice(True, "The paper preset.") if clahe else None)
    inputs = plan_inputs(own, fingerprint, columns, "zscore", clahe=equalised)
    kind, shape = lead_kind(inputs), own.option(f"{prefix}size")
    if planner.is_paper and kind == "volume":
        shape = shape or Choice((64, 64, 64), "The paper drops volumes with a side under 65 voxels.")
    limit = (PAPER_GRID_LIMITS if planner.is_paper else GRID_LIMITS)[kind]
    limit = (MAX_SLICES, limit[1]) if in_slabs and kind != "photograph" else limit
    return plan_fixed_shape(own, fingerprint, inputs, limit, box=box, shape=shape, all_frames=in_slabs)
