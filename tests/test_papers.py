"""What `--preset paper` does that the default does not, and the default's tricks that it leaves out."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import QUICK, movable_rows, opened, read_rows, saved, write_rows
from pretend_gpu import pretend_gpu
from safetensors.torch import load, save
from survival import tiny_study
from torch import nn
from torch.nn import functional

import locum
from locum.progress import Progress
from locum.study.run import prepare_study
from locum.tasks.anomaly.data import HEALTHY, validation_split
from locum.tasks.match import method
from locum.tasks.match.augmentation import PADDING, random_jitter
from locum.tasks.match.config import ExpansionMemory, Jitter, Losses
from locum.tasks.match.memory import KeypointMemory

NARROW = {"network": {"descriptor_size": 8}, "teacher_network": {"descriptor_size": 8}}
EAGER = {"losses": {"expansion_score": 0, "expansion_ratio": 1}}  # So that an untrained network expands its labels.


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return tiny_study("match", tmp_path_factory.mktemp("eyes")) | {"arms": "teacher", "plan": NARROW | EAGER}


@pytest.fixture(scope="module")
def knees(tmp_path_factory):
    return tiny_study("anomaly", tmp_path_factory.mktemp("knees")) | {"arms": "student", "folds": 1}


def prepared(task, folder, **settings):
    study = opened(task, **{"preset": "paper", "precision": "fp32"} | settings, out=folder / "run")
    prepare_study(study, 0, Progress())
    return study


def begun(study, steps=1):
    return study.begin(study.stages[0], study.splits.all[0], steps, {})


def drawn(spec, seed=0):
    return {name: torch.as_tensor(each) for name, each in spec.draw(np.random.default_rng(seed)).items()}


def test_the_first_view_is_the_whole_photograph_unchanged_and_the_head_has_three_layers(eyes, tmp_path):
    study = prepared("match", tmp_path, **eyes | {"patch": 192})
    spec, photographs = begun(study).spec, [study.cache[case] for case in study.cohorts["labelled"]]
    for seed in range(3):
        batch = spec.augment(drawn(spec, seed))
        for first, number, affine in zip(batch["first"], batch["photograph"], batch["affine"], strict=True):
            photograph = photographs[number - 1]
            assert photograph.shape == (192, 192)
            assert first[0].numpy() == pytest.approx(photograph, abs=1e-6)
            assert affine[0, 0] == pytest.approx(affine[1, 1]) and affine[0, 1] == pytest.approx(-affine[1, 0])
    head = [*spec.result.head.modules(), spec.result.detector]
    assert [each.kernel_size[0] for each in head if isinstance(each, nn.Conv2d)] == [3, 3, 1]
    spec.optimizers[0].loss(spec.result, batch, 0).backward()
    assert all(each.grad.any() for each in spec.result.head.parameters())


def test_jitter_scales_brightness_and_contrast_within_its_limits():
    torch.manual_seed(0)
    patches = torch.tensor([0, 0.4, 0.6]).expand(2000, 1, 1, 3)
    outside, dark, bright = random_jitter(patches, Jitter(enabled=True))[:, 0, 0].T
    brightness, contrast = dark + bright, 5 * (bright - dark) / (dark + bright)
    assert not outside.any()
    assert (dark != 0.4).float().mean() == pytest.approx(0.6, abs=0.04)
    assert [*brightness.aminmax(), *contrast.aminmax()] == pytest.approx([0.6, 1.4, 0.7, 1.3], abs=0.01)


def test_negatives_come_from_an_anchors_own_photograph():
    descriptors, valid = torch.randn(2, 3, 4), torch.ones(2, 3, dtype=torch.bool)
    is_negative = method.Similarities.of(descriptors, descriptors, valid, batch_negatives=False).is_negative
    assert torch.equal(is_negative.float(), torch.block_diag(*[1 - torch.eye(3)] * 2))


def test_a_keypoint_found_twice_outlasts_five_misses_in_view_and_one_found_once_does_not():
    memory = KeypointMemory(3, ExpansionMemory(max_keypoints=4), side=64, min_distance=8)

    def visit(*found, photograph=1, shift=0.0):
        """Give the labels that the photograph has at this visit, and then report what was found."""
        batch = {"photograph": torch.tensor([photograph]), "to_first": torch.tensor([[[1, 0, shift], [0, 1, 0]]])}
        labels = [point for point in memory.recall(batch)[0].tolist() if point[0] != PADDING]
        memory.update(batch | {"found": torch.tensor([[*found, (PADDING, PADDING)]])})
        return labels

    assert visit((30, 20), (60, 50), shift=10.0) == []
    assert visit((22, 21)) == []
    assert visit(photograph=2) == []
    assert [visit(shift=100.0) for _ in range(9)] == [[[120, 20]]] * 9
    assert [visit() for _ in range(7)] == [[[20, 20]]] * 5 + [[]] * 2


def test_a_remembered_keypoint_counts_as_a_label():
    label = method.label_map(torch.tensor([[[20.0, 40]]]), torch.ones(1, 1), 64, Losses())
    outputs = [label.clamp(1e-6, 1 - 1e-6).logit().repeat(2, 1, 1, 1), torch.ones(2, 4, 8, 8)]
    nothing, views = torch.full((1, 1, 2), PADDING), dict.fromkeys(("first", "second"), torch.ones(1, 1, 64, 64))
    batch = views | {"affine": torch.eye(2, 3)[None], "keypoints": nothing, "labelled": torch.tensor([True])}

    def loss(**changes):
        memory = {"remembered": nothing, "found": torch.zeros(1, method.count_peaks(64, Losses()), 2)}
        return method.KeypointLoss(Losses(), None)(lambda views: outputs, batch | memory | changes, 0)

    point = torch.tensor([[[20.0, 40]]])
    assert loss(remembered=point) == loss(keypoints=point) < loss() - 0.9


def test_remembered_keypoints_survive_a_checkpoint(eyes, tmp_path):
    study = prepared("match", tmp_path, **eyes | {"patch": 192})
    unbroken = begun(study, 10)
    list(islice(unbroken, 7))
    checkpoint = load(save({name: each.contiguous() for name, each in unbroken.state().items()}))
    list(unbroken)

    def resumed(state):
        (trainer := begun(study, 10)).restore(state)
        return list(trainer)

    assert resumed(checkpoint) == unbroken.losses[7:]
    assert resumed(checkpoint | {"memory": 0 * checkpoint["memory"]}) != unbroken.losses[7:]


def test_a_batch_that_is_taken_in_parts_is_remembered_whole(eyes, tmp_path):
    study = prepared("match", tmp_path, **eyes | {"patch": 192})
    whole, parts = begun(study), begun(study)
    parts.micro_batches = 2
    list(whole), list(parts)
    assert whole.spec.memory.state.any()
    assert torch.equal(whole.spec.memory.state, parts.spec.memory.state)


def test_the_healthy_mean_is_that_of_the_training_slices_under_the_final_weights(knees, tmp_path):
    study = prepared("anomaly", tmp_path, **knees)
    list(trainer := begun(study, 3))
    generator, features = trainer.spec.result.eval(), []
    training, _ = validation_split(study.cohorts[HEALTHY], study.cache, 0.2, 0)
    for case in training:
        for index in np.flatnonzero(study.cache.part("healthy_area")[case]):
            source = torch.tensor(study.cache[case][None, 1:, index]).float()
            padded = functional.pad(source, (0, -source.shape[3] % 16, 0, -source.shape[2] % 16), "replicate")
            features.append(generator.unet.encoder(padded)[-1].mean((0, 2, 3)))
    assert len(features) < sum(study.cache[case].shape[1] for case in training)
    assert torch.allclose(generator.healthy_mean.ravel(), torch.stack(features).mean(dim=0), atol=1e-6)
    assert "skip connections" in {entry.title for entry in study.plan.entries() if entry.value == "concatenated"}


def test_the_papers_generator_trains_on_slices_as_they_are(knees, tmp_path):
    study = prepared("anomaly", tmp_path, **knees)
    spec, side = begun(study).spec, study.plan.training.patch_side
    batch = drawn(spec)
    inner = slice(margin := (batch["scans"].shape[-1] - side) // 2, margin + side)
    assert torch.allclose(spec.augment(batch)["sources"], batch["scans"][:, 1:, :, inner, inner].float(), atol=1e-3)


def test_the_paper_presets_keep_their_tensors_on_the_gpu(eyes, knees, tmp_path):
    for task, settings in (("match", eyes), ("anomaly", knees)):
        with pretend_gpu() as gpu:
            list(begun(prepared(task, tmp_path / task, **settings), 2))
        assert gpu.convolutions["cpu"] == 0 < gpu.convolutions["cuda"]


@pytest.mark.parametrize(("preset", "share"), [("default", 0.5), ("paper", 0.25)])
def test_only_the_default_draws_classes_equally_often_and_corrects_for_it(phantoms, tmp_path, preset, share):
    rows = [row | {"label": int(n < 2)} for n, row in enumerate(movable_rows(phantoms / "mri.csv")[:8])]
    settings = QUICK | {"table": write_rows(tmp_path / "cases.csv", rows), "positive": None, "folds": 1}
    small = {"network": "slices", "size": "2,16,16", "plan": {"pretrains": False}}
    study = prepared("classify", tmp_path, **settings | small, preset=preset)
    spec = begun(study).spec
    labels = torch.cat([drawn(spec, seed)["labels"] for seed in range(60)])
    assert labels.float().mean() == pytest.approx(share, abs=0.07)
    # A network that knows nothing gives the share that it was trained on, and its model must give the cohort's.
    odds = share / (1 - share) * np.exp(np.diff(study.scorer().fit(study.cohorts["labelled"], None).bias))
    assert odds == pytest.approx(2 / 6)
    assert study.plan.network.pooling == {"default": "centre", "paper": "mean"}[preset]


def volumes(folder, *shapes):
    """A table of volumes with voxels of 2 × 2 × 3 mm, whose values rise by 1 for each mm along the first axis."""
    ramps = [2 * np.indices(shape, np.float32)[0] + number for number, shape in enumerate(shapes)]
    files = [saved(folder / f"{number}.nii", each, np.diag([2.0, 2, 3, 1])) for number, each in enumerate(ramps)]
    table = write_rows(folder / "cases.csv", [{"case": file.stem, "mri": file} for file in files])
    return {"table": table, "inputs": "mri", "size": "8,16,16", "width": 8, "depth": 1, "steps": 1}


def test_pretraining_takes_random_crops_at_a_millimetre_and_drops_small_volumes(tmp_path):
    settings = volumes(tmp_path, (20, 9, 3), (8, 20, 9), (20, 20, 2))
    study = prepared("pretrain", tmp_path, **settings)
    [case] = study.cohorts["pre-training"]
    whole = study.cache[case]
    assert whole.shape == (1, 9, 18, 40)
    spec = begun(study).spec
    crops = torch.cat([drawn(spec, seed)["scans"] for seed in range(20)])[:, 0].numpy()
    places = [whole[0, :8, :16, start : start + 16] for start in range(25)]
    starts = Counter(next(n for n, each in enumerate(places) if (each == crop).all()) for crop in crops)
    assert len(starts) > 15

    run = locum.train("pretrain", **settings, preset="paper", out=tmp_path / "trained")
    assert run.metrics["left_out"] == [{"table": "the cases", "reason": "no larger than the grid at 1 mm", "cases": 2}]
    model = locum.load_model(run.model)
    assert [row["status"] for row in model.predict(settings["table"])] == ["ok"] * 3
    assert (model.predictor.infer(case.row, model.networks).preprocessed[0] == places[12]).all()


def test_classify_reads_its_unlabelled_volumes_in_the_same_way(phantoms, tmp_path):
    small = volumes(tmp_path, (20, 9, 3), (8, 20, 9))
    labelled = write_rows(tmp_path / "labelled.csv", movable_rows(phantoms / "mri.csv")[:8])
    settings = small | {"table": labelled, "unlabelled": small["table"], "positive": "reduced", "folds": 1}
    study = prepared("classify", tmp_path, **settings)
    assert [study.cache[case].shape for case in study.cohorts["pre-training"]] == [(1, 9, 18, 40)]
    assert {study.cache[case].shape for case in study.cohorts["labelled"]} == {(1, 8, 16, 16)}


def test_pretraining_says_so_if_every_volume_is_too_small(tmp_path):
    settings = volumes(tmp_path, (8, 20, 9), (20, 20, 2))
    with pytest.raises(locum.InputError, match=r"At 1 mm, no volume .* larger than the grid of 8 × 16 × 16"):
        opened("pretrain", **settings, preset="paper", out=tmp_path / "run")
    whole = opened("pretrain", **settings, preset="paper", plan={"pretraining_spacing": "none"}, out=tmp_path / "run")
    assert len(whole.cohorts["pre-training"]) == len(read_rows(settings["table"]))
