"""Under default settings, classify finds what is small, what lies at the edge, and which side a lesion is on."""

import cv2
import numpy as np
import pytest
import torch
from helpers import saved, write_rows
from scipy import ndimage

import locum
from locum.training.augmentation import random_affine
from locum.training.config import ScanAugmentation

NARROW = {"inputs": "scan", "weights": "none", "width": 8, "steps": 120, "folds": 2}


def body(random, shape, lesion=None, size=(1.5, 2.5, 2.5), contrast=0.7):
    """Make slices × rows × columns of a mottled, noisy cylinder. A lesion's place is in shares of each side."""
    places, side = np.indices(shape), shape[1]
    inside = np.hypot(*(places[1:] - random.normal(side / 2, 1, (2, 1, 1, 1)))) < side * random.uniform(0.36, 0.44)
    scan = 0.3 + inside * (1 + ndimage.gaussian_filter(random.normal(0, 0.6, shape), 2)) + random.normal(0, 0.06, shape)
    if lesion is not None:
        offsets = (np.moveaxis(places, 0, -1) - np.rint(np.multiply(lesion, np.subtract(shape, 1)))) / size
        scan += contrast * (np.linalg.norm(offsets, axis=-1) < 1)
    return scan.astype(np.float32)


def study(folder, kind, draw, labels=(0, 1) * 30, **settings):
    random, rows = np.random.default_rng(0), []
    for number, label in enumerate(labels):
        scan, path = draw(random, label), folder / f"{number}.{kind}"
        frames = (100 * scan).clip(0, 255).astype(np.uint8)
        if kind == "nii":
            saved(path, scan.T)
        elif kind == "png":
            cv2.imwrite(str(path), frames[0])
        else:
            video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 10, frames.shape[:0:-1], False)
            for frame in frames:
                video.write(frame)
            video.release()
        rows.append({"case": number, "scan": path, "label": label})
    table = write_rows(folder / "cases.csv", rows)
    return locum.train("classify", table, **NARROW | settings, out=folder / "run")


def figure(run, metric="auc"):
    return run.metrics["arms"]["baseline"][metric]["value"]


@pytest.mark.parametrize(("kind", "axis"), [("nii", 0), ("nii", 1), ("nii", 2), ("png", 2)])
def test_the_side_of_a_lesion_is_learned_along_every_axis(tmp_path, kind, axis):
    def draw(random, label):
        place = random.uniform(0.35, 0.65, 3)
        place[axis] = random.uniform(0.22, 0.35) + 0.43 * label
        return body(random, (8, 32, 32) if kind == "nii" else (1, 48, 48), place)

    assert figure(study(tmp_path, kind, draw)) > 0.95


@pytest.mark.parametrize(("kind", "shape"), [("nii", (6, 32, 32)), ("png", (1, 96, 96))])
def test_a_small_finding_in_any_corner_is_found(tmp_path, kind, shape):
    def draw(random, label):
        return body(random, shape, [random.random(), *random.choice([0.04, 0.96], 2)] if label else None)

    assert figure(study(tmp_path, kind, draw)) > 0.95


@pytest.mark.parametrize(("kind", "slices", "contrast"), [("nii", 60, 0.7), ("nii", 150, -0.7), ("avi", 60, 0.7)])
def test_a_finding_on_one_slice_or_frame_of_many_is_found(tmp_path, kind, slices, contrast):
    def draw(random, label):
        place = [random.random(), *random.uniform(0.3, 0.7, 2)]
        return body(random, (slices, 32, 32), place if label else None, (0.5, 2.5, 2.5), contrast)

    assert figure(study(tmp_path, kind, draw, steps=80)) > 0.95


@pytest.mark.parametrize(
    ("modality", "outside", "tissue", "organ"), [("ct", -1000, 40, (10, 60)), ("pet", 0, 1, (6, 12))]
)
def test_a_measured_value_is_learned(tmp_path, modality, outside, tissue, organ):
    def draw(random, label):
        radius = np.hypot(*(np.indices((4, 32, 32))[1:] - random.normal(16, 1, (2, 1, 1, 1))))
        scan = np.select([radius < random.uniform(4, 7), radius < 13], [organ[label], tissue], outside)
        return (scan + random.normal(0, tissue / 4, scan.shape)).astype(np.float32)

    assert figure(study(tmp_path, "nii", draw, (0, 1) * 15, modality={"scan": modality}, steps=60)) > 0.95


def test_a_finding_on_a_finger_is_not_taken_for_text(tmp_path):
    def draw(random, label):
        hand = cv2.circle(np.zeros((64, 64), np.float32), (32, 45), 15, 1.2, -1)
        tips = random.permutation([(10, 10), (24, 4), (40, 4), (54, 10)]).tolist()
        for tip in tips:
            cv2.line(hand, (32, 40), tip, 1.2, 2)
        hand = cv2.circle(hand, tips[0], 2, 2.2, -1) if label else hand
        return (hand * random.normal(1, 0.05, hand.shape))[None]

    assert figure(study(tmp_path, "png", draw, (0, 1) * 20, steps=80)) > 0.95


def test_a_rare_class_is_predicted_and_each_class_has_its_figures(tmp_path):
    def draw(random, label):
        contrast = random.normal({"dark": -0.8, "bright": 0.4, "rare": 0.9}[label], 0.2)
        return body(random, (1, 32, 32), (0, 0.5, 0.5), (1, 6, 6), contrast)

    run = study(tmp_path, "png", draw, ["dark", "bright"] * 40 + ["rare"] * 6)
    assert figure(run, "sensitivity_rare") >= 0.5
    assert figure(run, "specificity_rare") > 0.7
    assert figure(run) == pytest.approx(np.mean([figure(run, f"auc_{name}") for name in ("dark", "bright", "rare")]))
    assert "<th>rare</th>" in run.report.read_text(encoding="utf-8")


def test_augmentation_never_moves_a_corner_out_of_view():
    torch.manual_seed(0)
    scans = torch.zeros(200, 1, 1, 64, 64)
    scans[..., :3, :3] = 1
    assert random_affine(scans, ScanAugmentation()).amax(dim=(1, 2, 3, 4)).min() > 0.9
