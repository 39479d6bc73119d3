"""The method of Li et al. (ISMRM 2020): a teacher on several sequences is distilled into a U-Net on one.

From top to bottom: the networks, the loss, a stage's training, the schedules and the arms.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.cohort.cache import Cache, Recipe
from locum.cohort.patients import Case
from locum.cohort.table import normalised_name
from locum.errors import InputError, quoted_list
from locum.inference.config import OperatingPoint
from locum.inference.postprocessing import ProbabilityMap, strictest_safe_rules
from locum.inference.sliding_window import Network
from locum.networks.arrays import as_function
from locum.networks.backbones import inflate
from locum.networks.unet import Encoder, FusedEncoder, PlainEncoder, Segmenter, TimmEncoder, UNet, resized
from locum.preprocessing.labels import IGNORE
from locum.preprocessing.planner import Choice, Planner
from locum.tasks.contract import Experiment, Predictor
from locum.tasks.segment.config import Patch, SegmentConfig, SegmentNetwork, SegmentPlan, SegmentSettings
from locum.tasks.segment.data import (
    LABELLED,
    PARTIAL,
    PSEUDO_LABELLED,
    SCORED,
    TEACHER,
    TEACHER_SCORED,
    SegmentData,
    has_all,
    training_arrays,
)
from locum.tasks.segment.predict import predict_probabilities
from locum.tasks.segment.sampling import PatchSampler, Source, find_modality_swaps, swap_candidates
from locum.tasks.stages import Arm, SavedNetwork, Stage, StageContext, default_epochs
from locum.training.augmentation import fade_lesions, random_patch_affine, random_patch_intensity
from locum.training.config import Schedule
from locum.training.loop import Batch, OptimizerSpec, TrainSpec
from locum.training.losses import dice_ce_loss, marginal_loss
from locum.training.weights import Weights, initialiser, load_pretrained, read_weights, safetensors_bytes

TRANSFERS = {  # The paper's five variants, by the layers that they match.
    "m1": "the output",
    "m2": "the encoder's levels and the output",
    "m3": "the deepest level, the decoder's levels and the output",
    "m4": "every level and the output",
    "m5": "every level but the first, and the output",
}


def build_segmenter(config: SegmentConfig, weights: Weights | None = None) -> Segmenter:
    """Build the U-Net. `weights` are timm's for a light network's encoder, and the whole network's for the others."""
    plan, patch, is_light = config.network, config.patch, config.network.architecture == "light"
    channels = [each.channels * (2 * patch.neighbours + 1) for each in config.preprocessing.inputs.values()]
    encoder: Encoder
    if is_light:
        encoder = TimmEncoder(plan.encoder or "", sum(channels), plan.width)
        if weights:
            load_pretrained(encoder.backbone, weights, _colours(len(config.preprocessing.channels), patch.neighbours))
        if patch.is_3d:
            if plan.encoder not in ("resnet18", "resnet34", "resnet50"):
                raise InputError(f"'{plan.encoder}' cannot be made 3D. Use resnet18, 34 or 50, or --dimensions slices.")
            inflate(encoder.backbone)
    elif not plan.width:
        raise InputError(f"A {plan.architecture} U-Net has no standard width. Give it one.")
    elif plan.architecture == "fused":
        encoder = FusedEncoder(channels, plan.width, plan.levels, patch.is_3d)
    else:
        encoder = PlainEncoder(sum(channels), plan.width, plan.levels, patch.is_3d)
    light_width = plan.decoder_width if is_light else None
    unet = UNet(encoder, len(config.labels.classes) + 1, is_3d=patch.is_3d, light_width=light_width)
    if unet.head.get_parameter("weight").shape[1] < plan.narrow_below:
        by_class = unet.head.get_parameter("bias").detach().view(-1, encoder.first_stride**2)
        by_class[0], by_class[1:] = 0, plan.foreground_logit
    segmenter = Segmenter(unet, plan.upscale)
    if weights and not is_light:
        load_pretrained(segmenter, weights)
    return segmenter


def _colours(channels: int, neighbours: int) -> Tensor | None:
    """Show the middle slice's sequences as red, green and blue. In a mean, bright and dark lesions cancel."""
    if channels == 1:
        return None
    in_turn = torch.eye(3)[:, torch.arange(channels) % 3]
    shares = torch.tensor([[1, 0], [0.5, 0.5], [0, 1]]) if channels == 2 else in_turn
    colours = torch.zeros(3, channels, 2 * neighbours + 1)
    colours[:, :, neighbours] = shares / shares.sum(dim=1, keepdim=True)
    return colours.flatten(1)


