"""The method of Yu et al. (ISMRM 2023): a conditional GAN learns to synthesise the target from healthy slices alone.

From top to bottom: the generator, the losses, a stage's training, the schedules and the arms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from locum.cohort.cache import Recipe
from locum.cohort.patients import Case
from locum.errors import InputError, quoted_list
from locum.inference.sliding_window import Network
from locum.networks.translation import Generator, PatchGan, StridedEncoder
from locum.networks.unet import TimmEncoder
from locum.preprocessing.planner import Choice, Planner, because
from locum.tasks.anomaly.config import DROPOUT_CHANNELS, AnomalyConfig, AnomalyPlan, AnomalySettings
from locum.tasks.anomaly.data import (
    HEALTHY,
    SCORED,
    AnomalyData,
    HealthyPatchSampler,
    training_arrays,
    validation_split,
)
from locum.tasks.contract import Experiment, Predictor
from locum.tasks.stages import Arm, Stage, StageContext, default_epochs
from locum.training.augmentation import random_patch_affine, random_patch_intensity
from locum.training.config import Optimizer, Schedule
from locum.training.loop import Batch, OptimizerSpec, TrainSpec
from locum.training.losses import masked_mean
from locum.training.weights import Weights, initialiser, load_pretrained


def build_generator(config: AnomalyConfig, weights: Weights | None = None) -> Generator:
    """Build the generator. `weights` are timm's for a light one's encoder, and the whole network's for a plain one."""
    plan = config.network
    assert plan
    channels = (len(config.preprocessing.inputs) - 1) * (2 * plan.context + 1)
    if plan.architecture == "light":
        encoder: TimmEncoder | StridedEncoder = TimmEncoder(plan.encoder or "", channels, plan.width)
    elif plan.width:
        encoder = StridedEncoder(channels, plan.width)
    else:
        raise InputError("A plain U-Net has no standard width. Give it one.")
    concatenates = plan.skips == "concatenated"
    generator = Generator(
        encoder, plan.decoder_width, plan.log_error_offset, plan.mean_momentum, concatenates=concatenates
    )
    if weights:
        load_pretrained(encoder.backbone if isinstance(encoder, TimmEncoder) else generator, weights)
    return generator


def adversarial_loss(logits: Tensor, *, is_real: bool) -> Tensor:
    """Give the mean binary cross-entropy of a discriminator's logits, of any shape, against 'real' or 'synthetic'."""
    return functional.softplus(-logits.float() if is_real else logits.float()).mean()


def laplace_scale_loss(scale: Tensor, error: Tensor) -> Tensor:
    """Give the Laplace negative log-likelihood of each absolute error. It is least where `scale` is their mean."""
    return error / scale + scale.log()


@dataclass(frozen=True)
class TranslationLoss:
    """L1 + `error_weight` × `laplace_scale_loss` of the predicted error + any adversarial loss / `l1_weight`.

    A batch holds `sources` (batch × sequences × slices × rows × columns), and the middle slice's `target` and `region`
    (batch × rows × columns). Only the region counts. The generator's step adds `synthetic` for the discriminator's.
    """

    plan: AnomalyPlan
    discriminator: nn.Module | None

    def of_generator(self, generator: nn.Module, batch: Batch, done: float) -> Tensor:
        sources, region, dropout = batch["sources"], batch["region"], self.plan.network.dropout
        kept = (torch.rand(1, len(sources), DROPOUT_CHANNELS, device=sources.device) >= dropout) / (1 - dropout)
        synthetic, _, scale = generator(sources, kept, sources.new_zeros(()))
        batch["synthetic"], error = synthetic.detach(), (synthetic - batch["target"]).abs()
        loss, weights = masked_mean(error, region), self.plan.training
        if self.plan.network.predicts_error:
            loss = loss + weights.error_weight * masked_mean(laplace_scale_loss(scale, error.detach()), region)
        if self.discriminator:
            logits = self.discriminator(self._pair(batch, synthetic))
            loss = loss + adversarial_loss(logits, is_real=True) / weights.l1_weight
        return loss

    def of_discriminator(self, discriminator: nn.Module, batch: Batch, done: float) -> Tensor:
        real, fake = (discriminator(self._pair(batch, batch[name])) for name in ("target", "synthetic"))
        return (adversarial_loss(real, is_real=True) + adversarial_loss(fake, is_real=False)) / 2

    def _pair(self, batch: Batch, target: Tensor) -> Tensor:
        pair = [batch["sources"][:, :, self.plan.network.context], (target * batch["region"])[:, None]]
        return torch.cat(pair, dim=1).contiguous(memory_format=torch.channels_last)


