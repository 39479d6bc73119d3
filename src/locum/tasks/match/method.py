"""Reverse distillation (Nasser, Gupte and Sethi): a small SuperRetina CNN with large kernels teaches a Swin UNETR.

From top to bottom: the networks, the losses, a stage's training, the plan with its schedules, and the arms.
Heat maps are batch × 1 × side × side, and points are batch × count × (x, y) in a patch's pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.cohort.cache import Recipe
from locum.cohort.patients import Case
from locum.cohort.scans import read_scans
from locum.errors import InputError
from locum.inference.sliding_window import Network
from locum.networks.keypoints import LightRetina, Pretrainer, SuperRetina
from locum.preprocessing.plan import Section
from locum.preprocessing.planner import Choice, Planner, because
from locum.tasks.contract import Experiment, Predictor
from locum.tasks.match.augmentation import PADDING, PatchSampler, random_appearance, random_jitter
from locum.tasks.match.config import (
    Cnn,
    Losses,
    MatchConfig,
    MatchPlan,
    MatchSettings,
    Preprocessing,
    Sampling,
    Transformer,
)
from locum.tasks.match.data import LABELLED, SYNTHETIC_PAIRS, TEST_PAIRS, TRAINING, MatchData, training_arrays
from locum.tasks.match.memory import KeypointMemory
from locum.tasks.match.pairs import synthetic_pair
from locum.tasks.match.predict import MatchPredictor
from locum.tasks.stages import Arm, SavedNetwork, Stage, StageContext, default_epochs, infer_row
from locum.training.config import Schedule
from locum.training.loop import Batch, OptimizerSpec, TrainSpec, seed_from
from locum.training.losses import masked_mean
from locum.training.weights import Weights, initialiser, load_pretrained


def build_network(config: MatchConfig, weights: Weights | None = None) -> nn.Module:
    """Build the CNN or the transformer, which gives a heat map's logits and dense descriptors, and load any weights."""
    network: nn.Module
    if isinstance(plan := config.network, Transformer):
        from locum.networks.swin import SwinRetina  # MONAI takes seconds to import.

        network = SwinRetina(plan.width, plan.dropout, plan.descriptor_size, plan.logit_offset, light=plan.light)
    else:
        assert plan, "RootSIFT has no network."
        sizes = plan.width, plan.kernels, plan.descriptor_size, plan.logit_offset
        network = LightRetina(*sizes) if plan.light else SuperRetina(*sizes, plan.head_layers)
    if weights:
        load_pretrained(network, weights)
    return network


def dice_loss(heat: Tensor, target: Tensor) -> Tensor:
    """Give 1 − (2 Σ pt + 1) / (Σ p² + Σ t² + 1) for each patch, where p is the `heat` map and t its `target`."""
    pixels = (1, 2, 3)
    return 1 - (2 * (heat * target).sum(pixels) + 1) / (heat.square().sum(pixels) + target.square().sum(pixels) + 1)


def label_map(points: Tensor, is_label: Tensor, side: int, plan: Losses) -> Tensor:
    """Draw a heat map with a truncated Gaussian of peak 1 at each point where `is_label` (batch × count) is true."""
    distance = torch.arange(side, device=points.device) - points[..., None]
    gaussians = (-0.5 * (distance / plan.label_sigma) ** 2).clamp(min=-9).exp() * (distance.abs() <= plan.label_radius)
    across, down = gaussians.unbind(2)
    return ((down * is_label[..., None]).transpose(1, 2) @ across).clamp(max=1)[:, None]


def warp_points(points: Tensor, affine: Tensor) -> Tensor:
    return points @ affine[:, :, :2].transpose(1, 2) + affine[:, None, :, 2]


def sample_at(maps: Tensor, points: Tensor, side: int) -> Tensor:
    """Sample maps of any resolution bilinearly at the points of a patch, as batch × count × channels."""
    grid = (2 * points[:, None] + 1) / side - 1
    return functional.grid_sample(maps.float(), grid, align_corners=False)[:, :, 0].transpose(1, 2)