def transferred_layers(transfer: str, levels: int) -> tuple[int, ...]:
    """List the layers that are matched besides the output. With five levels, there are the paper's ten in all."""
    first, end = {"m2": (0, levels), "m3": (levels - 1, None), "m4": (0, None), "m5": (1, None)}.get(transfer, (0, 0))
    return tuple(range(2 * levels - 1)[first:end])


def mask_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Give Dice + cross-entropy. A batch has `members` and `drawn` if structures overlap, or some are undrawn."""
    if "members" in batch:
        return marginal_loss(logits, batch["labels"], batch["members"], batch["drawn"])
    return dice_ce_loss(logits, batch["labels"])


def transfer_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Give the cross-entropy between the logits, which come first, plus the mean squared error of each other layer."""
    entropy = -(teacher[0].float().softmax(dim=1) * student[0].float().log_softmax(dim=1)).sum(dim=1).mean()
    errors = (functional.mse_loss(ours, theirs) for ours, theirs in zip(student[1:], teacher[1:], strict=True))
    return sum(errors, entropy)


@dataclass(frozen=True)
class DistillationLoss:
    """Dice + cross-entropy + `weight` × `transfer_loss` to a frozen teacher that sees the same augmented patch.

    A batch holds `scans` and `teacher_scans` (batch × channels × slices × rows × columns), `labels`, and `has_teacher`
    for the patches whose case has all of the teacher's scans. The teacher is run on at most `share` of the batch.
    """

    teacher: UNet
    teacher_size: Sequence[int]  # The rows and columns of a patch, as the teacher sees it.
    layers: tuple[int, ...]
    weight: float
    share: float

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        outputs = network(batch["scans"], self.layers)
        loss = mask_loss(outputs[0], batch)
        taught = batch["has_teacher"] & (batch["has_teacher"].cumsum(0) <= self.share * len(batch["has_teacher"]))
        if taught.any():
            theirs = self.teacher(resized(batch["teacher_scans"][taught], self.teacher_size), self.layers)
            theirs = [resized(layer, ours.shape[-2:]) for layer, ours in zip(theirs, outputs, strict=True)]
            loss = loss + self.weight * transfer_loss([each[taught] for each in outputs], theirs)
        return loss


def supervised_loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
    return mask_loss(network(batch["scans"])[0], batch)


