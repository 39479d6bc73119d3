"""Derives an anomaly study's plan from its fingerprint."""

from contextlib import suppress

import numpy as np

from locum.errors import InputError
from locum.images.patches import round_up_side
from locum.preprocessing.plan import Preprocessing, Registration
from locum.preprocessing.planner import Choice, Planner, because
from locum.preprocessing.registration import MIN_SIDE
from locum.preprocessing.rules import plan_fixed_spacing, plan_inputs, plan_sector
from locum.tasks.anomaly.config import (
    AnomalyPlan,
    AnomalySettings,
    GeneratorNetwork,
    Postprocessing,
    SearchRegion,
    Thresholding,
    Training,
)
from locum.tasks.anomaly.data import AnomalyData
from locum.tasks.anomaly.method import plan_schedules
from locum.tasks.anomaly.region import load_cropped
from locum.training.config import PatchAugmentation
from locum.training.weights import IMAGENET, plan_weights

MIN_PATCH, MAX_PATCH = 32, 256
MEASURED_CASES = 7  # The size of the search region is measured on this many.


def make_plan(settings: AnomalySettings, data: AnomalyData, planner: Planner) -> AnomalyPlan:
    """Plan the grid and the search region, and then the generator, its training and the post-processing."""
    own, fingerprint, option = planner["preprocessing"], data.fingerprint, planner.option
    grey = Choice(1, "Scans are compared in grey.", is_fixed=True)
    inputs = plan_inputs(own, fingerprint, [settings.target, *settings.inputs], "median_tissue", channels=grey)
    if any(each.normalisation == "zscore" for each in inputs.values()):
        raise InputError("A z-scored scan has no level of air to find the body by. Set plan.region.scaling instead.")
    registers = Choice(True, "Movement between the sequences would look like a lesion.")
    scans = (scan.stats for case in fingerprint.cases.values() for scan in case.signatures.values())
    if any(scan.kind != "volume" or min(scan.shape) < MIN_SIDE for scan in scans):
        registers = Choice(False, f"Registration needs volumes of {MIN_SIDE} slices or more.")
    registration = own["registration"].build(Registration, enabled=option("register") or registers)
    sector, grid = plan_sector(own, fingerprint, inputs), plan_fixed_spacing(own, fingerprint)
    preprocessing = own.build(Preprocessing, inputs=inputs, sector=sector, registration=registration, grid=grid)
    region = planner["region"].build(SearchRegion)

    share, width = 1 if planner.is_paper else 0.5, _region_width(data, preprocessing, region, settings.roi) or grid.side
    why = f"This is about {share:.0%} of the search region's width, which is {width:.0f} pixels."
    side = Choice(min(max(round_up_side(share * width), MIN_PATCH), MAX_PATCH), why)
    no_intensity = Choice(False, "It needs a known level of air, which a z-score loses.", is_fixed=True)
    still = because("The paper has no augmentation.", flip=False, rotation=0.0, log_scale=0.0, intensity=False)
    augmentation = (still if planner.is_paper else {}) | (
        {"intensity": no_intensity} if region.scaling == "zscore" else {}
    )
    return planner.build(
        AnomalyPlan,
        preprocessing=preprocessing,
        region=region,
        network=_network(planner["network"], has_slices=grid.plane is not None),
        training=planner["training"].build(Training, patch_side=side, discriminator_width=option("width")),
        augmentation=planner["augmentation"].build(PatchAugmentation, **augmentation),
        **plan_schedules(planner, data, data.healthy_slices / share**2, settings.plan_for or "cpu"),
        postprocessing=planner["postprocessing"].build(
            Postprocessing, lesions=option("lesions"), opening=option("opening")
        ),
        thresholding=planner["thresholding"].build(Thresholding, false_positives=option("false_positives")),
    )


def _region_width(data: AnomalyData, scans: Preprocessing, region: SearchRegion, roi: str | None) -> float | None:
    """Measure the median width in pixels of the crop around the search region, on a few cases, unregistered."""
    rows, widths = list(data.fingerprint.cases), []
    unregistered = scans.replace(registration=scans.registration.replace(enabled=False))
    for row in rows[:: -(-len(rows) // MEASURED_CASES)]:
        with suppress(InputError):  # Preprocessing reports the faults of all cases together.
            widths.append(max(load_cropped(row, unregistered, region, roi, None).grid.shape[1:]))
    return float(np.median(widths)) if widths else None


def _network(planner: Planner, *, has_slices: bool) -> GeneratorNetwork:
    is_light = planner.resolve(GeneratorNetwork, "architecture").value == "light"
    weights, encoder = planner.option("weights"), planner.option("encoder")
    start = plan_weights(planner, weights, encoder, IMAGENET if is_light else "none", on_timm=is_light)
    width = planner.option("width") or (None if is_light else Choice(64, "As in pix2pix."))
    context = None if has_slices else Choice(0, "The scans are 2D images.", is_fixed=True)
    return planner.build(GeneratorNetwork, **start, width=width, context=context)
