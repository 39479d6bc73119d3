"""Builds the classifier that a study or a saved model describes, and finds its initial weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from locum.networks.classifier import Classifier, FeatureExtractor
from locum.networks.slices import SliceEncoder
from locum.tasks.classify.description import Architecture
from locum.tasks.classify.preparation import Preparation
from locum.tasks.classify.settings import NetworkName
from locum.training.weights import (
    IMAGENET,
    KINETICS,
    Weights,
    choose_start,
    describe_source,
    get_weights,
    load_pretrained,
    read_weights,
    weights_file,
)

STANDARD_WEIGHTS = {"slices": IMAGENET, "video": KINETICS, "vit": "none"}  # The paper's ViT starts from random.
VIT_WIDTH = 768
VIDEO_WIDTH = 64


def build_classifier(architecture: Architecture) -> Classifier:
    return Classifier(_encoder(architecture), architecture.classes, architecture.projected)


def _encoder(plan: Architecture) -> FeatureExtractor:
    """Imports the paper's networks only when they are wanted, since their libraries take seconds."""
    if plan.network == "vit":
        from locum.networks.vit import VisionTransformer

        return VisionTransformer(plan.channels, plan.shape, plan.width or VIT_WIDTH, plan.depth)
    if plan.network == "video":
        from locum.networks.video import VideoResNet

        return VideoResNet(plan.channels, plan.width or VIDEO_WIDTH)
    assert plan.encoder
    return SliceEncoder(plan.encoder, plan.channels, plan.shape[1:], plan.width, motion=plan.motion, turned=plan.turned)


@dataclass
class Blueprint:
    """A classifier as it is before any training."""

    architecture: Architecture
    source: str  # A name, a file, or "none".
    _weights: Weights | None = None
    class_order: Sequence[int] | None = None  # If it is a saved classifier, used whole: its number for each class.

    @classmethod
    def of(
        cls,
        network: NetworkName,
        weights: str | None,
        encoder: str | None,
        width: int | None,
        depth: int,
        scans: Preparation,
        classes: int,
    ) -> "Blueprint":
        source, encoder = choose_start(weights, encoder, STANDARD_WEIGHTS[network], on_timm=network == "slices")
        architecture = Architecture(
            network=network,
            encoder=encoder,
            width=width,
            depth=depth,
            channels=scans.channels,
            shape=scans.shape,
            kind=scans.inputs[scans.lead].kind,
            classes=classes,
        )
        return cls(architecture, source)

    def fetch(self) -> None:
        """Gets the weights, and checks that they fit."""
        self._weights = read_weights(weights_file(self.source)) if self.class_order else get_weights(self.source)
        self.build()

    def build(self) -> Classifier:
        classifier = build_classifier(self.architecture)
        if self._weights is not None and self.class_order:
            head = {name: self._weights[name][list(self.class_order)] for name in ("head.weight", "head.bias")}
            load_pretrained(classifier, {**self._weights, **head})
        elif self._weights is not None:
            load_pretrained(getattr(classifier.encoder, "backbone", classifier.encoder), self._weights)
        return classifier

    def describe(self) -> str:
        plan = self.architecture
        width = f" at width {plan.width}" if plan.width else ""
        network = {
            "slices": f"a {plan.encoder}{width} (without the last stages that a small scan does not fill) on each"
            f" {'pair of frames' if plan.motion else 'slice'}, pooled with more weight at the centre",
            "vit": f"a 3D vision transformer of width {plan.width or VIT_WIDTH} and depth {plan.depth}",
            "video": f"an R(2+1)D-18{width}",
        }[plan.network]
        return f"{network}, from {describe_source(self.source)}"
