"""The segment task's metrics, losses, geometry and plan, against answers worked out another way."""

import math
from pathlib import Path

import nibabel
import numpy as np
import pytest
import timm
import torch
from helpers import fixed_shape, input_plan, opened, row_of, saved, write_rows
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from locum import InputError
from locum.evidence.segmentation import compare_regions
from locum.images.geometry import regrid
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.inference.config import OperatingPoint, Postprocessing, SlidingWindow
from locum.inference.postprocessing import ProbabilityMap, best_operating_point, strictest_safe_rules
from locum.inference.sliding_window import quantise
from locum.networks.convolution import Conv3d
from locum.preprocessing.labels import IGNORE, MaskContents
from locum.preprocessing.loading import Columns, load_case
from locum.preprocessing.modality import Evidence
from locum.preprocessing.normalisation import normalise
from locum.preprocessing.plan import Registration
from locum.preprocessing.registration import rigid_correction
from locum.preprocessing.resampling import Grid
from locum.tasks.anomaly.demo import VOXEL_MM, knee
from locum.tasks.segment.config import Patch, SegmentConfig, SegmentNetwork
from locum.tasks.segment.demo import head
from locum.tasks.segment.method import build_segmenter, transfer_loss, transferred_layers
from locum.tasks.segment.predict import overlay, predict_probabilities
from locum.tasks.segment.structures import MaskOptions, choose_labels
from locum.training.augmentation import fade_lesions, random_patch_affine
from locum.training.config import PatchAugmentation
from locum.training.hardware import has_fast_bf16
from locum.training.losses import dice_ce_loss

PLAN, RIGID = Postprocessing(), Registration(enabled=True)
ONE = np.array([[False], [True]])  # The classes of a single structure.
SPACING = (3.0, 1.0, 0.5)
REGIONS = arrays(bool, (4, 5, 6)).filter(np.any)
PHANTOM_GRID = np.diag([4.0, 4, 8, 1])


def numbered(*masks):
    return choose_labels([MaskContents(values, None, {}) for values in masks], MaskOptions(), Path("cases.csv"))


def config(columns="a", dimensions="2d", size=(1, 32, 32), flip=False, **network):
    return SegmentConfig(
        **{"mask": "mask", "labels": numbered({1}), "optional": [], "postprocessing": PLAN},
        preprocessing=fixed_shape(columns),
        patch=Patch(dimensions=dimensions, size=size),
        network=SegmentNetwork(**{"encoder": "resnet18", "width": 4} | network),
        sliding_window=SlidingWindow(flip_tta=flip),
    )


def plan_for(tmp_path, rows, **settings):
    table = write_rows(tmp_path / "cases.csv", [{"case": number} | row for number, row in enumerate(rows)])
    return opened("segment", table=table, inputs="scan", folds=1, out=tmp_path / "run", **settings).plan


def surface(region):
    padded, steps = np.pad(region, 1), np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    return np.array([at for at in np.argwhere(padded) if not all(padded[tuple(at + step)] for step in steps)]) * SPACING


@given(REGIONS, REGIONS)
def test_surface_metrics_match_brute_force(predicted, reference):
    distances = cdist(surface(predicted), surface(reference))
    there, back = distances.min(axis=1), distances.min(axis=0)
    measured = compare_regions(predicted, reference, SPACING, 1)
    assert measured["hd95"] == pytest.approx(max(np.percentile(there, 95), np.percentile(back, 95)))
    assert measured["surface_dice"] == pytest.approx(
        ((there <= 1).sum() + (back <= 1).sum()) / (len(there) + len(back))
    )


def test_overlap_metrics_by_hand_and_empty_masks_count():
    reference, predicted, nothing = np.zeros((3, 1, 3, 12), bool)
    reference[0, 0, :4] = predicted[0, 0, 1:4] = predicted[0, 2, 6] = predicted[0, 2, 9:11] = True
    names = ("dice", "sensitivity", "relative_area_difference", "false_positive_lesions")
    assert [compare_regions(predicted, reference, SPACING, 1)[name] for name in names] == [0.6, 0.75, 0.5, 2]
    alarm, miss, quiet = (
        compare_regions(*pair, SPACING, 1) for pair in [(predicted, nothing), (nothing, reference), (nothing, nothing)]
    )
    assert (alarm["dice"], alarm["false_positive_lesions"], miss["dice"], quiet["dice"], quiet["hd95"]) == (
        0,
        3,
        0,
        1,
        0,
    )
    assert alarm["hd95"] == miss["hd95"] == pytest.approx(math.sqrt(9 + 9 + 36))


