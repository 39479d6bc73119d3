"""The match task's geometry, losses, networks and protocol, each against an independent answer."""

import json
import math

import cv2
import numpy as np
import pytest
import torch
from helpers import row_of
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import locum
from locum.cohort.cache import SCANS, Cache, Recipe
from locum.cohort.patients import Case
from locum.networks.keypoints import LargeKernel
from locum.networks.swin import SwinRetina
from locum.tasks.match import method
from locum.tasks.match.augmentation import PatchSampler
from locum.tasks.match.config import Fitting, Junctions, Losses, Preprocessing, Refinement, Sampling
from locum.tasks.match.data import junctions
from locum.tasks.match.demo import retina
from locum.tasks.match.metrics import MatchScorer, Output
from locum.tasks.match.pairs import category_of, read_points
from locum.tasks.match.registration import Keypoints, fit_homography, fit_quadratic, match, refine
from locum.tasks.match.retina import Retina
from locum.tasks.match.transform import Transform, apply_affine, warp

CENTRE, WORKING = np.array([160.0, 160.0]), Preprocessing(side=320)
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def curved(random, local=2):
    matrix = np.eye(3, 6) + np.outer((1, 1, 0), (0.05, 0.05, 10, 5e-5, 5e-5, 5e-5)) * random.uniform(-1, 1, (3, 6))
    return Transform(matrix, CENTRE, np.diag([1 / 80, 1 / 80, 1]), random.uniform(-local, local, (4, 5, 2)))


@given(seeds)
def test_a_transform_inverts_and_composes(random):
    transform, points = curved(random), random.uniform(0, 320, (20, 2))
    before, after = (np.eye(3) + np.outer((1, 1, 0), (0.2, 0.2, 9)) * random.uniform(-1, 1, (3, 3)) for _ in range(2))
    assert transform.to_moving(transform.to_fixed(points)) == pytest.approx(points, abs=1e-4)
    expected = apply_affine(transform.to_fixed(apply_affine(points, before)), after)
    assert transform.compose(before, after).to_fixed(points) == pytest.approx(expected)


def test_a_saved_transform_follows_its_own_formula(tmp_path):
    curved(np.random.default_rng(0)).save(tmp_path / "t.json")
    saved, (x, y) = json.loads((tmp_path / "t.json").read_text()), (101.5, 37.0)
    u, v, w = np.dot(saved["matrix"], (x, y, 1, x * x, x * y, y * y))
    a, b, _ = np.dot(saved["to_grid"], (x, y, 1))
    shifts = np.array(saved["shifts"])
    local = sum(shifts[i, j] * math.exp(-((a - j) ** 2 + (b - i) ** 2) / 2) for i, j in np.ndindex(4, 5))
    assert locum.load_transform(tmp_path / "t.json").to_fixed([x, y])[0] == pytest.approx(local + np.array([u, v]) / w)
    (tmp_path / "t.json").write_text('{"format": 1, "matrix": [1]}')
    with pytest.raises(locum.InputError, match="is not a transform"):
        locum.load_transform(tmp_path / "t.json")


def test_a_warp_agrees_with_opencv():
    picture = cv2.GaussianBlur(np.random.default_rng(0).random((200, 300), np.float32), (0, 0), 2)
    homography = np.array([[1.02, 0.05, 7], [-0.03, 0.97, -4], [1e-4, -5e-5, 1]])
    ours = warp(picture, Transform.projective(homography, CENTRE).to_moving, (190, 310))
    theirs = cv2.warpPerspective(picture, homography, (310, 190))
    assert np.abs(ours - theirs)[20:-30, 30:-30].max() < 0.002


@pytest.mark.parametrize("seed", range(4))
def test_a_curved_warp_is_found_when_six_matches_in_seven_are_wrong(seed):
    random = np.random.default_rng(seed)
    truth, moving = curved(random, local=0), random.uniform(0, 320, (420, 2))
    fixed = np.vstack([truth.to_fixed(moving[:60]) + random.normal(0, 0.5, (60, 2)), random.uniform(0, 320, (360, 2))])
    found = fit_quadratic(fit_homography(moving, fixed, CENTRE, Fitting()), moving, fixed, Fitting())
    assert np.linalg.norm(found.to_fixed(moving) - truth.to_fixed(moving), axis=1).mean() < 0.6


def test_correlation_follows_a_local_swelling_to_a_fraction_of_a_pixel():
    fixed = Retina.of(retina(np.random.default_rng(0))[0], WORKING)

    def swollen(points):
        return points + (3, -2) + 4 * np.exp(-((points - 190) ** 2).sum(axis=1, keepdims=True) / 60**2)

    moving = fixed.warped(swollen, (320, 320))
    found, agrees = refine(Transform.projective(np.eye(3), CENTRE), fixed, moving, Refinement(), Fitting())
    points = np.random.default_rng(1).uniform(80, 240, (50, 2))
    assert np.linalg.norm(found.to_fixed(points) - swollen(points), axis=1).mean() < 0.3
    assert agrees.mean() > 0.9


