"""Builds the generator that a study or a saved model describes."""

from locum.networks.translation import Generator, StridedEncoder, Uniform
from locum.networks.unet import TimmEncoder
from locum.tasks.anomaly.description import Architecture
from locum.training.weights import Weights, describe_source, load_pretrained

WIDTH = 64


def build_generator(plan: Architecture, weights: Weights | None = None) -> Generator | Uniform:
    """`weights` are a timm network's for the light U-Net's encoder, and the whole network's for the paper's."""
    channels = plan.sources * (2 * plan.context + 1)
    if plan.network == "uniform":
        return Uniform()
    if plan.network == "plain":
        generator = Generator(StridedEncoder(channels, plan.width or WIDTH))
        if weights:
            load_pretrained(generator, weights)
        return generator
    assert plan.encoder
    encoder = TimmEncoder(plan.encoder, channels, plan.width)
    if weights:
        load_pretrained(encoder.backbone, weights)
    return Generator(encoder)


def describe_network(plan: Architecture, source: str) -> str:
    network = f"of seven layers from {plan.width or WIDTH} channels"
    if plan.network == "light":
        network = f"on a {plan.encoder}{f' of width {plan.width}' if plan.width else ''} without its last stage"
    neighbours = f", which saw {2 * plan.context + 1} neighbouring slices" if plan.context else ""
    return f"a 2D U-Net {network}, from {describe_source(source)}{neighbours}"