def test_losses_by_hand():
    logits = torch.tensor([[0.2, 0.6, 0.5], [0.8, 0.4, 0.5]]).log()[None].requires_grad_()
    loss = dice_ce_loss(logits, torch.tensor([[1, 0, IGNORE]]))
    assert loss.item() == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2 + 1 - (2 * 0.8 + 1) / (1.2 + 1 + 1))
    loss.backward()
    assert (logits.grad[..., 2] == 0).all()
    student = [torch.tensor([[[0.2], [0.8]]]).log(), torch.tensor([1.0, 3.0])]
    teacher = [torch.tensor([[[0.5], [0.5]]]).log(), torch.tensor([1.0, 1.0])]
    assert transfer_loss(student, teacher).item() == pytest.approx(-(math.log(0.2) + math.log(0.8)) / 2 + 2)


def test_the_papers_variants_match_its_layers():
    layers = {
        name: [layer + 1 for layer in transferred_layers(name, 5)] + [10] for name in ("m1", "m2", "m3", "m4", "m5")
    }
    assert layers == {
        "m1": [10],
        "m2": [1, 2, 3, 4, 5, 10],
        "m3": [*range(5, 11)],
        "m4": [*range(1, 11)],
        "m5": [*range(2, 11)],
    }
    teacher = build_segmenter(config("ab", architecture="fused")).unet(torch.randn(2, 2, 1, 32, 32), range(9))
    student = build_segmenter(config(architecture="plain")).unet(torch.randn(2, 1, 1, 32, 32), range(9))
    assert [each.shape for each in student] == [each.shape for each in teacher]
    assert [each.shape[-1] for each in student] == [32, 32, 16, 8, 4, 2, 4, 8, 16, 32]


def test_an_inflated_encoder_starts_as_the_flat_one():
    flat = build_segmenter(config()).unet.encoder.eval()
    deep = build_segmenter(config(dimensions="3d"), flat.backbone.state_dict()).unet.encoder.eval()
    scans = torch.randn(1, 1, 8, 32, 32)
    assert deep(scans)[-1][:, :, 1].detach().numpy() == pytest.approx(
        flat(scans[:, :, 4])[-1].detach().numpy(), abs=1e-4
    )


@pytest.mark.skipif(not has_fast_bf16(torch.device("cpu")), reason="this CPU has no bf16 instructions")
def test_two_slices_get_the_right_gradient_in_bf16():
    torch.manual_seed(0)
    convolution, features = Conv3d(36, 32, 3, padding=1, bias=False), torch.randn(8, 36, 2, 14, 14)
    [exact] = torch.autograd.grad(
        torch.conv3d(features, convolution.weight, padding=1).square().mean(), convolution.weight
    )
    with torch.autocast("cpu"):
        output = convolution(features.contiguous(memory_format=torch.channels_last_3d))
    [found] = torch.autograd.grad(output.float().square().mean(), convolution.weight)
    assert (found - exact).norm() < 0.02 * exact.norm()


def test_labels_move_with_their_scans():
    torch.manual_seed(0)
    labels = torch.zeros(16, 1, 40, 60, dtype=torch.uint8)
    labels[:, :, 10:24, 14:30] = 1
    scans, moved = random_patch_affine(labels[:, None].float(), labels, (32, 48), PatchAugmentation(), IGNORE)
    assert ((scans[:, 0] > 0.5) == (moved == 1)).float().mean() > 0.995
    assert 0.6 < (moved == 1).sum((1, 2, 3)).min() / (14 * 16) < 1
    assert len({bool(each[..., :24].eq(1).sum() > each[..., 24:].eq(1).sum()) for each in moved}) == 2


