"""The batches and the loss of each stage: the method of Zhang et al. (2023)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.networks.arrays import as_function
from locum.networks.autoencoders import masked_autoencoder
from locum.networks.classifier import Classifier
from locum.networks.vit import patch_grid, to_patches
from locum.tasks.classify.description import Architecture
from locum.tasks.classify.presets import Schedule
from locum.tasks.contract import Network
from locum.training.augmentation import erase, jitter, thin
from locum.training.loop import Batch, Loss, OptimizerSpec, TrainSpec
from locum.training.losses import (
    distillation_weight,
    feature_distance,
    masked_error,
    masked_mean,
    probability_distance,
)

MASKED_SHARE = 0.5
ALPHA_EPOCHS = 10  # The paper's distillation: α^1 down to α^10.
SMOOTHING = 0.2  # The control's share of each label that is spread over all classes.
SLICE_SHARE = 0.4  # Neighbouring slices say much the same, so more patients a second beats more slices.
UNKNOWN = -1
INFERENCE_BATCH = 8

Draw = Callable[[np.random.Generator], Mapping[str, np.ndarray]]
Targets = Callable[[Case, np.random.Generator], np.ndarray | None]  # What a case is to copy, if anything.


@dataclass(frozen=True)
class Pupil:
    """A network that is about to be trained, and how."""

    classifier: Classifier
    architecture: Architecture
    schedule: Schedule
    augments: bool

    def lesson(self, draw: Draw, loss: Loss, network: nn.Module | None = None, *, whole: bool = False) -> TrainSpec:
        """`network` is the classifier unless given. Unless scans must stay `whole`, parts of them are withheld."""
        plan, schedule = self.architecture, self.schedule
        is_volume = plan.kind == "volume"
        is_thinned = not whole and is_volume and plan.network == "slices"

        def augment(batch: Batch) -> Batch:
            if not self.augments:
                return {**batch, "scans": batch["scans"].float()}
            scans = thin(batch["scans"], math.ceil(SLICE_SHARE * plan.shape[0])) if is_thinned else batch["scans"]
            scans = jitter(scans, is_volume=is_volume)
            return {**batch, "scans": scans if whole else erase(scans, is_volume=is_volume)}

        learner = self.classifier if network is None else network
        update = OptimizerSpec(learner, loss, schedule.learning_rate, schedule.weight_decay, schedule.anneal)
        return TrainSpec(draw, augment, [update], self.classifier)


class Restorer(nn.Module):
    """A masked auto-encoder on a classifier's encoder. Gives its error over the patches that are not `visible`."""

    def __init__(self, classifier: Classifier, plan: Architecture) -> None:
        super().__init__()
        self.whole = masked_autoencoder(classifier.encoder, plan.channels, plan.shape)

    def forward(self, scans: Tensor, visible: Tensor) -> list[Tensor]:
        return [masked_error(self.whole(scans, visible.long()).float(), to_patches(scans), visible.long())]


def pretraining(pupil: Pupil, cases: Sequence[Case], cache: Cache) -> TrainSpec:
    """Hides half of the patches, and learns to fill them in."""
    architecture, schedule = pupil.architecture, pupil.schedule
    shape = architecture.shape
    patches = math.prod(patch_grid(shape))

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        crops = []
        for index in random.integers(len(cases), size=schedule.batch):
            scan = cache[cases[index]]
            corner = random.integers(np.subtract(scan.shape[1:], shape) + 1)
            crops.append(scan[:, *map(slice, corner, corner + shape)])
        shuffled = random.random((schedule.batch, patches)).argsort(axis=1)
        return {"scans": np.stack(crops), "visible": shuffled[:, int(MASKED_SHARE * patches) :]}

    def loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
        return network(batch["scans"], batch["visible"])[0]

    return pupil.lesson(draw, loss, Restorer(pupil.classifier, architecture), whole=True)


def supervised(pupil: Pupil, cases: Sequence[Case], cache: Cache) -> TrainSpec:
    choose = _balanced(cases, pupil.schedule.batch)

    def loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
        return functional.cross_entropy(network(batch["scans"])[0], batch["labels"])

    return pupil.lesson(lambda random: _stack(choose(random), cache), loss)


