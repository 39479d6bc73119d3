"""Each loss against a value worked out by hand."""

from math import log

import pytest
import torch
from torch import tensor

from locum.cohort.patients import Case
from locum.tasks.classify.lessons import UNKNOWN, DistillationLoss, smoothed_targets
from locum.training.loop import OptimizerSpec
from locum.training.losses import distillation_weight, feature_distance, masked_error, probability_distance

LOGITS = tensor([[0.25, 0.75], [0.5, 0.5]]).log()
FEATURES = tensor([[1.0, 2, 3], [0, 0, 0]])


def network(scans):
    return LOGITS, FEATURES


def batch(labels=(1, 0), taught=(True, True), targets=((0.1, 0.9), (0.8, 0.2))):
    return {"scans": None, "labels": tensor(labels), "taught": tensor(taught), "targets": tensor(targets)}


def test_distances():
    assert probability_distance(LOGITS, tensor([[0.1, 0.9], [0.8, 0.2]])).tolist() == pytest.approx([0.3, 0.6])
    assert feature_distance(FEATURES, tensor([[0.0, 2, 5], [3, -3, 3]])).tolist() == pytest.approx([1, 3])


def test_alpha_is_raised_to_epochs_counted_from_one():
    weights = [distillation_weight(0.85, step / 30, 10) for step in range(30)]
    assert weights == pytest.approx([0.85**epoch for epoch in range(1, 11) for _ in range(3)])


def test_distillation_on_probabilities_in_the_second_epoch():
    expected = 0.7225 * (0.3 + 0.6) / 2 + 0.2775 * -(log(0.75) + log(0.5)) / 2
    assert DistillationLoss(0.85, on_features=False)(network, batch(), 0.1).item() == pytest.approx(expected)


def test_distillation_on_features():
    loss = DistillationLoss(0.5, on_features=True)(network, batch(targets=((0.0, 2, 5), (3, -3, 3))), 0)
    assert loss.item() == pytest.approx(0.5 * 2 + 0.5 * -(log(0.75) + log(0.5)) / 2)


def test_a_case_without_a_teacher_has_the_whole_cross_entropy():
    loss = DistillationLoss(0.8, on_features=False)(network, batch(taught=(True, False)), 0)
    assert loss.item() == pytest.approx((0.8 * 0.3 - 0.2 * log(0.75) - log(0.5)) / 2)


def test_a_case_without_a_label_only_copies_the_teacher():
    loss = DistillationLoss(0.8, on_features=False)(network, batch(labels=(1, UNKNOWN)), 0)
    assert loss.item() == pytest.approx(0.8 * 0.45 - 0.2 * log(0.75))


def test_the_control_copies_smoothed_labels():
    assert smoothed_targets(2)(Case(None, {}, 1), None).tolist() == pytest.approx([0.1, 0.9])


def test_only_hidden_patches_count_in_the_reconstruction_error():
    predicted = tensor([[[1.0, 3], [100, 100], [2, 2]]])
    assert masked_error(predicted, torch.zeros(1, 3, 2), visible=tensor([[1]])).item() == pytest.approx((5 + 4) / 2)


def test_learning_rate_warms_up_and_decays_or_stays():
    annealed, constant = (OptimizerSpec(None, None, 1.0, 0, anneal) for anneal in (True, False))
    assert [annealed.rate_at(step, 100) for step in (0, 4, 50)] == pytest.approx([0.1, 0.5, 0.5])
    assert constant.rate_at(99, 100) == 1