@given(st.tuples(st.integers(1, 9), st.integers(5, 150), st.integers(5, 90)), st.booleans())
def test_windows_put_every_voxel_back_in_its_place(shape, volumetric):
    plan = config("a", "3d" if volumetric else "slices", (4 if volumetric else 1, 32, 32), flip=volumetric)
    scans = np.random.default_rng(0).random((1, *shape), np.float32)

    def network(windows):
        assert max(windows.shape[2:]) <= 96
        middle = windows if volumetric else windows[:, :, 1:2]
        return [np.concatenate([1 - middle, middle], axis=1)]

    assert np.abs(predict_probabilities([network, network], scans, plan)[0] / 255 - scans[0]).max() < 0.002


def test_post_processing_is_chosen_by_what_the_masks_are_like():
    chance = np.zeros((1, 20, 20), np.float32)
    chance[0, :8, :8], chance[0, 11:16, 12:18], chance[0, 19, :3] = 0.99, 0.7, 0.6
    plan = PLAN.replace(thresholds=(50, 35))
    found, both = ProbabilityMap.of(quantise(chance[None]), plan, ONE), (chance > 0.65).astype(np.uint8)
    one = both * (np.arange(20) < 10).astype(np.uint8)
    for reference, rule in ((one, "largest"), (both, "large")):
        point = best_operating_point([found.threshold_sweep(reference, ONE, [True])], plan)
        assert point == OperatingPoint(threshold=50, rules=[rule])
        assert (found.mask(point) == reference).all()
    assert [strictest_safe_rules([mask], ONE, PLAN, 0.97) for mask in (one, both)] == [("largest",), ("large",)]


@pytest.mark.parametrize(("flip", "expected"), [(True, 0.6), (False, 0.8)])
def test_a_prediction_is_averaged_with_that_for_the_flipped_scan(flip, expected):
    scans = np.zeros((1, 6, 32, 32), np.float32)
    scans[0, 2, 4:8, 4:8] = 1

    def sees_better_on_the_left(windows):
        found = windows * np.where(np.arange(32) < 16, 0.8, 0.4)
        return [np.concatenate([1 - found, found], axis=1)]

    found = predict_probabilities([sees_better_on_the_left], scans, config(flip=flip))
    assert found[0] / 255 == pytest.approx(expected * scans[0], abs=0.003)


def test_an_organ_that_keeps_to_one_side_is_not_flipped(tmp_path):
    left = np.pad(np.ones((4, 4, 2), np.uint8), ((2, 14), (8, 8), (1, 1)))
    scan = saved(tmp_path / "scan.nii", np.random.default_rng(0).random(left.shape))
    for masks, flip in (([left, left[::-1]] * 5, True), ([left + 2 * left[::-1]] * 10, False)):
        rows = [{"scan": scan, "mask": saved(tmp_path / f"{at}.nii", mask)} for at, mask in enumerate(masks)]
        plan = plan_for(tmp_path, rows)
        assert (plan.augmentation.flip, plan.sliding_window.flip_tta) == (flip, flip)


def test_mask_values_are_kept_and_255_is_1():
    found = [numbered(*masks).values for masks in ([{1}, {255}, set()], [{255}], [{1, 255}], [{4}, {2}])]
    assert found == [(1,), (255,), (1, 255), (2, 4)]
    mask = Mask("photograph", np.array([[0, 4, 2]]))
    labels = numbered({2, 4})
    assert labels.to_values(labels.read(mask, Grid.of(mask)).classes).tolist() == [[[0, 4, 2]]]
    with pytest.raises(InputError, match=r"values \[4\]"):
        numbered({2}).read(mask, Grid.of(mask))


def test_ct_keeps_its_units_and_mri_loses_them():
    mri = head(np.random.default_rng(0))["t1"].astype(np.float32)
    ct = np.where(mri > 100, mri / 10, -1000)
    assert [
        Evidence.of(Scan("volume", each), "scan").modality == "ct"
        for each in (ct, mri, mri - 200, (mri - mri.mean()) / mri.std())
    ] == [
        True,
        False,
        False,
        False,
    ]
    assert normalise(7 * mri + 30, input_plan("median_tissue")) == pytest.approx(
        normalise(mri, input_plan("median_tissue")), abs=1e-4
    )
    assert normalise(np.array([-3000.0, -1000, 40]), input_plan("ct")) == pytest.approx([-2, -2, 0], abs=0.01)


