"""Each loss against a value worked out by hand."""

from math import log

import pytest
import torch
from torch import tensor

from locum.cohort.patients import Case
from locum.networks.autoencoders import MaskedAutoencoder
from locum.networks.vit import VisionTransformer
from locum.tasks.classify.method import UNLABELLED, DistillationLoss, smoothed_targets
from locum.training.config import Optimizer
from locum.training.loop import OptimizerSpec

LOGITS = tensor([[0.25, 0.75], [0.5, 0.5]]).log()
FEATURES = tensor([[1.0, 2, 3], [0, 0, 0]])


def network(scans):
    return LOGITS, FEATURES


def batch(labels=(1, 0), taught=(True, True), targets=((0.1, 0.9), (0.8, 0.2))):
    return {"scans": None, "labels": tensor(labels), "has_target": tensor(taught), "soft_targets": tensor(targets)}


def test_alpha_is_raised_to_epochs_counted_from_one():
    unlabelled = batch(labels=(UNLABELLED, UNLABELLED))  # Their mean L1 distance is 0.45.
    weights = [DistillationLoss(0.85, 10, False)(network, unlabelled, step / 30).item() / 0.45 for step in range(30)]
    assert weights == pytest.approx([0.85**epoch for epoch in range(1, 11) for _ in range(3)])


def test_distillation_on_probabilities_in_the_second_epoch():
    expected = 0.7225 * (0.3 + 0.6) / 2 + 0.2775 * -(log(0.75) + log(0.5)) / 2
    assert DistillationLoss(0.85, 10, on_features=False)(network, batch(), 0.1).item() == pytest.approx(expected)


def test_distillation_on_features():
    loss = DistillationLoss(0.5, 10, on_features=True)(network, batch(targets=((0.0, 2, 5), (3, -3, 3))), 0)
    assert loss.item() == pytest.approx(0.5 * 2 + 0.5 * -(log(0.75) + log(0.5)) / 2)


def test_a_case_without_a_teacher_has_the_whole_cross_entropy():
    loss = DistillationLoss(0.8, 10, on_features=False)(network, batch(taught=(True, False)), 0)
    assert loss.item() == pytest.approx((0.8 * 0.3 - 0.2 * log(0.75) - log(0.5)) / 2)


def test_a_case_without_a_label_only_copies_the_teacher():
    loss = DistillationLoss(0.8, 10, on_features=False)(network, batch(labels=(1, UNLABELLED)), 0)
    assert loss.item() == pytest.approx(0.8 * 0.45 - 0.2 * log(0.75))


def test_the_control_copies_smoothed_labels():
    assert smoothed_targets(2, 0.2)(Case(None, {}, label=1), None).tolist() == pytest.approx([0.1, 0.9])


def test_only_hidden_patches_count_in_the_reconstruction_error():
    scans = tensor([2.0, 100, 3]).repeat_interleave(8).expand(1, 1, 8, 8, 24)
    autoencoder = MaskedAutoencoder(VisionTransformer(1, (8, 8, 24), 8, 1), 1, (8, 8, 24), 1)
    for parameter in autoencoder.whole.to_voxels.parameters():
        torch.nn.init.zeros_(parameter)
    assert autoencoder(scans, visible=tensor([[1]]))[0].item() == pytest.approx((4 + 9) / 2)


def test_learning_rate_warms_up_and_decays_or_stays():
    annealed, constant = (
        OptimizerSpec(None, None, Optimizer(learning_rate=1, cosine_decay=on)) for on in (True, False)
    )
    assert [annealed.learning_rate(step, 100) for step in (0, 4, 50)] == pytest.approx([0.1, 0.5, 0.5])
    assert constant.learning_rate(99, 100) == 1
