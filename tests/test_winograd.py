"""Winograd's convolution against PyTorch's own in double precision."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from locum.networks.winograd import WinogradConv2d, use_winograd


def result_and_gradients(layer, features, slope):
    features = features.clone().requires_grad_()
    result = layer(features)
    return result, *torch.autograd.grad(result, [features, *layer.parameters()], slope)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("batch", "rows", "columns"), [(2, 16, 16), (1, 23, 26), (16, 6, 6), (9, 5, 7), (1, 130, 4)])
def test_results_and_gradients_are_those_of_a_plain_convolution(batch, rows, columns, layout, bias, monkeypatch):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 72, 3, padding=1, bias=bias).to(memory_format=layout)
    features = torch.randn(batch, 64, rows, columns).contiguous(memory_format=layout)
    slope = torch.randn(batch, 72, rows, columns)
    expected = result_and_gradients(deepcopy(layer).double(), features.double(), slope.double())

    use_winograd(layer)
    monkeypatch.delattr(nn.Conv2d, "forward")  # So that it cannot be fallen back on.
    for ours, theirs in zip(result_and_gradients(layer, features, slope), expected, strict=True):
        assert (ours - theirs).abs().max() < 5e-5 * theirs.abs().max()


@pytest.mark.parametrize(
    "other", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_alone(other):
    network = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, **{"padding": 1} | other))
    use_winograd(network)
    assert [type(layer) for layer in network] == [WinogradConv2d, nn.Conv2d]


def test_bf16_gets_the_plain_convolution():
    layer, features = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(features)
        use_winograd(layer)
        assert torch.equal(layer(features), expected)