def count_peaks(side: int, plan: Losses) -> int:
    """Count the detections that a patch offers to the descriptor loss and to keypoint expansion."""
    return min(round(side**2 / plan.pixels_per_point), (side // plan.cell) ** 2)


def top_peaks(heat: Tensor, plan: Losses) -> tuple[Tensor, Tensor]:
    """Give the strongest cells' peaks, best first, and whether each is clear of all stronger ones."""
    side = heat.shape[3]
    scores, indices = (each.flatten(1) for each in functional.max_pool2d(heat, plan.cell, return_indices=True))
    indices = indices.gather(1, scores.topk(count_peaks(side, plan)).indices)
    points = torch.stack([indices % side, indices // side], dim=2).float()
    return points, ~(torch.cdist(points, points) < plan.min_distance).tril(-1).any(dim=2)


@dataclass(frozen=True)
class Similarities:
    """The cosine similarity s of each anchor descriptor i to each partner j in the batch. Positives are s_ii."""

    cosines: Tensor  # N × N, where N is batch × count.
    is_negative: Tensor  # N × N.
    is_valid: Tensor  # N. An anchor is valid if its point is distinct, and is seen in both views.

    @classmethod
    def of(cls, anchors: Tensor, partners: Tensor, is_valid: Tensor, batch_negatives: bool = True) -> "Similarities":
        """Compare `anchors` with `partners`, which are both batch × count × descriptor length.

        Without `batch_negatives`, an anchor's negatives are those of its own patch.
        """
        count = is_valid.shape[1]
        anchors, partners = (functional.normalize(each.flatten(0, 1), dim=1) for each in (anchors, partners))
        is_valid = is_valid.flatten()
        others = ~torch.eye(len(is_valid), dtype=torch.bool, device=is_valid.device)
        if not batch_negatives:
            patch = torch.arange(len(is_valid), device=is_valid.device) // count
            others &= patch == patch[:, None]
        return cls(anchors @ partners.T, others & is_valid & is_valid[:, None], is_valid)

    def triplet_loss(self, margin: float) -> Tensor:
        """Give the mean of max(0, margin − s_ii + (hardest negative + a random negative) / 2), as in the paper."""
        negatives = self.cosines.masked_fill(~self.is_negative, -1)
        drawn = negatives.gather(1, (torch.rand_like(negatives) * self.is_negative).argmax(dim=1, keepdim=True))[:, 0]
        return masked_mean((margin - self.cosines.diagonal() + (negatives.amax(1) + drawn) / 2).relu(), self.is_valid)

    def contrastive_loss(self, temperature: float) -> Tensor:
        """Give InfoNCE, which is the mean of −log softmax(s / temperature)_ii, averaged over rows and columns."""
        logits = self.cosines.masked_fill(~self.is_negative, -2).diagonal_scatter(self.cosines.diagonal()) / temperature
        return masked_mean((logits.logsumexp(dim=0) + logits.logsumexp(dim=1)) / 2 - logits.diagonal(), self.is_valid)

    def passes_ratio_test(self, ratio: float) -> Tensor:
        """Say whether each anchor's positive is nearest by Lowe's ratio. A squared distance is 2 − 2s."""
        hardest = self.cosines.masked_fill(~self.is_negative, -1).amax(dim=1)
        return self.is_valid & (1 - self.cosines.diagonal() < ratio**2 * (1 - hardest))


def keypoint_expansion(points: Tensor, scores: Tensor, similar: Similarities, labels: Tensor, plan: Losses) -> Tensor:
    """Say which detected points join the `labels`: those that score well in both views, match, and are near none."""
    is_new = torch.cdist(points, labels).amin(dim=2) > plan.min_distance
    return (scores >= plan.expansion_score) & similar.passes_ratio_test(plan.expansion_ratio).view_as(scores) & is_new


@dataclass(frozen=True)
class KeypointLoss:
    """SuperRetina's loss on two views of a patch, plus reverse distillation if there is a frozen `teacher`.

        Dice(P, Y) + Dice(P, Q) + L(D, E)  [ + Dice(P, teacher's P) + L(teacher's D, E) ]

    P and D are the first view's heat map and descriptors, and Q and E are the second's at the same places. Y is the
    expanded labels, and L is the triplet or the contrastive loss. The first two terms count on labelled patches only.
    A batch holds the views `first` and `second`, their `affine` (batch × 2 × 3), `keypoints` and `labelled`.
    Any `remembered` keypoints of earlier epochs are in Y too, and this step's expansion is then written into `found`.
    """

    plan: Losses
    teacher: nn.Module | None

    def __call__(self, network: nn.Module, batch: Batch, done: float) -> Tensor:
        outputs = network(torch.cat([batch["first"], batch["second"]]))
        theirs = self.teacher(batch["first"]) if self.teacher else None
        with torch.autocast(batch["first"].device.type, enabled=False):  # bf16 cannot hold a pixel's coordinates.
            return self._from_outputs(outputs, theirs, batch)

    def _from_outputs(self, outputs: list[Tensor], theirs: list[Tensor] | None, batch: Batch) -> Tensor:
        heat, second_heat = outputs[0].float().sigmoid().chunk(2)
        descriptors, second_descriptors = outputs[1].chunk(2)
        plan, side, affine, given = self.plan, heat.shape[3], batch["affine"], batch["keypoints"]

        pixels = torch.cartesian_prod(*[torch.arange(side, device=heat.device).float()] * 2).flip(1)
        second = sample_at(torch.cat([second_heat, batch["second"] != 0], 1), warp_points(pixels[None], affine), side)
        warped_heat, warped_mask = second.transpose(1, 2).unflatten(2, (side, side)).chunk(2, dim=1)
        mask = batch["first"] != 0
        overlap = mask & (warped_mask > 0.99)

        points, is_distinct = top_peaks((heat * overlap).detach(), plan)
        is_valid = is_distinct & (sample_at(overlap, points, side)[..., 0] > 0.5)
        partners = sample_at(second_descriptors, warp_points(points, affine), side)
        similar = Similarities.of(sample_at(descriptors, points, side), partners, is_valid, plan.batch_negatives)

        with torch.no_grad():
            scores = sample_at(heat.minimum(warped_heat), points, side)[..., 0]
            added = keypoint_expansion(points, scores, similar, given, plan)
            if "remembered" in batch:  # A micro-batch is a view of the batch, so a write in place reaches that too.
                batch["found"].copy_(points.where((added & batch["labelled"][:, None])[..., None], PADDING))
                added &= torch.cdist(points, batch["remembered"]).amin(dim=2) > plan.min_distance
                given = torch.cat([given, batch["remembered"]], dim=1)
            is_label = torch.cat([torch.ones_like(given[..., 0]), added], dim=1)
            labels = label_map(torch.cat([given, points], dim=1), is_label, side, plan) * mask
        detector = dice_loss(heat, labels) + dice_loss(heat * overlap, warped_heat * overlap)
        loss = masked_mean(detector, batch["labelled"]) + self._descriptor_loss(similar)
        if theirs:
            anchored = Similarities.of(sample_at(theirs[1], points, side), partners, is_valid, plan.batch_negatives)
            loss = loss + dice_loss(heat, theirs[0].float().sigmoid()).mean() + self._descriptor_loss(anchored)
        return loss

    def _descriptor_loss(self, similar: Similarities) -> Tensor:
        plan = self.plan
        return similar.contrastive_loss(plan.temperature) if plan.contrastive else similar.triplet_loss(plan.margin)


def keypoint_spec(context: StageContext, plan: MatchPlan) -> TrainSpec:
    """Train a keypoint network, with the stage's teacher if it has one, and from any pre-trained encoder."""
    network, schedule = context.network, context.schedule
    if context.start:
        network.unetr.swinViT.load_state_dict(context.start.network.unetr.swinViT.state_dict())
    sampler, side, memory = PatchSampler(context.cache, context.cases, plan.sampling), plan.sampling.patch, None
    if plan.expansion_memory.enabled:
        memory = KeypointMemory(sampler.photographs.max() + 1, plan.expansion_memory, side, plan.losses.min_distance)

    def augment(drawn: Batch) -> Batch:
        first, second = random_appearance(torch.cat([drawn["first"], drawn["second"]]), plan.augmentation).chunk(2)
        batch = drawn | {"first": first, "second": random_jitter(second, plan.augmentation.jitter)}
        if memory:
            found = first.new_full((len(first), count_peaks(side, plan.losses), 2), PADDING)
            batch |= {"remembered": memory.recall(drawn), "found": found}
        return batch

    loss = KeypointLoss(plan.losses, context.teacher and context.teacher.eval().requires_grad_(False))
    draw, optimizer = partial(sampler.draw, batch=schedule.batch_size), OptimizerSpec(network, loss, schedule)
    return TrainSpec(draw, augment, [optimizer], network, memory=memory.carried if memory else None)


def pretraining_spec(context: StageContext, plan: MatchPlan) -> TrainSpec:
    """Pre-train the transformer by inpainting (L1) and by predicting a rotation of k × 90° (cross-entropy)."""
    hole, share = plan.losses.hole_side, plan.losses.hole_share

    def augment(drawn: Batch) -> Batch:
        rotations = torch.randint(4, (len(drawn["first"]),), device=drawn["first"].device)
        whole = torch.stack([each.rot90(k, (1, 2)) for each, k in zip(drawn["first"], rotations.tolist(), strict=True)])
        holes = functional.interpolate((torch.rand_like(whole[..., ::hole, ::hole]) < share).float(), scale_factor=hole)
        return {"whole": whole, "masked": whole * (1 - holes), "rotations": rotations}

    def loss(network: nn.Module, batch: Batch, done: float) -> Tensor:
        filled, logits = network(batch["masked"])
        return functional.l1_loss(filled.float(), batch["whole"]) + functional.cross_entropy(logits, batch["rotations"])

    sampler = PatchSampler(context.cache, context.cases, plan.sampling)
    draw = partial(sampler.draw, batch=context.schedule.batch_size, upright=True)
    return TrainSpec(draw, augment, [OptimizerSpec(context.network, loss, context.schedule)], context.network)


def plan_schedule(planner: Planner, data: MatchData, device: str, rate: float, cpu_steps: int) -> Schedule:
    """Plan the paper's 150 epochs of Adam at 1e-4, or else a fixed number of steps of AdamW with cosine decay."""
    if planner.is_paper:
        chosen = because("The paper preset.", batch_size=2, learning_rate=1e-4, weight_decay=0, cosine_decay=False)
        epochs = 150 * sum(len(data.cohorts[name]) for name in TRAINING) / len(data.cohorts[LABELLED])
        chosen |= because("This is 150 passes over all photographs, with labels or without.", epochs=epochs)
    else:
        batch = planner.resolve(Schedule, "batch_size", Choice(6, Schedule.why))
        steps = {"cpu": cpu_steps, "gpu": 20_000}[device]
        epochs = default_epochs(steps, device, data.cohorts[LABELLED], batch.value)
        chosen = because(f"This is {steps:,} steps, the default for a {device.upper()}.", epochs=epochs)
        chosen |= {"batch_size": batch, "learning_rate": Choice(rate, Schedule.why)}
    chosen["learning_rate"] = planner.option("learning_rate") or chosen["learning_rate"]
    return planner.build(Schedule, **chosen)


def make_plan(settings: MatchSettings, data: MatchData, planner: Planner) -> MatchPlan:
    """Plan the study. Every retina is scaled to one size, so only the epochs depend on the data."""
    option, device, why = planner.option, settings.plan_for or "cpu", "The saved teacher has this."
    saved = data.saved_teacher.config if data.saved_teacher else None
    inherited = because(why, **saved.preprocessing.model_dump(exclude={"clahe"})) if saved else {}
    weights = partial(option, convert=lambda source: "none" if source.lower() == "none" else source)
    cnn = {"weights": weights("teacher_weights"), "width": option("teacher_width"), "kernels": option("kernels", tuple)}
    cnn |= because(why, **saved.network.model_dump()) if saved and isinstance(saved.network, Cnn) else {}
    transformer = {"weights": weights("weights"), "width": option("width"), "dropout": option("dropout")}
    side = option("side") or inherited.get("side")
    plan = planner.build(
        MatchPlan,
        preprocessing=planner["preprocessing"].build(Preprocessing, **inherited | {"side": side}),
        network=planner["network"].build(Transformer, **transformer),
        teacher_network=planner["teacher_network"].build(Cnn, **cnn),
        sampling=planner["sampling"].build(Sampling, patch=option("patch")),
        schedule=plan_schedule(planner["schedule"], data, device, rate=2e-3, cpu_steps=1000),
        teacher_schedule=plan_schedule(planner["teacher_schedule"], data, device, rate=4e-3, cpu_steps=3000),
    )
    for flag, network in (("--weights", plan.network), ("--teacher-weights", plan.teacher_network)):
        if network.weights != "none" and not Path(network.weights).is_file():
            raise InputError(f"{flag}: name the network-0.safetensors of a match model, or 'none'.")
    if saved and (not saved.network or saved.preprocessing.clahe != plan.preprocessing.clahe):
        raise InputError("--teacher-model is RootSIFT, or is of the other --preset. Give a network of this preset.")
    if (size := (saved.network if saved else plan.teacher_network).descriptor_size) != plan.network.descriptor_size:
        raise InputError(f"The teacher's descriptors have {size} values. Set plan.network.descriptor_size to that.")
    return plan


def experiment(settings: MatchSettings, data: MatchData, plan: MatchPlan) -> Experiment:
    """Define the CNN teacher, the transformer with and without it, and the paper's ablations."""
    shared = {name: getattr(plan, name) for name in ("preprocessing", "detection", "fitting", "refinement", "refusal")}
    cohort = TEST_PAIRS if data.has_test_set else SYNTHETIC_PAIRS
    infer = infer_row if data.has_test_set else partial(_infer_synthetic, settings)

    def stage(name: str, label: str, network: Cnn | Transformer, methods: str = "") -> Stage:
        group, schedule, flag = "student", plan.schedule, "--weights"
        if isinstance(network, Cnn):
            group, schedule, flag = "teacher", plan.teacher_schedule, "--teacher-weights"
        build = initialiser(partial(build_network, MatchConfig(network=network, **shared)), network.weights, flag)
        return Stage(name, label, group, TRAINING, schedule, build, partial(keypoint_spec, plan=plan), methods)

    def arm(name: str, text: str, last: Stage | SavedNetwork | None, network: Section | None, of: str = "") -> Arm:
        config = MatchConfig(network=network, **shared)
        return Arm(name, text, last, cohort, config, by_default=not of, ablation_of=of or None, infer=infer)

    cnn, swin = plan.teacher_network, plan.network
    plain, no_dropout = cnn.replace(kernels=(), weights="none"), swin.replace(dropout=0.0)
    if saved := data.saved_teacher:
        source = SavedNetwork(initialiser(partial(build_network, saved.config), str(saved.weights), "--teacher-model"))
        teacher = arm("teacher", "The saved teacher.", source, saved.config.network)
    else:
        text = f"The teacher was a {'light version of ' * cnn.light}SuperRetina with parallel large kernels."
        teacher = arm("teacher", "The CNN with large kernels.", stage("teacher", "teacher", cnn, text), cnn)
    baseline = stage("supervised", "baseline", swin, "The baseline was a Swin UNETR, trained without a teacher.")
    text = (
        "The student was a Swin UNETR. It added Dice to the frozen teacher's heat map, and the descriptor loss with"
        " the teacher's descriptors as anchors."
    )
    student = replace(stage("distil", "student", swin, text), teacher=teacher.stage)
    undropped = replace(stage("no_dropout", "student without dropout", no_dropout, text), teacher=teacher.stage)
    pretrain = stage("pretrain", "pre-training", swin, "Pre-training was by inpainting and rotation prediction.")
    spec = partial(pretraining_spec, plan=plan)
    pretrain = replace(pretrain, network=lambda: Pretrainer(baseline.network()), train_spec=spec)
    tuned = replace(stage("fine_tune", "fine-tuning", swin), start=pretrain)
    sift = arm("rootsift", "RootSIFT keypoints, with the same fitting and refinement.", None, None, "teacher")
    no_retries = plan.refusal.replace(retry_scales=(), retry_rotations=())  # SIFT is invariant to both.
    arms = [
        teacher,
        arm("baseline", "The transformer, trained without a teacher.", baseline, swin),
        arm("student", "The transformer, taught by the teacher.", student, swin),
        arm("plain_cnn", "The CNN with 3 × 3 kernels.", stage("plain_cnn", "plain CNN", plain), plain, "teacher"),
        arm("pretrained", "The baseline, pre-trained by inpainting and rotation prediction.", tuned, swin, "baseline"),
        arm("no_dropout", "The student, trained without dropout.", undropped, no_dropout, "student"),
        replace(sift, config=sift.config.replace(detection=plan.rootsift, refusal=no_retries)),
    ]
    recipe = Recipe.of("match", training_arrays, data.columns, plan.preprocessing, plan.junctions)
    recipes = {case: recipe for name in TRAINING for case in data.cohorts[name]}
    return Experiment(data=data, arms=arms, recipe=recipes.get, methods=_methods(plan))


def _infer_synthetic(settings: MatchSettings, predictor: Predictor, case: Case, networks: Sequence[Network]) -> object:
    """Give the predictor a test photograph with a known warp of it, which is the same for every arm."""
    assert isinstance(predictor, MatchPredictor)
    [scan] = read_scans(case.row, settings.inputs).values()
    random = np.random.default_rng(seed_from(settings.seed, case.row.case))
    return predictor.infer_pair(case.row, synthetic_pair(scan.array, case.stratum.name, random), networks)


def _methods(plan: MatchPlan) -> str:
    fitting, enhancement = plan.fitting, "CLAHE and gamma" if plan.preprocessing.clahe else "contrast normalisation"
    refined = ", refitted as a quadratic with smooth local shifts, and refined by correlating patches"
    return (
        f"Each retina's green channel was scaled to {plan.preprocessing.side} pixels and enhanced by {enhancement}."
        f" Keypoints were matched, and a homography was fitted by {'LMedS' if fitting.lmeds else 'MAGSAC'}"
        f"{', corrected by matching again after warping' * fitting.rematch}{refined * (not fitting.homography_only)}."
        " A pair was refused if too few patches agreed with the fit, but was scored all the same. Any networks were"
        " trained on two views of each patch, with Dice to the expanded keypoints"
        f"{' (carried between epochs)' * plan.expansion_memory.enabled}, Dice between the views, and a"
        f" {'contrastive' if plan.losses.contrastive else 'triplet'} loss on the descriptors."
    )
