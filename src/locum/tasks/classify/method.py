"""The method of Zhang et al. (2023): masked pre-training, fine-tuning, and distillation from a frozen teacher.

From top to bottom: the networks, the losses, each stage's training, the schedules and the arms.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional

from locum.cohort.cache import Cache, Recipe
from locum.cohort.patients import Case
from locum.errors import InputError, quoted_list
from locum.networks.arrays import as_function
from locum.networks.classifier import CentreWeights, Classifier, FeatureExtractor, PeakPooling
from locum.networks.slices import SliceEncoder
from locum.preprocessing.plan import Preprocessing
from locum.preprocessing.planner import Planner, because
from locum.tasks.classify.config import ClassifierNetwork, ClassifyConfig, ClassifyPlan, ClassifySettings, Masking
from locum.tasks.classify.data import LABELLED, PRETRAINING, PSEUDO_LABELLED, TEACHER, ClassifyData, training_arrays
from locum.tasks.classify.whole_volumes import whole_volume_arrays, without_small_volumes
from locum.tasks.contract import Experiment
from locum.tasks.stages import Arm, SavedNetwork, Stage, StageContext
from locum.training.augmentation import random_affine, random_erase, random_intensity, random_slices
from locum.training.config import ScanAugmentation, Schedule
from locum.training.loop import Batch, OptimizerSpec, TrainSpec
from locum.training.losses import masked_mean
from locum.training.weights import Weights, initialiser, load_pretrained, read_weights

UNLABELLED = -1
TEACHER_BATCH = 8
SoftTargets = Callable[[Case, np.random.Generator], np.ndarray | None]  # Gives what a case is to copy, if anything.


def build_encoder(
    plan: ClassifierNetwork, preprocessing: Preprocessing, weights: Weights | None = None
) -> FeatureExtractor:
    """Build the feature extractor. The paper's networks are imported only if needed, since that takes seconds."""
    channels, shape = len(preprocessing.channels), preprocessing.fixed_shape
    encoder: FeatureExtractor
    if plan.architecture == "slices":
        sizes = plan.encoder or "", channels, shape[1:], plan.width, plan.dropped_stages
        top_hat = (plan.top_hat, plan.top_hat_gain) if plan.top_hat else None
        encoder = SliceEncoder(*sizes, plan.motion, plan.rotation_tta, plan.slab, top_hat, first_stage=plan.peaks)
    elif not plan.width:
        raise InputError(f"The {plan.architecture} network needs a width. Give it one.")
    elif plan.architecture == "vit":
        from locum.networks.vit import VisionTransformer

        encoder = VisionTransformer(channels, shape, plan.width, plan.depth)
    else:
        from locum.networks.video import VideoResNet

        encoder = VideoResNet(channels, plan.width)
    if weights:
        load_pretrained(getattr(encoder, "backbone", encoder), weights)
    return encoder


def build_classifier(config: ClassifyConfig, weights: Weights | None = None) -> Classifier:
    """Build the classifier. `weights` are its encoder's."""
    plan, scans = config.network, config.preprocessing
    through_plane = None if plan.motion else plan.centre_through_plane
    weighting = (
        CentreWeights(plan.centre_in_plane, through_plane, plan.centre_floor) if plan.pooling == "centre" else None
    )
    encoder = build_encoder(plan, scans, weights)
    places = encoder.places if plan.peaks_by_place else None
    peaks = PeakPooling(encoder.width, places, plan.peak_sharpness, plan.peak_gains, plan.peak_epsilon)
    return Classifier(encoder, len(config.classes), weighting, plan.projection, peaks if plan.peaks else None)


