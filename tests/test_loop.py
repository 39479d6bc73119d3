"""The training loop, on problems small enough to work out another way."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from locum.training.config import Optimizer
from locum.training.hardware import to_device
from locum.training.loop import OptimizerSpec, Trainer, TrainSpec
from locum.training.processes import make_fabric


def regression(room, drawn=None):
    """A training on a device that has `room` for so many examples."""

    def draw(random):
        batch = {"x": random.standard_normal((8, 3), np.float32)}
        if drawn is not None:
            drawn.append(batch["x"])
        return batch

    def loss(network, batch, done):
        if len(batch["x"]) > room:
            raise torch.OutOfMemoryError
        return (network(batch["x"]) - batch["x"].sum(1, keepdim=True)).square().mean()

    torch.manual_seed(0)
    network = nn.Linear(3, 1)
    return Trainer(
        TrainSpec(
            draw, dict, [OptimizerSpec(network, loss, Optimizer(learning_rate=0.1, cosine_decay=False))], network
        ),
        5,
        7,
        make_fabric("cpu", "fp32"),
    )


def test_a_batch_that_does_not_fit_is_taken_in_parts_with_the_same_result():
    roomy, tight = regression(8), regression(2)
    assert list(tight) == pytest.approx(list(roomy), rel=1e-5)
    assert (roomy.micro_batches, tight.micro_batches) == (1, 4)
    with pytest.raises(torch.OutOfMemoryError):
        list(regression(0))


def test_batches_that_are_drawn_ahead_follow_from_the_step_alone():
    list(regression(8, drawn := []))
    assert len(drawn) == 5
    for step, batch in enumerate(drawn):
        random = np.random.default_rng([7, step, 0])
        random.integers(2**63)
        assert np.array_equal(batch, random.standard_normal((8, 3), np.float32))


@pytest.mark.parametrize(("layer", "sides"), [(nn.Conv2d, (15, 16)), (nn.Conv3d, (3, 8, 8))])
def test_a_narrow_strided_shortcut_has_the_right_gradient(layer, sides):
    """Left to itself, oneDNN corrupts the heap here on a processor with AVX2."""
    network, scans = layer(4, 8, 1, stride=2), torch.randn(16, 4, *sides)
    exact = deepcopy(network).double()
    exact(scans.double()).square().sum().backward()
    to_device(to_device(network, torch.device("cpu")), torch.device("cpu"))(scans).square().sum().backward()
    torch.testing.assert_close(network.weight.grad.double(), exact.weight.grad, rtol=1e-3, atol=1e-2)