def test_matches_are_mutual_and_pass_the_ratio_test_as_in_opencv():
    random = np.random.default_rng(0)
    sets = [functional.normalize(torch.tensor(random.normal(size=(count, 5)))).float().numpy() for count in (40, 50)]
    moving, fixed = (Keypoints(np.repeat(np.arange(len(each))[:, None], 2, 1), each) for each in sets)
    mutual = {(each.queryIdx, each.trainIdx) for each in cv2.BFMatcher(crossCheck=True).match(*sets)}
    clear = {(a.queryIdx, a.trainIdx) for a, b in cv2.BFMatcher().knnMatch(*sets, 2) if a.distance < 0.8 * b.distance}
    assert set() != mutual & clear != clear
    for is_mutual, expected in ((True, mutual & clear), (False, clear)):
        assert {(a[0], b[0]) for a, b in zip(*match(moving, fixed, 0.8, mutual=is_mutual), strict=True)} == expected


@pytest.mark.parametrize("surround", [0, 255])
def test_the_working_retina_ignores_size_border_and_burned_in_text(surround):
    pixels = retina(np.random.default_rng(0))[0]
    large = np.pad(cv2.resize(pixels, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC), ((0, 0), (400, 100), (0, 0)))
    large[large[..., 0] < 30] = surround
    cv2.putText(large, "OD 45", (20, 80), cv2.FONT_HERSHEY_SIMPLEX, 2, (255 - surround,) * 3, 4)
    small, big = Retina.of(pixels, WORKING), Retina.of(large, WORKING)
    points = np.array([[60.0, 170], [250, 100]])
    assert apply_affine(3 * points + (401, 1), big.affine) == pytest.approx(apply_affine(points, small.affine), abs=1.5)


def test_junctions_are_forks_and_crossings_but_not_ends_or_bumps():
    mask = np.zeros((120, 160), np.uint8)
    for start, end in (((10, 60), (150, 60)), ((40, 60), (20, 15)), ((110, 15), (110, 105)), ((75, 60), (75, 64))):
        cv2.line(mask, start, end, 1, 3)
    assert np.array(sorted(junctions(mask > 0, Junctions()).tolist())) == pytest.approx(
        np.array([[40, 60], [110, 60]]), abs=2
    )
    assert junctions(mask > 1, Junctions()).shape == (0, 2)


