"""The anomaly task's rules, each against an answer worked out by hand or by another library."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from torch import nn

from locum.evidence.detection import label_lesions, match_lesions, voxel_average_precision
from locum.images.scan import Scan
from locum.networks.arrays import as_function
from locum.networks.translation import Generator, PatchGan, StridedEncoder
from locum.tasks.anomaly.config import GeneratorNetwork, Postprocessing, SearchRegion, Synthesis, Thresholding
from locum.tasks.anomaly.method import adversarial_loss, laplace_scale_loss
from locum.tasks.anomaly.predict import dropout_factors, list_lesions, score_map, synthesise
from locum.tasks.anomaly.region import blank_slices, inner_body
from locum.tasks.anomaly.threshold_sweep import ThresholdSweep, choose_threshold
from locum.training.config import Optimizer
from locum.training.loop import OptimizerSpec, Trainer, TrainSpec
from locum.training.processes import make_fabric

SHAPE = (4, 40, 40)
EVERYWHERE = np.ones(SHAPE, bool)
PLAIN = Postprocessing(gate="none", smoothing=(0, 0, 0), opening=3)
PAPER = GeneratorNetwork(architecture="plain", width=4, context=0, dropout=0.5, predicts_error=False)
THRESHOLDS = Thresholding().thresholds


def papers_generator(concatenates=True):
    return Generator(
        StridedEncoder(2, PAPER.width),
        PAPER.decoder_width,
        PAPER.log_error_offset,
        PAPER.mean_momentum,
        concatenates=concatenates,
    )


def threshold(case, false_positives, **rule):
    return choose_threshold([case] * 3, Thresholding(false_positives=false_positives, **rule))


def boxes(*places):
    mask = np.zeros(SHAPE, bool)
    for place in places:
        mask[place] = True
    return mask


def sweep(score, reference):
    healthy = np.broadcast_to(~reference.any(axis=(1, 2), keepdims=True), SHAPE)
    return ThresholdSweep.of(score, EVERYWHERE, reference, healthy, 1, THRESHOLDS)


def specks(*scores):
    """Single voxels in the last slice."""
    score = np.zeros(SHAPE)
    score[3, 2, : 3 * len(scores) : 3] = scores
    return score


@pytest.mark.parametrize(
    ("predicted", "found", "false"),
    [
        ([np.s_[0, :5, :4]], [True, False], 0),
        ([np.s_[0, :10, :8]], [True, False], 0),  # A quarter of it is lesion.
        ([np.s_[0, :10, :9]], [False, False], 1),
        ([np.s_[0, 0, 0]], [False, False], 0),  # A speck finds nothing, and is not false either.
        ([np.s_[0, 0, 0], np.s_[0, 3, 3], np.s_[2, :3, :3]], [True, False], 1),
        ([np.s_[:]], [False, False], 1),
    ],
)
def test_the_hit_rule(predicted, found, false):
    lesions = label_lesions(boxes(np.s_[0, :5, :4], np.s_[0, 30:, 30:]))
    matched = match_lesions(boxes(*predicted), lesions, np.array([20, 100]))
    assert (matched.found.tolist(), matched.is_false.sum()) == (found, false)


@pytest.mark.parametrize(("gap", "count"), [(2, 1), (3, 2)])
def test_a_crumb_beside_a_lesion_is_part_of_it(gap, count):
    assert label_lesions(boxes(np.s_[0, :5, :5], np.s_[0, 5 + gap, 2])).max() == count


@given(st.integers(0, 1000))
def test_every_threshold_and_the_average_precision_agree_with_a_direct_count(seed):
    random = np.random.default_rng(seed)
    reference = boxes(np.s_[1:3, 5:20, 10:25])
    score = (0.6 * random.random(SHAPE) ** 20 + 0.4 * reference * random.random(SHAPE)).round(3)
    found, row = sweep(score, reference), random.integers(len(THRESHOLDS))
    predicted = score > THRESHOLDS[row]
    assert found.dice[row] == pytest.approx(2 * (predicted & reference).sum() / (predicted.sum() + reference.sum()))
    assert found.false[row, 0] == match_lesions(predicted, reference.astype(int), np.array([450])).is_false.sum()
    assert found.average_precision == pytest.approx(average_precision_score(reference.ravel(), score.ravel()))


def test_an_empty_reference_has_no_average_precision():
    assert math.isnan(voxel_average_precision(specks(0.5), ~EVERYWHERE))


def test_the_threshold_finds_what_it_can_within_the_false_positives():
    bright, faint = boxes(np.s_[0, :6, :6]), boxes(np.s_[0, 20:26, 20:26])
    case = sweep(0.91 * bright + 0.41 * faint + specks(0.8, 0.7, 0.6, 0.31), bright | faint)
    assert threshold(case, 3) == 0.4
    assert threshold(case, 2) == 0.9


def test_without_lesions_the_threshold_is_the_lowest_within_the_false_positives():
    healthy = sweep(specks(0.81, 0.71, 0.61, 0.31), ~EVERYWHERE)
    assert [threshold(healthy, most) for most in (0.5, 1, 3)] == [0.825, 0.725, 0.325]


def test_healthy_slices_count_as_their_share_of_a_scan():
    lesion = boxes(np.s_[:2, 20:26, 20:26])
    half = sweep(0.9 * lesion + specks(0.81, 0.71, 0.61), lesion)
    assert threshold(half, 4, uses_lesions=False) == 0.625


def test_one_giant_blob_does_not_pass_as_one_false_positive():
    assert threshold(sweep(np.full(SHAPE, 0.31), ~EVERYWHERE), 3) == 0.325


def test_morphology_fills_pinholes_and_drops_specks():
    lesion = boxes(np.s_[1, 10:18, 10:18])
    difference = 0.5 * (lesion ^ boxes(np.s_[1, 13, 13], np.s_[2, 30:32, 30:32]))
    assert score_map(difference, EVERYWHERE, EVERYWHERE, PLAIN) == pytest.approx(math.tanh(0.5) * lesion)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [1, 1, 0, 1]),
        ({"gate": "hard"}, [1, 0, 0, 1]),
        ({"gate": "soft"}, [1, 1 / 9, 0, 1]),
        ({"lesions": "dark"}, [0, 0, 1, 0]),
        ({"lesions": "either"}, [1, 1, 1, 1]),
        ({"central_share": 0.8}, [1, 1, 0, 0]),
    ],
)
def test_what_each_option_keeps(change, expected):
    sure, unsure, dark, edge = places = [np.s_[1, row : row + 4, 10:14] for row in (10, 20, 30, 0)]
    difference = 0.5 * boxes(sure, unsure, edge) - 0.5 * boxes(dark)
    score = score_map(difference, 1.0 + 2 * boxes(unsure), EVERYWHERE, PLAIN.replace(**change))
    assert [score[place].mean() / math.tanh(0.5) for place in places] == pytest.approx(expected)


def test_the_losses():
    logits = torch.tensor([0, math.log(3)])
    assert adversarial_loss(logits, is_real=True) == pytest.approx(-math.log(1 / 2 * 3 / 4) / 2)
    assert adversarial_loss(logits, is_real=False) == pytest.approx(-math.log(1 / 2 * 1 / 4) / 2)
    assert laplace_scale_loss(torch.tensor(2.0), torch.tensor(3.0)) == pytest.approx(1.5 + math.log(2))


def test_the_papers_networks_have_its_layers():
    def layers(network):
        return sum(isinstance(each, nn.Conv2d) and each.kernel_size != (1, 1) for each in network.modules())

    assert (layers(papers_generator()), layers(PatchGan(3, 4))) == (7, 4)


def test_the_papers_skip_connections_are_concatenated():
    generator, scans = papers_generator().eval(), torch.randn(2, 2, 1, 32, 32)
    *skips, features = generator.unet.encoder(scans[:, :, 0])
    for up in generator.unet.decoder:
        features = up.merge(torch.cat([nn.Upsample(scale_factor=2)(features), skips.pop()], dim=1))
    expected = nn.PixelShuffle(2)(generator.unet.head(features))[:, 0]
    assert torch.allclose(generator(scans, torch.ones(1, 1, 256), torch.tensor(0.0))[0], expected, atol=1e-5)


@pytest.mark.parametrize("concatenates", [True, False])
def test_batched_samples_are_the_samples_taken_one_by_one_with_the_encoder_run_once(concatenates):
    torch.manual_seed(0)
    generator, scans = papers_generator(concatenates), np.random.default_rng(0).normal(size=(2, 3, 32, 32))
    encoded = []
    generator.unet.encoder.register_forward_hook(lambda module, inputs, output: encoded.append(len(inputs[0])))
    healthy, uncertainty = synthesise([as_function(generator)], scans, PAPER, Synthesis(samples=4))
    assert encoded == [3]
    kept = dropout_factors(Synthesis(samples=4), 0.5)
    assert (kept.mean(axis=0) == 1).all()
    apart = [as_function(generator)(scans.swapaxes(0, 1)[:, :, None], each[None], np.array(0))[0] for each in kept]
    assert healthy == pytest.approx(np.mean(apart, axis=0), abs=1e-5)
    assert uncertainty**2 == pytest.approx(np.var(apart, axis=0), abs=1e-5)
    assert (uncertainty**2).mean() > 1e-5


def test_injection_puts_the_training_mean_in_place_of_the_bottleneck_features():
    torch.manual_seed(0)
    generator, kept, seen = papers_generator(concatenates=False), torch.ones(1, 1, 256), []
    generator.unet.decoder[0].narrow.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    for shift in range(3):
        generator(torch.randn(2, 2, 1, 32, 32) + shift, kept, torch.tensor(0.0))
    generator.eval()(torch.randn(1, 2, 1, 32, 32), kept, torch.tensor(1.0))
    assert torch.allclose(seen[3], torch.cat(seen[:3]).mean((0, 2, 3), keepdim=True), atol=1e-5)


def test_the_weights_with_the_least_validation_error_are_kept():
    network = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(network.weight)
    constant = Optimizer(learning_rate=0.1, weight_decay=0, cosine_decay=False)
    rising = OptimizerSpec(network, lambda each, batch, done: -each(torch.ones(1)).sum(), constant)
    spec = TrainSpec(lambda random: {}, dict, [rising], network, lambda device: abs(network.weight.item() - 0.6), 10)
    assert min(Trainer(spec, 20, 0, make_fabric("cpu", "fp32"))) == pytest.approx(-1.9, abs=1e-4)
    assert network.weight.item() == pytest.approx(0.6, abs=1e-4)


def test_the_body_is_filled_and_loses_its_rim():
    radius = np.hypot(*np.indices((100, 100)) - 49.5)
    head = np.where((radius < 40) & (np.abs(radius - 35) > 1) & (radius > 8), 0.0, -2)
    scans = np.array([[head, head], [head, np.full_like(head, -2)]])
    body = inner_body(scans, SearchRegion())[0]
    assert body[radius < 33].all() and not body[radius > 36].any()
    assert blank_slices(scans, SearchRegion()).tolist() == [False, True]


def test_the_table_of_lesions():
    large, small = boxes(np.s_[1:3, 10:20, 10:20]), boxes(np.s_[0, 30:33, 0:3])
    target = Scan("volume", large, np.diag([5.0, 2, -1, 1]), in_mm=True)
    first, second = list_lesions(large | small, 0.5 * large + 0.75 * small, target)
    assert list(first.values()) == pytest.approx([1, 9, 0.09, 0, 62, -1, 0.75])
    assert list(second.values()) == pytest.approx([2, 200, 2, 7.5, 29, -14.5, 0.5])