def train_spec(
    context: StageContext,
    plan: SegmentPlan,
    config: SegmentConfig,
    teacher: SegmentConfig | None = None,
    transfer: str | None = None,
    swap_from: Sequence[str] = (),
) -> TrainSpec:
    """Train the network of `config`.

    Args:
        teacher: The model that gives pseudo-labels and, with a `transfer`, soft targets too.
        swap_from: The columns that may be swapped in for the network's own, as augmentation.
    """
    segmenter, cache, masks, sampling = context.network, context.cache, context.cache.part("masks"), plan.sampling
    labelled = next(iter(context.cases.values()))
    sources = [Source(labelled, masks, 1)]
    if partial_cases := context.cases.get(PARTIAL):
        most = sampling.max_partial_share / (1 - sampling.max_partial_share)
        sources.append(Source(partial_cases, masks, min(len(partial_cases) / len(labelled), most)))
    if teacher and (unlabelled := context.cases[PSEUDO_LABELLED]):
        share = min(len(unlabelled) / len(labelled), 1 / sampling.min_labelled_share - 1)
        sources.append(Source(unlabelled, _pseudo_labels(context, plan, teacher), share))

    own, cached, distillation = config.preprocessing, plan.preprocessing, plan.distillation
    loss, theirs, swaps, swap_probability = None, list(swap_from), dict[str, str](), 0.0
    if teacher and transfer and distillation:
        frozen, theirs = context.teacher.eval().requires_grad_(False), teacher.preprocessing.columns
        layers = transferred_layers(transfer, len(frozen.unet.encoder.widths))
        share = 1 if transfer in TRANSFERS else distillation.batch_share
        loss = DistillationLoss(frozen.unet, frozen.upscaled(plan.patch.size[1:]), layers, distillation.weight, share)
    if swap_from and distillation:
        swaps = find_modality_swaps(own.columns, swap_from, labelled, cached, cache, distillation)
        swap_probability = distillation.swap_probability

    members, classes = config.labels.members, len(config.labels.classes)
    sampler = PatchSampler(cache, sources, plan, members)
    is_marginal = sampler.has_undrawn or members[1:].sum() > classes
    student_channels, teacher_channels = cached.channels_of(own.columns), cached.channels_of(theirs)
    channels = list(dict.fromkeys(student_channels + teacher_channels))
    dropout = [sampling.optional_dropout * (column in config.optional) for column in own.columns]

    def swapped(case: Case, column: str, random: np.random.Generator) -> str:
        other = swaps.get(column)
        return other if other and case.row[other] and random.random() < swap_probability else column

    def draw(random: np.random.Generator) -> Mapping[str, np.ndarray]:
        cases, patches = sampler.draw(random, context.schedule.batch_size, channels)
        has = np.array([[bool(case.row[column]) for column in own.columns] for case in cases])
        kept = has & (random.random(has.shape) >= dropout)
        kept = np.where(kept.any(axis=1, keepdims=True), kept, has)
        shown = [cached.channels_of([swapped(case, column, random) for column in own.columns]) for case in cases]
        return patches | {
            "shown": np.array([[channels.index(channel) for channel in each] for each in shown]),
            "kept": np.repeat(kept, [each.channels for each in own.inputs.values()], axis=1),
            "has_teacher": np.array([has_all(case.row, theirs) for case in cases]),
        }

    def augment(drawn: Batch) -> Batch:
        sides, how, varied = plan.patch.size[1:], plan.augmentation, []
        size = segmenter.upscaled(sides)
        scans, labels = random_patch_affine(drawn["scans"], drawn["labels"], sides, how, IGNORE, size)
        # The student's channels are varied first, so that they get the same random numbers as the baseline's.
        for part in (
            part for part in (slice(len(student_channels)), slice(len(student_channels), None)) if channels[part]
        ):
            kept = [cached.channels[channel].keeps_scale for channel in channels[part]]
            faded = fade_lesions(scans[:, part], labels, classes, kept, how.fade_probability, how.max_fading)
            varied.append(random_patch_intensity(faded, how, kept))
        scans = torch.cat(varied, dim=1)
        return {
            "scans": scans[torch.arange(len(scans))[:, None], drawn["shown"]] * drawn["kept"][:, :, None, None, None],
            "labels": labels,
            "teacher_scans": scans[:, [channels.index(channel) for channel in teacher_channels]],
            "has_teacher": drawn["has_teacher"],
        } | ({"members": torch.from_numpy(members).to(scans.device), "drawn": drawn["drawn"]} if is_marginal else {})

    notes = [
        f"In folds where the two looked alike around lesions, the student and the control got '{other}' in place of"
        f" '{column}' in {swap_probability:.0%} of their training patches."
        for column, other in swaps.items()
    ]
    optimizer = OptimizerSpec(segmenter.unet, loss or supervised_loss, context.schedule)
    return TrainSpec(draw, augment, [optimizer], segmenter, notes=notes)


def _pseudo_labels(context: StageContext, plan: SegmentPlan, teacher: SegmentConfig) -> Cache:
    """Cache the teacher's masks for the cases that have none. Arms with the same teacher share them."""
    assert plan.distillation
    cache, channels = context.cache, plan.preprocessing.channels_of(teacher.preprocessing.columns)
    masks = (cache.part("masks")[case] for case in context.cases[LABELLED])
    min_kept = plan.distillation.pseudo_label_min_kept
    rules = strictest_safe_rules(masks, members := teacher.labels.members, plan.postprocessing, min_kept)
    point = OperatingPoint(threshold=plan.distillation.pseudo_label_threshold, rules=rules)
    key = [sha256(safetensors_bytes(context.teacher.state_dict())).hexdigest(), teacher, plan.postprocessing, point]

    def label(case: Case) -> dict[str, np.ndarray]:
        probabilities = predict_probabilities([as_function(context.teacher)], cache[case][channels], teacher)
        classes = ProbabilityMap.of(probabilities, plan.postprocessing, members).mask(point)
        return {"labels": classes, "drawn": np.ones(members.shape[1], bool)}

    recipes = {case: Recipe([cache.entry(case).name, *key], label) for case in context.cases[PSEUDO_LABELLED]}
    labels = Cache(cache.folder, cache.contents, recipes, "labels")
    for case in recipes:
        labels.store(case)
    return labels