@pytest.mark.parametrize(
    "text",
    ["x,y\n1.5,20\n3,4\n", "\ufeffMarks\r\n\r\nKind;Y; X\r\nfork;20;1,5\r\n;;\r\nfork;4;3", "y\tx\n2e1\t1.5\n4\t3\n"],
)
def test_point_files_are_read_as_people_save_them(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    assert read_points(tmp_path / "p.csv", "", (50, 100)).tolist() == [[1.5, 20], [3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2\n3,4", "no header with a column 'x'"),
        ("x,z\n1,2", "but no 'y'"),
        ("x,y\n1,nan", "row 2: 'nan' is not a number"),
        ("x,y\n1,5,2,5", "more cells than the header"),
        ("x,y\n5,5\n20,70", r"row 3: \(20, 70\) is outside the photograph, which is 100 × 50"),
    ],
)
def test_faults_in_a_point_file_are_named(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(locum.InputError, match=cause):
        read_points(tmp_path / "p.csv", "", (50, 100))


def sampler_of(folder, image, keypoints):
    case = Case(row_of(), {})
    cache = Cache(folder, {case: {}}, {case: Recipe("eye", lambda case: {SCANS: image, "keypoints": keypoints})})
    cache.store(case)
    return PatchSampler(cache, {"labelled": [case]}, Sampling(patch=128))


def test_masks_without_any_junction_are_refused(tmp_path):
    with pytest.raises(locum.InputError, match="no vessel mask has a junction"):
        sampler_of(tmp_path, np.zeros((320, 320), np.float32), np.empty((0, 2)))


def test_keypoints_lie_on_the_same_spots_in_both_views_of_a_patch(tmp_path):
    spots = np.array([(x, y) for x in range(20, 300, 30) for y in range(20, 300, 30)], float)
    image = method.label_map(torch.tensor(spots)[None].float(), torch.ones(1, len(spots)), 320, Losses())[0, 0].numpy()
    sampler = sampler_of(tmp_path, image, spots)
    batch = {name: torch.tensor(each) for name, each in sampler.draw(np.random.default_rng(0), 6).items()}
    for view, points in (
        ("first", batch["keypoints"]),
        ("second", method.warp_points(batch["keypoints"], batch["affine"])),
    ):
        inside = ((points > 1) & (points < 126)).all(dim=2)
        assert inside.sum() > 20
        assert method.sample_at(batch[view], points, 128)[inside].min() > 0.85


def test_a_label_is_a_gaussian_of_13_pixels_with_a_peak_of_one():
    label = method.label_map(torch.tensor([[[20.0, 9], [5, 25]]]), torch.tensor([[True, False]]), 32, Losses())[0, 0]
    bell = cv2.getGaussianKernel(13, 2.5)
    assert label[3:16, 14:27].numpy() == pytest.approx(bell @ bell.T / bell.max() ** 2, abs=1e-5)
    assert label.count_nonzero() == 13 * 13


def test_the_descriptor_losses_match_torchs():
    anchors, partners = torch.randn(2, 1, 6, 8, generator=torch.Generator().manual_seed(0))
    valid = torch.tensor([[True] * 5 + [False]])
    cosines = functional.cosine_similarity(anchors[0, :5, None], partners[0, None, :5], dim=2)
    each_way = [functional.cross_entropy(each / 0.07, torch.arange(5)) for each in (cosines, cosines.T)]
    assert torch.isclose(
        method.Similarities.of(anchors, partners, valid).contrastive_loss(Losses().temperature), sum(each_way) / 2
    )
    # Of two points, the hardest negative and the random one are the same.
    expected = functional.triplet_margin_with_distance_loss(
        anchors[0, :2],
        partners[0, :2],
        partners[0, :2].flip(0),
        distance_function=lambda a, b: 1 - functional.cosine_similarity(a, b),
        margin=0.8,
    )
    assert torch.isclose(
        method.Similarities.of(anchors[:, :2], partners[:, :2], valid[:, :2]).triplet_loss(Losses().margin), expected
    )


def test_expansion_needs_a_repeat_the_right_partner_and_no_label_nearby():
    points = torch.tensor([[[10.0, 10], [40, 10], [70, 10], [100, 10]]])
    similar = method.Similarities.of(torch.eye(5)[None, :4], torch.eye(5)[None, [0, 1, 4, 3]], torch.ones(1, 4) > 0)
    scores, labels = torch.tensor([[0.9, 0.4, 0.9, 0.9]]), torch.tensor([[[103.0, 12]]])
    found = method.keypoint_expansion(points, scores, similar, labels, Losses())
    assert found.tolist() == [[True, False, False, False]]


@pytest.mark.parametrize(("outputs", "sizes"), [(4, (1, 3, 5)), (6, (3, 7))])
def test_folded_kernels_equal_the_sum_of_their_branches(outputs, sizes):
    layer, features = LargeKernel(4, outputs, sizes), torch.randn(2, 4, 9, 9)
    expected = sum(branch(features) for branch in layer.branches) + (features if outputs == 4 else 0)
    assert torch.allclose(layer(features), expected, atol=1e-5)


def test_the_transformer_is_monais_swin_unetr():
    network, pixels = SwinRetina(12, 0.5, 16, -3.0, light=False).eval(), torch.randn(1, 1, 64, 128)
    assert torch.allclose(network.levels(pixels)[0], network.unetr(pixels), atol=1e-5)
    assert network(pixels)[1].shape == (1, 16, 8, 16)


def test_the_fire_protocol():
    errors = {
        "S": [[0.5] * 3, [2.0] * 3, [1, 1, 51]],  # Under 25, 23 and 8 of the thresholds.
        "p": [[np.nan] * 3],
        "P": [[21, 21, 1]],  # Under 11.
    }
    pairs = [(row_of(category=name), np.array(each)) for name, listed in errors.items() for each in listed]
    cases = [Case(row, {}, category_of(row)) for row, _ in pairs]
    scorer = MatchScorer(None, cases)
    outputs = [
        Output(dict.fromkeys(("result", "homography", "quadratic"), each), 0, each[0] != 0.5) for _, each in pairs
    ]
    metrics = scorer.metrics(scorer.results(cases, outputs, None), np.array([[1.0] * 5, [1, 1, 1, 0, 0]]))
    assert list(metrics) == list(scorer.metric_names)
    expected = {"auc_s": 56 / 75, "auc_p": 11 / 50, "mauc": (56 / 75 + 11 / 50) / 2}
    expected |= {"acceptable": 0.4, "inaccurate": 0.4, "failed": 0.2, "refused": 0.8}
    assert {name: metrics[name][0] for name in expected} == pytest.approx(expected)
    assert np.isnan(metrics["mauc"][1])