@dataclass(frozen=True)
class DistillationLoss:
    """α^epoch · L1(teacher, student) + (1 − α^epoch) · cross-entropy: the paper's equation 5.

    A case with no teacher's output has the whole cross-entropy, and a case with no label has only the L1.
    """

    alpha: float
    on_features: bool

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        logits, features = network(batch["scans"])
        if self.on_features:
            distance = feature_distance(features, batch["targets"])
        else:
            distance = probability_distance(logits, batch["targets"])
        entropy = functional.cross_entropy(logits, batch["labels"], ignore_index=UNKNOWN, reduction="none")
        weight = distillation_weight(self.alpha, done, ALPHA_EPOCHS) * batch["taught"]
        return (weight * distance).mean() + masked_mean((1 - weight) * entropy, batch["labels"] != UNKNOWN)


def distillation(
    pupil: Pupil,
    labelled: Sequence[Case],
    unlabelled: Sequence[Case],
    targets: Targets,
    loss: DistillationLoss,
    cache: Cache,
) -> TrainSpec:
    """The labelled part of each batch is the baseline's. Cases that only the teacher labels are added to it."""
    classifier, schedule = pupil.classifier, pupil.schedule
    choose = _balanced(labelled, schedule.batch)
    extra = min(schedule.batch, math.ceil(schedule.batch * len(unlabelled) / len(labelled)))
    nothing = np.zeros(classifier.head.in_features if loss.on_features else classifier.head.out_features)

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        cases = choose(random) + [unlabelled[int(random.integers(len(unlabelled)))] for _ in range(extra)]
        taught = [targets(case, random) for case in cases]
        return _stack(cases, cache) | {
            "targets": np.array([nothing if target is None else target for target in taught], np.float32),
            "taught": np.array([target is not None for target in taught]),
        }

    return pupil.lesson(draw, loss)


def same_label_targets(opinions: Mapping[Case, np.ndarray]) -> Targets:
    """Unpaired: each case meets a random one of the teacher's with the same label."""
    by_label: dict[int | None, list[np.ndarray]] = {}
    for case, opinion in opinions.items():
        by_label.setdefault(case.stratum, []).append(opinion)
    return lambda case, random: by_label[case.stratum][random.integers(len(by_label[case.stratum]))]


def own_targets(opinions: Mapping[Case, np.ndarray]) -> Targets:
    """Paired: each case copies what the teacher made of that very case."""
    return lambda case, random: opinions.get(case)


def smoothed_targets(classes: int) -> Targets:
    table = (1 - SMOOTHING) * np.eye(classes) + SMOOTHING / classes
    return lambda case, random: table[case.stratum]


def opinions_of(teacher: nn.Module, cases: Sequence[Case], cache: Cache, *, on_features: bool) -> list[np.ndarray]:
    """The teacher is frozen, so it looks at each case once and not at every step."""
    outputs = infer(as_function(teacher), cases, cache, output=int(on_features))
    return outputs if on_features else [softmax(logits) for logits in outputs]


def infer(network: Network, cases: Sequence[Case], cache: Cache, output: int = 0) -> list[np.ndarray]:
    batches = (cases[start : start + INFERENCE_BATCH] for start in range(0, len(cases), INFERENCE_BATCH))
    return [each for batch in batches for each in network(np.stack([cache[case] for case in batch]))[output]]


def _balanced(cases: Sequence[Case], batch: int) -> Callable[[np.random.Generator], list[Case]]:
    """Draws the classes equally often, so that a finding as rare as 19 in 88 is in nearly every batch."""
    labels = np.array([case.stratum for case in cases])
    chance = 1 / np.bincount(labels)[labels]
    chance /= chance.sum()
    return lambda random: [cases[index] for index in random.choice(len(cases), batch, p=chance)]


def _stack(cases: Sequence[Case], cache: Cache) -> dict[str, np.ndarray]:
    labels = [UNKNOWN if case.stratum is None else case.stratum for case in cases]
    return {"scans": np.stack([cache[case] for case in cases]), "labels": np.array(labels, np.int64)}