def plan_schedules(
    planner: Planner, data: SegmentData, patch: Patch, voxels: float, device: str, *, trains_teacher: bool
) -> dict[str, Schedule]:
    """Plan the student's schedule and the teacher's, given the `voxels` of a median case. The paper states neither."""
    passes = {"cpu": 3.5, "gpu": 100}[device]
    cases = len(data.cohorts[LABELLED]) + len(data.cohorts.get(PSEUDO_LABELLED, []))
    patches = passes * (voxels / np.prod(patch.size)) * cases
    roles = {"schedule": (LABELLED, 1.0, 2e-3), "teacher_schedule": (TEACHER, 0.8, 4e-3)}  # The teacher learns sooner.
    schedules = {}
    for name, (cohort, share, rate) in list(roles.items())[: 1 + trains_teacher]:
        own = planner[name]
        batch = own.resolve(Schedule, "batch_size", Choice(2 if patch.is_3d else 16, "It fits a laptop's memory."))
        epochs = share * default_epochs(patches / batch.value, device, data.cohorts[cohort], batch.value)
        why = f"This is about {share * passes:g} passes over every voxel, within the {device.upper()}'s step limits."
        rate_choice = own.option("learning_rate") or Choice(1e-3 if planner.is_paper else rate, Schedule.why)
        schedules[name] = own.build(Schedule, batch_size=batch, epochs=Choice(epochs, why), learning_rate=rate_choice)
    return schedules


def experiment(settings: SegmentSettings, data: SegmentData, plan: SegmentPlan) -> Experiment:
    """Define the teacher, the baseline, the student, the control and the paper's five variants."""

    def model(network: SegmentNetwork, required: list[str], optional: list[str]) -> SegmentConfig:
        preprocessing = plan.preprocessing.only(required + optional)
        shared = {name: getattr(plan, name) for name in ("patch", "sliding_window", "postprocessing")}
        masks = {"mask": settings.mask, "labels": data.labels}
        optional = preprocessing.columns[len(required) :]
        return SegmentConfig(preprocessing=preprocessing, network=network, optional=optional, **masks, **shared)

    def recipe(case: Case) -> Recipe:
        mask = settings.mask if case.has_reference else None
        scored_on = [settings.inputs, settings.teacher_inputs]
        return Recipe.of("segment", training_arrays, plan.preprocessing, mask, data.labels, scored_on)

    student = model(plan.network, settings.inputs, settings.optional_inputs)
    network = initialiser(partial(build_segmenter, student), plan.network.weights, "--weights")
    spec = partial(train_spec, plan=plan, config=student)
    supervised = Stage("supervised", "baseline", "student", (LABELLED,), plan.schedule, network, spec)
    is_sparse = data.labels.drawn_plane is not None
    methods = (
        f"Scans were {'registered rigidly to the first, ' * plan.preprocessing.registration.enabled}resampled to one"
        f" spacing and normalised. A U-Net that read {quoted_list(student.preprocessing.columns)} was trained on"
        f" augmented patches with Dice plus cross-entropy{' on the drawn slices' * is_sparse},"
        " and its last weights were kept."
    ) + " Each fold's thresholds and rule for components came from the other folds' predictions." * (settings.folds > 1)
    infer = partial(_infer_without, student.optional)
    baseline = Arm("baseline", "Trained on reference masks alone.", supervised, SCORED, student, infer=infer)
    if not plan.distillation:
        return Experiment(data=data, arms=_with_optional_inputs(baseline, data), recipe=recipe, methods=methods)

    source: Stage | SavedNetwork
    if data.saved_teacher:
        saved = data.saved_teacher
        assert saved.weights
        teacher = model(saved.config.network, settings.teacher_inputs, [])
        teacher = teacher.replace(sliding_window=saved.config.sliding_window)
        weights = read_weights(saved.weights)
        source = SavedNetwork(lambda: load_pretrained(build_segmenter(teacher), weights))
    else:
        assert plan.teacher_network and plan.teacher_schedule
        teacher = model(plan.teacher_network, settings.teacher_inputs, [])
        source = Stage(
            "teacher",
            "teacher",
            "teacher",
            (TEACHER, PARTIAL) if plan.sampling.max_partial_share else (TEACHER,),
            plan.teacher_schedule,
            initialiser(partial(build_segmenter, teacher), plan.teacher_network.weights, "--teacher-weights"),
            partial(spec, config=teacher),
            f"The teacher read {quoted_list(settings.teacher_inputs)}, and was trained anew in each fold.",
        )
    has_unlabelled, weight = bool(data.cohorts[PSEUDO_LABELLED]), plan.distillation.weight
    theirs = teacher.preprocessing.columns
    swaps = plan.distillation.swap_probability and plan.distillation.transfer not in TRANSFERS
    swap_from = theirs if swaps and swap_candidates(student.preprocessing.columns, theirs, plan.preprocessing) else []

    def distilled(transfer: str) -> Stage:
        label, what = "student", "the frozen teacher's output"
        if transfer in TRANSFERS:
            label, what = f"student with transfer {transfer.upper()}", f"{TRANSFERS[transfer]} of the frozen teacher"
        text = f"The {label} added {weight:g} times a loss that matched {what}, on the same augmented patch."
        text += " The teacher also labelled the cases that had no mask." * has_unlabelled
        taught = partial(spec, teacher=teacher, transfer=transfer, swap_from=[] if transfer in TRANSFERS else swap_from)
        name = transfer if transfer in TRANSFERS else "distil"
        cohorts = LABELLED, PSEUDO_LABELLED
        return Stage(name, label, "student", cohorts, plan.schedule, network, taught, text, teacher=source)

    targets = ", teacher soft targets and teacher pseudo-labels" if has_unlabelled else " and teacher soft targets"
    stage = distilled(plan.distillation.transfer)
    main = replace(baseline, name="student", description=f"Trained on reference masks{targets}.", stage=stage)
    arms = [
        Arm("teacher", "The teacher, tested on its own scans.", source, TEACHER_SCORED, teacher),
        baseline,
        *_with_optional_inputs(main, data),
    ]
    if has_unlabelled or swap_from:
        arms.append(_control(baseline, student if has_unlabelled else None, swap_from))
    for name, layers in TRANSFERS.items():
        text = f"The student, distilled on {layers}."
        arms.append(replace(baseline, name=name, description=text, stage=distilled(name), by_default=False))
    if (plan.network.encoder, plan.network.width) != (teacher.network.encoder, teacher.network.width):
        asked = {plan.distillation.transfer, *(name.lower() for name in settings.arms)}
        if asked & {"all", *TRANSFERS.keys() - {"m1"}}:
            raise InputError("The student matches the teacher's layers, so both need one kind of encoder. Name one.")
    return Experiment(data=data, arms=arms, recipe=recipe, methods=methods)


