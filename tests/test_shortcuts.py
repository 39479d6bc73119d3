"""What makes prediction quick must not change its answer: Locum's own ResNet-18, folded norms and kept filters."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from locum.networks.backbones import cut_backbone, inflate, stage_shrinks
from locum.networks.unet import FusedLevels, PretrainedLevels, UNet
from locum.training.hardware import placed

NORMS = nn.BatchNorm2d | nn.BatchNorm3d


def as_if_trained(network):
    """A new norm changes nothing, and a new residual branch is silent, so a wrong one would pass."""
    for norm in (each for each in network.modules() if isinstance(each, NORMS)):
        for tensor, low in ((norm.weight, 0.5), (norm.running_var, 0.5), (norm.bias, -0.5), (norm.running_mean, -0.5)):
            nn.init.uniform_(tensor, low, low + 1)
    return network


def in_timm(width, stages):
    narrowed = {"channels": (width, 2 * width, 4 * width, 8 * width)} if width else {}
    options = {"features_only": True, "feature_cls": "getter", "out_indices": stages, **narrowed}
    return timm.create_model("resnet18", in_chans=2, **options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("width", "stages"), [(None, (0, 1, 2, 3)), (8, (-1,)), (8, (-3,))])
def test_the_resnet_is_timms(width, stages, training):
    torch.manual_seed(0)
    theirs, ours = as_if_trained(in_timm(width, stages)).train(training), cut_backbone("resnet18", 2, width, stages)
    ours.network.train(training).load_state_dict(theirs.model.state_dict())
    assert ours.widths == theirs.feature_info.channels()
    assert [stage_shrinks("resnet18", 2, width)[stage] for stage in stages] == theirs.feature_info.reduction()
    # A checkpoint's optimiser knows the weights only by their order.
    assert list(dict(ours.network.named_parameters())) == list(dict(theirs.model.named_parameters()))
    pixels = torch.randn(2, 2, 40, 56)
    torch.testing.assert_close(ours.network.forward_intermediates(pixels, indices=ours.stages), theirs(pixels))


def test_the_resnet_starts_out_like_timms():
    torch.manual_seed(0)
    theirs = dict(in_timm(None, (3,)).model.named_parameters())
    for name, ours in cut_backbone("resnet18", 2, None, (3,)).network.named_parameters():
        assert ours.square().mean().item() == pytest.approx(theirs[name].square().mean().item(), rel=0.1)


@pytest.mark.parametrize(
    ("encoder", "volumetric", "folds_all"),
    [
        ("resnet18", False, True),
        ("resnet18", True, True),
        ("fused", False, True),
        ("resnet26", False, False),
        ("mobilenetv3_small_050", False, False),  # Its norms also activate.
        ("densenet121", False, False),  # Its norms come before their convolutions.
    ],
)
def test_a_network_that_only_predicts_gives_the_same_answer(encoder, volumetric, folds_all, monkeypatch):
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX2")
    torch.manual_seed(0)
    levels = FusedLevels([1, 1], 8, False) if encoder == "fused" else PretrainedLevels(encoder, 2, None)
    if volumetric:
        inflate(levels.backbone)
    network = as_if_trained(UNet(levels, 3, volumetric=volumetric, light=encoder != "fused")).eval()
    fixed = placed(deepcopy(network), torch.device("cpu"), fixed=True)
    assert any(isinstance(layer, NORMS) for layer in fixed.modules()) != folds_all
    for rows in (64, 48):
        scans = torch.randn(3, 2, 4 if volumetric else 1, rows, 64)
        with torch.inference_mode():
            [ours], [expected] = fixed(scans), network(scans)
        assert (ours - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_default_model_opens_without_the_libraries_that_take_seconds():
    script = "import sys, locum; [*map(locum.load_model, sys.argv[1:])]; print(*sys.modules)"
    models = sorted(Path(__file__).parent.glob("stored/*/model"))
    imported = set(subprocess.check_output([sys.executable, "-c", script, *models], text=True).split())
    assert "locum.networks.resnet" in imported
    assert not imported & {"timm", "torchvision", "torch._dynamo", "monai", "lightning_fabric", "matplotlib"}