@pytest.mark.parametrize(
    ("voxel", "units", "has_gpu", "dimensions"),
    [
        ((1, 1, 1.5), "mm", True, "3d"),
        ((1, 1, 1.5), "mm", False, "slices"),
        ((1, 1, 5), "mm", True, "slices"),
        ((1, 1, 1), "unknown", True, "slices"),
    ],
)
def test_dimensions_follow_the_anisotropy_and_the_device(tmp_path, voxel, units, has_gpu, dimensions):
    image = nibabel.Nifti1Image(np.random.default_rng(0).random((64, 64, 20)), np.diag([*voxel, 1]))
    image.header.set_xyzt_units(units)
    nibabel.save(image, tmp_path / "a.nii")
    nibabel.save(nibabel.Nifti1Image(np.ones(image.shape, np.uint8), image.affine), tmp_path / "mask.nii")
    plan = plan_for(tmp_path, [{"scan": "a.nii", "mask": "mask.nii"}], plan_for="gpu" if has_gpu else "cpu")
    size = (20 if dimensions == "3d" else 1, *[48 if has_gpu else 32] * 2)
    assert (plan.patch.dimensions, plan.patch.size) == (dimensions, size)
    assert plan.preprocessing.grid.spacing == (None if units == "unknown" else (voxel[2], 1))


def test_registration_recovers_a_known_movement():
    scans = {name: ndimage.zoom(each, (1.5, 1.5, 3), order=1) for name, each in head(np.random.default_rng(0)).items()}
    grid = np.diag([8 / 3, 8 / 3, 8 / 3, 1])
    grid[:3, 3] = -95, -95, -30
    movement = from_matvec(Rotation.from_euler("z", 6, degrees=True).as_matrix(), (7, -5, 2))
    correction = rigid_correction(
        Scan("volume", scans["flair"], movement @ grid), Scan("volume", scans["t1"], grid), RIGID
    )
    points = np.array([(60, 0, 0), (0, 60, 0), (-40, -40, 20)])
    assert np.linalg.norm(apply_affine(correction @ movement, points) - points, axis=1).max() < 1.5


def test_a_mask_moves_with_the_sequence_that_it_was_drawn_on(tmp_path):
    scans, shifted = head(np.random.default_rng(0)), from_matvec(np.eye(3), (9, -6, 0)) @ PHANTOM_GRID
    grids = {"t1": PHANTOM_GRID, "flair": shifted, "mask": shifted}
    row = row_of(**{name: saved(tmp_path / f"{name}.nii", scans[name], grid) for name, grid in grids.items()})
    aligned = load_case(row, Columns(("t1", "flair"), "mask", voxelwise=True), RIGID)
    assert apply_affine(aligned.mask.affine, (24, 24, 4)) == pytest.approx((96, 96, 32), abs=2)


@pytest.mark.parametrize(("drawn", "blanks"), [(np.s_[40:50, 40:50], True), (np.s_[2:6, 2:6], False)])
def test_a_surround_that_holds_the_lesions_is_kept(tmp_path, drawn, blanks):
    picture, mask = np.zeros((2, 100, 100), np.uint8)
    picture[30:80, 30:80], picture[2:6, 2:6], mask[drawn] = np.random.default_rng(0).integers(50, 200, (50, 50)), 255, 1
    for name, pixels in (("cells", picture), ("mask", mask)):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    plan = plan_for(tmp_path, [{"scan": "cells.png", "mask": "mask.png"}], modality="scan=us")
    assert plan.preprocessing.sector.enabled == blanks


@given(st.permutations(range(3)), st.lists(st.sampled_from([-1, 1, 0.7, -1.6]), min_size=3, max_size=3))
def test_regridding_along_the_axes_agrees_with_the_general_way(axes, steps):
    array, grid = np.random.default_rng(0).random((5, 6, 7)), from_matvec(np.eye(3)[axes] * steps, (2, 4, 3))
    expected = ndimage.affine_transform(array, grid, output_shape=(4, 5, 6), order=1, mode="nearest")
    assert regrid(array, np.eye(4), grid, (4, 5, 6)) == pytest.approx(expected)