def _control(baseline: Arm, labeller: SegmentConfig | None, swap_from: Sequence[str]) -> Arm:
    """Give the baseline all that the student has and that needs no teacher: pseudo-labels, and swapped sequences."""
    stage = baseline.stage
    assert isinstance(stage, Stage)
    extras = ["the baseline's own pseudo-labels"] * bool(labeller) + ["the student's modality swaps"] * bool(swap_from)
    spec = partial(stage.train_spec, teacher=labeller, swap_from=swap_from)  # type: ignore[call-arg]
    text = f"The control had {' and '.join(extras)}, but no teacher."
    control = replace(stage, name="control", label="control", train_spec=spec, methods=text)
    if labeller:
        control = replace(control, cohorts=(LABELLED, PSEUDO_LABELLED), teacher=stage)
    text = f"Trained on reference masks, with {' and '.join(extras)}."
    return replace(baseline, name="control", description=text, stage=control)


def _with_optional_inputs(arm: Arm, data: SegmentData) -> list[Arm]:
    """Give the arm, which is tested without its optional inputs, and its networks with each combination of them."""
    assert isinstance(arm.config, SegmentConfig)
    arms = [arm]
    for cohort, extras in data.optional_cohorts.items():
        name, text = "+".join([arm.name, *extras]).lower(), f"The {arm.name}, given {' and '.join(extras)} too."
        infer = partial(_infer_without, [column for column in arm.config.optional if column not in extras])
        arms.append(replace(arm, name=name, description=text, cohort=cohort, variant_of=arm, infer=infer))
    return arms


def _infer_without(withheld: Sequence[str], predictor: Predictor, case: Case, networks: Sequence[Network]) -> object:
    row = replace(case.row, cells={**case.row.cells, **dict.fromkeys(map(normalised_name, withheld), "")})
    return predictor.infer(row, networks, predictor.reference_column)