def cross_entropy(outputs: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Give each case's loss. The means' logits are also scored alone, or the quicker peaks would starve them."""
    each = [functional.cross_entropy(own, labels, ignore_index=UNLABELLED, reduction="none") for own in outputs[::2]]
    return torch.stack(each).mean(dim=0)


@dataclass(frozen=True)
class DistillationLoss:
    """The paper's equation 5: α^epoch · L1(teacher, student) + (1 − α^epoch) · cross-entropy, with epochs from 1.

    A batch holds `scans`, `labels`, `soft_targets` (batch × classes or features) and `has_target`. A case with no soft
    target has the whole cross-entropy, and an unlabelled one has only the L1. Any stage counts as `epochs` equal parts.
    """

    alpha: float
    epochs: int
    on_features: bool

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        logits, features, *_ = outputs = network(batch["scans"])
        if self.on_features:  # A sum over hundreds of features would drown the cross-entropy.
            distance = (features - batch["soft_targets"]).abs().mean(dim=1)
        else:
            distance = (logits.softmax(dim=1) - batch["soft_targets"]).abs().sum(dim=1)
        entropy = cross_entropy(outputs, batch["labels"])
        weight = self.alpha ** (1 + int(done * self.epochs + 1e-9)) * batch["has_target"]
        return (weight * distance).mean() + masked_mean((1 - weight) * entropy, batch["labels"] != UNLABELLED)


def supervised_loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
    return cross_entropy(network(batch["scans"]), batch["labels"]).mean()


def augment(batch: Batch, plan: ScanAugmentation, inputs: Preprocessing, *, keeps_all: bool = False) -> Batch:
    """Augment a batch's scans. With `keeps_all`, no slice is dropped and no tile is erased."""
    scans, is_volume = batch["scans"], inputs.kind == "volume"
    if plan.enabled:
        if plan.slice_share < 1 and not keeps_all:
            scans = random_slices(scans, math.ceil(plan.slice_share * scans.shape[2]))
        keeps_scale = [each.keeps_scale for each in inputs.channels]
        scans = random_intensity(random_affine(scans, plan), plan, keeps_scale, per_slice=is_volume)
        scans = scans if keeps_all else random_erase(scans, plan, per_slice=is_volume)
    return {**batch, "scans": scans.float()}


def pretraining_spec(
    context: StageContext, autoencoder: nn.Module, preprocessing: Preprocessing, how: ScanAugmentation, masking: Masking
) -> TrainSpec:
    """Train a masked auto-encoder to fill in the hidden patches of random crops."""
    from locum.networks.vit import patch_grid

    cases, batch_size, shape = context.cases[PRETRAINING], context.schedule.batch_size, preprocessing.fixed_shape
    patches = math.prod(patch_grid(shape))

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        crops = []
        for index in random.integers(len(cases), size=batch_size):
            scan = context.cache[cases[index]]
            corner = random.integers(np.subtract(scan.shape[1:], shape) + 1)
            crops.append(scan[:, *map(slice, corner, corner + shape)])
        shuffled = random.random((batch_size, patches)).argsort(axis=1)
        return {"scans": np.stack(crops), "visible": shuffled[:, int(masking.share * patches) :]}

    optimizer = OptimizerSpec(autoencoder, lambda network, batch, done: network(**batch)[0], context.schedule)
    augmented = partial(augment, plan=how, inputs=preprocessing, keeps_all=True)
    return TrainSpec(draw, augmented, [optimizer], context.network)


def classifier_spec(
    context: StageContext,
    how: ScanAugmentation,
    inputs: Preprocessing,
    balanced: bool,
    loss: DistillationLoss | None = None,
    soft_targets: SoftTargets | None = None,
    unlabelled: Sequence[Case] = (),
) -> TrainSpec:
    """Train on labels, or distil. The labelled part of a batch is the same either way, and unlabelled cases are added.

    If `balanced`, classes are drawn equally often, so that a finding as rare as 19 in 88 is in nearly every batch.
    """
    classifier, batch_size, labelled = context.network, context.schedule.batch_size, next(iter(context.cases.values()))
    if context.start:
        classifier.load_state_dict(context.start.state_dict())
    labels = np.array([case.label for case in labelled])
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    extra = min(batch_size, math.ceil(batch_size * len(unlabelled) / len(labelled)))

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        cases = [labelled[index] for index in random.choice(len(labelled), batch_size, p=weights / weights.sum())]
        cases += [unlabelled[int(random.integers(len(unlabelled)))] for _ in range(extra)]
        batch = {"scans": np.stack([context.cache[case] for case in cases])}
        batch["labels"] = np.array([UNLABELLED if case.label is None else case.label for case in cases], np.int64)
        if loss and soft_targets:
            targets = [soft_targets(case, random) for case in cases]
            nothing = np.zeros(classifier.head.in_features if loss.on_features else classifier.head.out_features)
            batch["soft_targets"] = np.array([nothing if each is None else each for each in targets], np.float32)
            batch["has_target"] = np.array([each is not None for each in targets])
        return batch

    optimizer = OptimizerSpec(classifier, loss or supervised_loss, context.schedule)
    return TrainSpec(draw, partial(augment, plan=how, inputs=inputs), [optimizer], classifier)


def teacher_outputs(teacher: nn.Module, cases: Sequence[Case], cache: Cache, on_features: bool) -> list[np.ndarray]:
    """Give the frozen teacher's probabilities or features for each case. It is run once, and not at every step."""
    network, starts = as_function(teacher), range(0, len(cases), TEACHER_BATCH)
    batches = (network(np.stack([cache[case] for case in cases[start : start + TEACHER_BATCH]])) for start in starts)
    return [each if on_features else softmax(each) for outputs in batches for each in outputs[on_features]]


def unpaired_targets(outputs: Mapping[Case, np.ndarray]) -> SoftTargets:
    """Let each case copy the teacher's output for a random case of the teacher's with the same label."""
    by_label: dict[int | None, list[np.ndarray]] = {}
    for case, output in outputs.items():
        by_label.setdefault(case.label, []).append(output)
    return lambda case, random: by_label[case.label][random.integers(len(by_label[case.label]))]


def smoothed_targets(classes: int, smoothing: float) -> SoftTargets:
    """Let each case copy its own label, with the share `smoothing` spread over all classes."""
    table = (1 - smoothing) * np.eye(classes) + smoothing / classes
    return lambda case, random: table[case.label]


SCHEDULE_FIELDS = ("epochs", "batch_size", "learning_rate", "weight_decay", "cosine_decay")
SCHEDULES = {
    "pretrain": (20, 8, 1e-3, 0.05, True),
    "teacher": (12, 16, 2e-3, 0.05, True),
    "finetune": (60, 8, 4e-3, 0.5, True),
    "distil": (25, 8, 2e-3, 0.5, True),  # The last stages of the baseline and the control have this one too.
    "supervised": (85, 8, 4e-3, 0.5, True),  # This is for arms that only fine-tune.
}
PAPER_SCHEDULES = {
    "pretrain": (200, 3, 1e-3, 0.05, False),
    "teacher": (30, 30, 1e-5, 0.0, False),
    "finetune": (10, 7, 1e-4, 0.05, False),  # The paper gives no optimiser. Its tenth epoch goes on to distillation.
    "distil": (10, 7, 1e-3, 0.05, False),
    "supervised": (25, 7, 1e-4, 0.05, False),
}


def plan_schedule(planner: Planner, name: str, **derived: object) -> Schedule:
    """Plan one schedule of the tables above. A value of None in `derived` leaves the table's."""
    why, table = ("The paper preset.", PAPER_SCHEDULES) if planner.is_paper else (Schedule.why, SCHEDULES)
    choices = because(why, **dict(zip(SCHEDULE_FIELDS, table[name], strict=True)))
    return planner.build(Schedule, **choices | {field: choice for field, choice in derived.items() if choice})


def plan_schedules(planner: Planner, data: ClassifyData, *, has_teacher: bool) -> dict[str, Schedule]:
    """Plan the schedule of every stage that the study's arms could have."""
    own = planner["schedules"]
    schedules = {"pretrain": plan_schedule(own["pretrain"], "pretrain")}
    for name in ("finetune", "distil", "supervised") if has_teacher else ("supervised",):
        schedules[name] = plan_schedule(own[name], name, learning_rate=own.option("learning_rate"))
    if has_teacher and not data.saved_teacher:
        matched = schedules["finetune"].epochs * len(data.cohorts[LABELLED]) / len(data.cohorts[TEACHER])
        is_short = not planner.is_paper and matched > SCHEDULES["teacher"][0]
        longer = because("The teacher sees as many scans as fine-tuning does.", epochs=matched) if is_short else {}
        rate = own.option("teacher_learning_rate")
        schedules["teacher"] = plan_schedule(own["teacher"], "teacher", **longer, learning_rate=rate)
    return schedules


def experiment(settings: ClassifySettings, data: ClassifyData, plan: ClassifyPlan) -> Experiment:
    """Define the paper's six rows, the baseline with equal steps, and the control."""
    shared = {"classes": data.classes, "saliency": plan.saliency, "balanced": plan.balanced}
    crop = {"roi": data.columns.roi, "centre": data.columns.centre}
    student = ClassifyConfig(
        label=settings.label, preprocessing=plan.preprocessing, network=plan.network, **shared, **crop
    )
    network = initialiser(partial(build_classifier, student), plan.network.weights, "--weights")
    train = partial(classifier_spec, how=plan.augmentation, inputs=plan.preprocessing, balanced=plan.balanced)

    def stage(name: str, label: str, schedule: str, start: Stage | None, methods: str = "") -> Stage:
        name, label = (f"{start.name}+{name}", f"{start.label}, then {label}") if start else (name, label)
        return Stage(name, label, schedule, (LABELLED,), plan.schedules[schedule], network, train, methods, start)

    def pretrain_spec(context: StageContext) -> TrainSpec:
        from locum.networks.autoencoders import MaskedAutoencoder

        channels, shape = len(plan.preprocessing.channels), plan.preprocessing.fixed_shape
        autoencoder = MaskedAutoencoder(context.network.encoder, channels, shape, plan.masking.decoder_depth)
        return pretraining_spec(context, autoencoder, plan.preprocessing, plan.augmentation, plan.masking)

    has_table = data.unlabelled is not None
    text = f"Masked pre-training used {'unlabelled patients' if has_table else 'the scans of each training fold'}."
    pretrain = stage("pretrain", "masked pre-training", "pretrain", None, text)
    pretrain = replace(pretrain, cohorts=(PRETRAINING,), train_spec=pretrain_spec, once=has_table)
    start, first = (pretrain, "Pre-trained by masking, and trained") if plan.pretrains else (None, "Trained")

    def arm(name: str, text: str, last: Stage, *, by_default: bool = True) -> Arm:
        return Arm(name, text, last, LABELLED, student, by_default)

    def labels_only(start: Stage | None) -> Stage:
        return stage("supervised", "training on labels", "supervised", start)

    # Unlabelled scans must be put to use even where the student does not pre-train.
    text, is_needed = "Pre-trained by masking, and trained on labels.", has_table and not plan.pretrains
    ablations = [
        arm("labels_only", "Trained on labels alone, in one stage.", labels_only(None), by_default=False),
        arm("pretrained", text, labels_only(pretrain), by_default=is_needed),
    ]
    if not (distillation := plan.distillation):
        arms = [arm("baseline", f"{first} on labels alone.", labels_only(start)), ablations[not plan.pretrains]]
        return _experiment(settings, data, plan, arms, None)

    teacher, source = _teacher(settings, data, plan, student)
    on_features, has_unlabelled = distillation.target == "features", bool(data.cohorts[PSEUDO_LABELLED])
    loss = DistillationLoss(distillation.alpha, distillation.epochs, on_features)

    def distil_spec(context: StageContext, *, is_self_training: bool = False) -> TrainSpec:
        unlabelled = [case for case in context.cases[PSEUDO_LABELLED] if case in data.partners]
        paired = [case for case in (*context.cases[LABELLED], *unlabelled) if case in data.partners]
        own_loss = replace(loss, on_features=on_features and not is_self_training)
        run = partial(teacher_outputs, context.teacher, cache=context.cache, on_features=own_loss.on_features)
        if settings.teacher_cases:
            theirs = context.cases[TEACHER]
            return train(context, loss=loss, soft_targets=unpaired_targets(dict(zip(theirs, run(theirs), strict=True))))
        seen = paired if is_self_training else [data.partners[case] for case in paired]
        outputs = dict(zip(paired, run(seen), strict=True))
        return train(context, loss=own_loss, soft_targets=lambda case, random: outputs.get(case), unlabelled=unlabelled)

    def distilled(start: Stage | None) -> Stage:
        partner = "a random case of its own with the same label" if settings.teacher_cases else "the same case"
        text = (
            "Distillation (Zhang et al. 2023) minimised w · L1 + (1 − w) · cross-entropy, where L1 compared the"
            f" student's {distillation.target} with the frozen teacher's for {partner},"
            f" and w = {distillation.alpha:g}^epoch."
        )
        last = stage("distil", "distillation", "distil", start, text)
        return replace(last, cohorts=(LABELLED, TEACHER, PSEUDO_LABELLED), train_spec=distil_spec, teacher=source)

    def finetuned(start: Stage | None) -> Stage:
        return stage("finetune", "fine-tuning", "finetune", start)

    finetune, instead = finetuned(start), "its own earlier predictions" if has_unlabelled else "smoothed labels"
    text = f"The control had {instead} in place of the teacher's outputs."
    if has_unlabelled:
        control, spec = (
            stage("self_train", "self-training", "distil", finetune, text),
            partial(distil_spec, is_self_training=True),
        )
        control = replace(control, cohorts=(LABELLED, PSEUDO_LABELLED), train_spec=spec, teacher=finetune)
    else:
        targets = smoothed_targets(len(data.classes), distillation.label_smoothing)
        spec = partial(train, loss=replace(loss, on_features=False), soft_targets=targets)
        control = replace(stage("smooth", "label smoothing", "distil", finetune, text), train_spec=spec)
    text = "The baseline had the student's weights, batches and steps, with cross-entropy alone."
    baseline = stage("continue", "more training on labels", "distil", finetune, text)
    # An unpaired saved teacher is not scored, since its table may be the one that it was trained on.
    is_scored = bool(data.partners) or not data.saved_teacher
    arms = [
        *[Arm("teacher", "The teacher, tested on its own scans.", source, TEACHER, teacher)] * is_scored,
        arm("baseline", f"{first} on labels for as many steps as the student.", baseline),
        arm("student", f"{first} on labels, and then distilled from the teacher.", distilled(finetune)),
        arm("control", f"The student, with {instead} in place of the teacher.", control),
        *ablations,
        arm("distilled", "Distilled from the teacher, with no earlier stage.", distilled(None), by_default=False),
        arm(
            "pretrained_distilled", "Pre-trained by masking, and then distilled.", distilled(pretrain), by_default=False
        ),
    ]
    if not plan.pretrains:
        text = "Pre-trained by masking, trained on labels, and then distilled."
        arms.append(arm("pretrained_student", text, distilled(finetuned(pretrain)), by_default=False))
    return _experiment(settings, data, plan, arms, teacher)


def _teacher(
    settings: ClassifySettings, data: ClassifyData, plan: ClassifyPlan, student: ClassifyConfig
) -> tuple[ClassifyConfig, Stage | SavedNetwork]:
    """Give the teacher's config, and the stage that trains it or the saved network that stands for that."""
    crop = {"roi": data.teacher_columns.roi, "centre": data.teacher_columns.centre}
    config = student.replace(label=settings.teacher_label or settings.label, **crop)
    if saved := data.saved_teacher:
        assert saved.weights
        config = config.replace(preprocessing=saved.config.preprocessing, network=saved.config.network)
        weights = dict(read_weights(saved.weights))
        weights |= {name: weights[name][list(data.teacher_class_order)] for name in ("head.weight", "head.bias")}
        return config, SavedNetwork(lambda: load_pretrained(build_classifier(config), weights))
    assert plan.teacher_augmentation
    config = config.replace(preprocessing=plan.teacher_preprocessing, network=plan.teacher_network)
    network = initialiser(partial(build_classifier, config), config.network.weights, "--teacher-weights")
    spec = partial(classifier_spec, how=plan.teacher_augmentation, inputs=config.preprocessing, balanced=plan.balanced)
    text = f"The teacher read {quoted_list(settings.teacher_inputs)}, and was trained anew in each fold."
    return config, Stage("teacher", "teacher", "teacher", (TEACHER,), plan.schedules["teacher"], network, spec, text)


def _experiment(
    settings: ClassifySettings, data: ClassifyData, plan: ClassifyPlan, arms: list[Arm], teacher: ClassifyConfig | None
) -> Experiment:
    """Add how each case is preprocessed. A volume that is pre-trained on whole must be larger than the grid."""
    spacing = plan.pretraining_spacing if plan.preprocessing.kind == "volume" else None
    whole = data.unlabelled.cases if data.unlabelled and spacing else {}
    data = without_small_volumes(data, whole, "the unlabelled cases", plan.preprocessing, spacing) if spacing else data
    teachers_own = {*data.cohorts.get(TEACHER, []), *data.partners.values()}

    def recipe(case: Case) -> Recipe:
        if teacher and case in teachers_own:
            return Recipe.of("classify", training_arrays, data.teacher_columns, teacher.preprocessing)
        if case.row in whole:
            return Recipe.of("classify", whole_volume_arrays, data.columns, plan.preprocessing, spacing)
        return Recipe.of("classify", training_arrays, data.columns, plan.preprocessing)

    fitted = " and threshold (highest Youden index)" * (len(data.classes) == 2)
    fitted += ", and its weights on mean and peak pooling," * plan.network.peaks
    methods = (
        f"Scans in {quoted_list(settings.inputs)} were cropped, resampled to one shape and normalised."
        f" {'Classes' if plan.balanced else 'Cases'} were drawn equally often, and each stage's last weights were kept."
    ) + f" Each fold's calibration (Platt scaling){fitted} came from the other folds' predictions." * (
        settings.folds > 1
    )
    return Experiment(data=data, arms=arms, recipe=recipe, methods=methods)