def train_spec(context: StageContext, plan: AnomalyPlan, seed: int, *, adversarial: bool) -> TrainSpec:
    """Train the generator on healthy patches, and keep the checkpoint with the least L1 error in validation."""
    generator, side, middle = context.network, plan.training.patch_side, plan.network.context
    parts = validation_split(context.cases[HEALTHY], context.cache, plan.training.validation_share, seed)
    training, validation = (HealthyPatchSampler(cases, context.cache, plan) for cases in parts)
    keeps_scale = [each.keeps_scale for each in plan.preprocessing.channels[1:]]

    def augment(drawn: Batch) -> Batch:
        scans, region = random_patch_affine(drawn["scans"], drawn["region"], (side, side), plan.augmentation, 0)
        sources = random_patch_intensity(scans[:, 1:], plan.augmentation, keeps_scale)
        return {"sources": sources, "target": scans[:, 0, middle], "region": region[:, 0]}

    def validation_error(device: torch.device) -> float:
        """Measure the L1 error without dropout, on the same patches each time."""
        random, kept, errors = np.random.default_rng(0), torch.ones(1, 1, DROPOUT_CHANNELS, device=device), []
        inner = slice(margin := (plan.augmentation.with_margin(side) - side) // 2, margin + side)
        for _ in range(plan.training.validation_batches):
            drawn = validation.draw(random, context.schedule.batch_size)
            scans, region = (torch.as_tensor(each[..., inner, inner], device=device) for each in drawn.values())
            synthetic = generator(scans[:, 1:].float(), kept, kept.new_zeros(()))[0]
            errors.append(masked_mean((synthetic - scans[:, 0, middle]).abs(), region[:, 0]).item())
        return float(np.mean(errors))

    def set_healthy_mean(device: torch.device) -> None:
        """Pass over the training patients alone, since with --folds 1 the others choose the threshold."""
        batches = training.whole_sources(context.schedule.batch_size)
        generator.set_healthy_mean(torch.as_tensor(each, device=device).float() for each in batches)

    discriminator = PatchGan(len(plan.preprocessing.inputs), plan.training.discriminator_width) if adversarial else None
    loss = TranslationLoss(plan, discriminator)
    optimizers = [OptimizerSpec(generator, loss.of_generator, context.schedule)]
    if discriminator:
        optimizers.append(OptimizerSpec(discriminator, loss.of_discriminator, plan.discriminator_optimizer))
    draw = partial(training.draw, batch_size=context.schedule.batch_size)
    finish = set_healthy_mean if plan.network.healthy_mean == "final pass" else None
    return TrainSpec(draw, augment, optimizers, generator, validation_error, plan.training.validations, finish=finish)


def plan_schedules(planner: Planner, data: AnomalyData, patches: float, device: str) -> dict[str, Optimizer]:
    """Plan the generator's schedule and the discriminator's optimiser. So many `patches` cover the healthy slices."""
    own, cases, is_paper = planner["schedule"], data.cohorts[HEALTHY], planner.is_paper
    batch = own.resolve(Schedule, "batch_size", Choice(4 if is_paper else 16, "It fits a laptop's memory."))
    adam = because("As in pix2pix.", learning_rate=2e-4, weight_decay=0.0, momentum=0.5, cosine_decay=False)
    if is_paper:
        epochs = 400 * patches / batch.value / math.ceil(len(cases) / batch.value)
        generator, slower = adam | because("This is 400 passes over every healthy slice.", epochs=epochs), 1
    else:
        passes, slower = {"cpu": 2, "gpu": 100}[device], 10
        epochs = default_epochs(passes * patches / batch.value, device, cases, batch.value)
        why = f"This is about {passes} passes over every healthy slice, within the {device.upper()}'s limits on steps."
        generator = {"epochs": Choice(epochs, why), "learning_rate": Choice(2e-3, Schedule.why)}
    rate = own.resolve(Schedule, "learning_rate", own.option("learning_rate") or generator["learning_rate"])
    schedule = own.build(Schedule, **generator | {"batch_size": batch, "learning_rate": rate})
    why = "The generator has the same." if is_paper else "At the generator's rate it would soon always win."
    adam["learning_rate"] = Choice(rate.value / slower, why, rate.is_fixed)
    adam["cosine_decay"] = Choice(schedule.cosine_decay, "The generator has the same.")
    optimizer = planner["discriminator_optimizer"].build(Optimizer, **adam)
    return {"schedule": schedule, "discriminator_optimizer": optimizer}


def experiment(settings: AnomalySettings, data: AnomalyData, plan: AnomalyPlan) -> Experiment:
    """Define the baseline, the student, and the ablations that each reverse one of the student's choices."""
    sections = {name: section for name, section in plan if name in AnomalyConfig.model_fields}
    config = AnomalyConfig(mask=data.mask or "mask", healthy=settings.healthy, roi=settings.roi, **sections)
    network = initialiser(partial(build_generator, config), plan.network.weights, "--weights")

    def stage(adversarial: bool) -> Stage:
        name, loss = ("gan", "L1 and adversarial loss") if adversarial else ("l1", "L1 loss")
        spec = partial(train_spec, plan=plan, seed=settings.seed, adversarial=adversarial)
        text = (
            f"A 2D U-Net learned to synthesise '{settings.target}' from {quoted_list(settings.inputs)} on healthy"
            f" slices, with {loss}. Its checkpoint was chosen on a held-out {plan.training.validation_share:.0%} of the"
            f" training patients. Its healthy image was the mean of {plan.synthesis.samples} samples with dropout."
        )
        return Stage(name, f"generator with {loss}", "generator", (HEALTHY,), plan.schedule, network, spec, text)

    def infer(predictor: Predictor, case: Case, networks: Sequence[Network]) -> object:
        return predictor.infer(case.row, networks, data.mask)  # A column named `mask` counts only if the study uses it.

    def arm(name: str, description: str, stage: Stage | None, **changes: Any) -> Arm:
        return Arm(name, description, stage, SCORED, config.replace(**changes), infer=infer)

    own, other = stage(plan.training.adversarial), stage(not plan.training.adversarial)
    ungated = plan.postprocessing.replace(gate="none")
    opposite = plan.synthesis.replace(injection=not plan.synthesis.injection)
    arms = [
        arm("baseline", "A threshold on the target's own intensities.", None, network=None, postprocessing=ungated),
        arm("student", "The difference between the target and its synthetic healthy image.", own),
    ]
    ablations = [
        arm("no_adversary", "The student, trained with L1 loss alone.", other)
        if plan.training.adversarial
        else arm("with_adversary", "The student, trained against a PatchGAN discriminator too.", other),
        arm("no_injection", "The student, keeping each scan's own bottleneck features.", own, synthesis=opposite)
        if plan.synthesis.injection
        else arm("with_injection", "The student, with the healthy mean as its bottleneck.", own, synthesis=opposite),
        arm("no_gate", "The student, with uncertain voxels counted as much as others.", own, postprocessing=ungated),
    ]
    if data.has_lesions:
        text = "The student, with its threshold chosen on healthy slices alone."
        thresholding = plan.thresholding.replace(uses_lesions=False)
        ablations.append(arm("healthy_threshold", text, own, thresholding=thresholding))
    arms += [replace(each, by_default=False, ablation_of="student") for each in ablations]

    held_out = "the other folds' predictions" if settings.folds > 1 else "the validation patients"
    methods = (
        f"Scans were {'registered rigidly to the target, ' * plan.preprocessing.registration.enabled}cropped to"
        f" {'a given region of interest' if settings.roi else 'the inside of the body'} and normalised there. The score"
        " was the target's difference from a healthy image, or for the baseline from the region's usual tissue, after"
        f" grey closing and opening. Its threshold was chosen on {held_out}, for at most"
        f" {plan.thresholding.false_positives:g} false positives per scan."
    )
    recipe = Recipe.of("anomaly", training_arrays, plan.preprocessing, plan.region, settings.roi, data.mask)
    split = partial(validation_split, data.cohorts[HEALTHY], share=plan.training.validation_share, seed=settings.seed)
    return Experiment(
        data=data,
        arms=arms,
        recipe=lambda case: recipe,
        methods=methods,
        validation_cases=lambda cache: split(cache)[1],
    )
