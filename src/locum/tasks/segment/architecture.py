"""Builds the segmenter that a study or a saved model describes."""

import torch
from torch import Tensor

from locum.errors import InputError
from locum.networks.backbones import inflate
from locum.networks.unet import Encoder, FusedEncoder, PlainEncoder, Segmenter, TimmEncoder, UNet
from locum.tasks.segment.description import Architecture
from locum.training.weights import Weights, describe_source, load_pretrained

PLAIN_WIDTH = 32


def build_segmenter(plan: Architecture, weights: Weights | None = None) -> Segmenter:
    """`weights` are a timm network's for the light U-Net's encoder, and the whole network's for the others."""
    channels = [count * (2 * plan.context + 1) for count in plan.channels]
    encoder: Encoder
    if plan.network == "light":
        assert plan.encoder
        encoder = TimmEncoder(plan.encoder, sum(channels), plan.width)
        if weights:
            load_pretrained(encoder.backbone, weights, _colours(sum(plan.channels), plan.context))
        if plan.volumetric:
            if plan.encoder not in ("resnet18", "resnet34", "resnet50"):
                raise InputError(
                    f"'{plan.encoder}' cannot be made 3D. Choose resnet18, 34 or 50, or --dimensions slices."
                )
            inflate(encoder.backbone)
    elif plan.network == "fused":
        encoder = FusedEncoder(channels, plan.width or PLAIN_WIDTH, plan.volumetric)
    else:
        encoder = PlainEncoder(sum(channels), plan.width or PLAIN_WIDTH, plan.volumetric)
    unet = UNet(encoder, plan.outputs, volumetric=plan.volumetric, light=plan.network == "light")
    segmenter = Segmenter(unet, plan.enlargement)
    if weights and plan.network != "light":
        load_pretrained(segmenter, weights)
    return segmenter


def _colours(channels: int, context: int) -> Tensor | None:
    """Shows the middle slice's sequences as red, green and blue. Averaged, a bright and a dark lesion would cancel."""
    if channels == 1:
        return None
    shares = (
        torch.tensor([[1, 0], [0.5, 0.5], [0, 1]]) if channels == 2 else torch.eye(3)[:, torch.arange(channels) % 3]
    )
    colours = torch.zeros(3, channels, 2 * context + 1)
    colours[:, :, context] = shares / shares.sum(dim=1, keepdim=True)
    return colours.flatten(1)


def describe_network(plan: Architecture, source: str) -> str:
    width = plan.width or PLAIN_WIDTH
    network = {
        "light": f"U-Net on a {plan.encoder}{f' of width {plan.width}' if plan.width else ''} without its last stage",
        "plain": f"U-Net of five levels from {width} channels",
        "fused": f"U-Net of five levels from {width} channels, with an encoder for each sequence and attention-guided"
        " fusion at each level",
    }[plan.network]
    neighbours = f", which saw {2 * plan.context + 1} neighbouring slices" if plan.context else ""
    enlarged = f", enlarged {plan.enlargement:g} times" if plan.enlargement > 1 else ""
    return f"a {'3D' if plan.volumetric else '2D'} {network}, from {describe_source(source)}{neighbours}{enlarged}"