def test_blank_slices_do_not_pull_the_registration():
    scans, grid = knee(np.random.default_rng(0), 0), np.diag([*VOXEL_MM, 1])
    partial = Scan("volume", scans["dess"] * (np.arange(8) < 6)[:, None, None], grid)
    centre = (21, 70, 70)
    moved = apply_affine(rigid_correction(partial, Scan("volume", scans["tse"], grid), RIGID), centre)
    assert moved == pytest.approx(centre, abs=1.5)


def test_a_relative_cut_finds_a_faint_lesion_whole_and_nothing_in_an_empty_scan():
    lesion = np.zeros((9, 48, 48), np.uint8)
    lesion[2:7, 10:34, 10:34] = 1
    plan = PLAN.replace(relative_thresholds=(40,))
    faint, sure, empty = (ProbabilityMap.of(quantise(peak * lesion[None]), plan, ONE) for peak in (0.3, 0.95, 0.04))
    point = OperatingPoint(threshold=40, relative=True, rules=["all"])
    assert (faint.mask(point) == sure.mask(point)).all()
    assert (faint.mask(point) != lesion).sum() < 0.05 * lesion.sum()
    assert not empty.mask(point).any()


def test_fading_moves_a_lesion_towards_the_tissue_and_leaves_the_rest():
    torch.manual_seed(0)
    lesions = torch.zeros(400, 1, 32, 32, dtype=torch.bool)
    lesions[..., 8:24, 8:24] = True
    faded = fade_lesions(-1.0 * lesions[:, None], lesions.long(), 1, [False], 0.5, 0.7)[:, 0, 0]
    assert not faded[:, :6].any()
    assert faded[:, 16, 16].min() == -1 and -0.45 < faded[:, 16, 16].max() <= -0.3
    assert (faded[:, 16, 16] == -1).float().mean() == pytest.approx(0.5, abs=0.08)


def test_three_sequences_start_as_the_three_colours_and_an_enlarged_network_keeps_the_grid():
    weights = timm.create_model("resnet18").state_dict()
    plan = config("abc", "slices", (1, 32, 48), width=None, upscale=1.5)
    segmenter, seen = build_segmenter(plan, weights), []
    first = segmenter.unet.encoder.backbone.conv1
    first.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].shape[2:]))
    assert segmenter.eval()(torch.zeros(1, 3, 3, 32, 48))[0].shape == (1, 2, 1, 32, 48)
    assert seen == [(48, 72)]
    assert (first.weight[:, 1::3] == weights["conv1.weight"]).all() and not first.weight[:, ::3].any()


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3), st.sampled_from([0, 0, 1]))
def test_regridding_only_reorders_a_map_that_is_stored_another_way(axes, signs, shift):
    array, grid = np.random.default_rng(0).random((4, 5, 5), np.float32), np.eye(4)
    grid[:3, :3] = np.eye(3)[:, axes] * signs
    grid[:3, 3] = (grid[:3, :3].sum(axis=1) < 0) * (np.array(array.shape) - 1) + [0, shift, 0]
    shape = tuple(array.shape[axis] for axis in axes)
    moved = regrid(array, np.eye(4), grid, shape)
    assert np.array_equal(moved, ndimage.affine_transform(array, grid, output_shape=shape, order=0, mode="nearest"))
    assert not np.shares_memory(moved, array)


def test_an_overlay_shows_a_missed_lesion_beside_larger_false_alarms():
    scan, reference = np.random.default_rng(0).random((1, 5, 32, 32)), np.zeros((5, 32, 32), np.uint8)
    predicted = reference.copy()
    reference[4, 4:8, 4:8], predicted[:4, 10:30, 10:30] = 1, 1
    changed = (overlay(scan, reference, predicted, 1) != overlay(scan, 0 * reference, predicted, 1)).any(axis=(0, 2))
    assert [panel.any() for panel in np.split(changed, 3)] == [False, False, True]
