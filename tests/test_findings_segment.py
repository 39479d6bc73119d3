"""The defaults of segment and anomaly erase no finding, and can also find nothing."""

import numpy as np
import pytest
import torch
from helpers import opened, saved, write_rows

import locum
from locum.inference.config import OperatingPoint, Postprocessing
from locum.inference.postprocessing import ProbabilityMap, with_detection
from locum.inference.sliding_window import quantise
from locum.tasks.anomaly.config import SearchRegion
from locum.tasks.anomaly.region import inner_body
from locum.training.augmentation import fade_lesions

ONE = np.array([[False], [True]])  # The classes of a single structure.
PLAN, GRID = Postprocessing(), np.diag([2.0, 2, 5, 1])
X, Y, Z = np.indices((64, 64, 12))
TINY = {"inputs": "scan", "weights": "none", "width": 8, "folds": 2}


def cohort(folder, case, count=12):
    random, rows = np.random.default_rng(0), []
    for at in range(count):
        scan, mask = case(random)
        files = {"scan": (scan + random.normal(0, 0.05, scan.shape)).astype("f4"), "mask": mask.astype("u1")}
        rows.append(
            {"case": at} | {name: saved(folder / f"{name}{at}.nii", each, GRID) for name, each in files.items()}
        )
    return write_rows(folder / "cases.csv", rows)


def ball(x, y, z=6, radius=4):
    return np.sqrt((X - x) ** 2 + (Y - y) ** 2 + (2 * (Z - z)) ** 2) < radius


def planned(folder, case, **settings):
    return opened("segment", table=cohort(folder, case), out=folder / "run", **TINY, **settings).plan


@pytest.mark.parametrize(
    ("left", "right", "flips"), [(1, 2, False), (1, 0, False), (0, 1, False), (1, 1, True), (None, None, True)]
)
def test_organs_with_a_side_are_not_flipped_wherever_the_patient_lies(tmp_path, left, right, flips):
    def case(random):
        centre = 32 + random.uniform(-8, 8)  # Up to 16 mm, which is more than the organs lie from the midline.
        organs = ball(centre - 5, 32), ball(centre + 5, 32)
        labels = (left, right) if left is not None else random.permutation([1, 2])
        return (np.hypot(X - centre, Y - 32) < 20) + sum(organs), labels[0] * organs[0] + labels[1] * organs[1]

    plan = planned(tmp_path, case)
    assert (plan.augmentation.flip, plan.sliding_window.flip_tta) == (flips, flips)


@pytest.mark.parametrize(
    ("second", "settings", "share"),
    [(1, {}, 0.5), (2, {}, 0), (1, {"preset": "paper"}, 0), (1, {"modality": "scan=pet"}, 0)],
)
def test_only_a_single_label_in_arbitrary_units_is_faded_by_default(tmp_path, second, settings, share):
    mask = ball(20, 32) + second * ball(44, 32)
    assert planned(tmp_path, lambda random: (1.0 + mask, mask), **settings).augmentation.fade_probability == share


def test_each_label_fades_by_its_own_contrast():
    torch.manual_seed(0)
    labels = torch.zeros(200, 1, 32, 32, dtype=torch.long)
    labels[..., 4:28, 2:14], labels[..., 4:28, 18:30] = 1, 2
    scans = ((labels == 1).float() - (labels == 2).float())[:, None]
    bright, dark = fade_lesions(scans, labels, 2, [False], 1, 0.7)[:, 0, 0, 16, [8, 24]].T
    assert 0.29 < bright.min() < 0.5 and bright.max() <= 1
    assert -0.5 < dark.max() < -0.29 and dark.min() >= -1


@pytest.mark.parametrize("rule", PLAN.rules)
def test_no_rule_drops_a_confident_component(rule):
    lesions = ball(12, 12, radius=9) | ball(40, 40, radius=4) | ball(55, 10, radius=2)
    probabilities = 0.9 * lesions + 0.08 * ball(12, 12, radius=9) + 0.55 * ball(10, 55, radius=2)
    mask = ProbabilityMap.of(quantise(probabilities[None]), PLAN, ONE).mask(OperatingPoint(threshold=50, rules=[rule]))
    assert mask[lesions].all() and mask[10, 55, 6] == (rule == "all")


def test_a_mask_from_faint_probabilities_is_uncertain():
    def uncertainty(probability, threshold):
        found = ProbabilityMap.of(quantise(probability * ball(32, 32)[None]), PLAN, ONE)
        return found.uncertainty(found.mask(OperatingPoint(threshold=threshold, rules=["all"])))

    assert uncertainty(0.07, 5) == pytest.approx(1 - 2 * 0.07 / 1.07, abs=0.01)
    assert uncertainty(0.99, 5) < 0.01 and uncertainty(0.0, 50) == 0
    assert uncertainty(0.4, 50) == 0.4  # The mask is empty, and nearly was not.


def test_the_limit_on_false_alarms_holds_on_new_healthy_slabs():
    random, point = np.random.default_rng(0), OperatingPoint(threshold=50, rules=["all"])
    slabs = np.stack([random.integers(90, size=(200, 60)), random.exponential(50, (200, 60))], axis=-1).tolist()
    alarms = [with_detection(point, each[:30], PLAN).detects(*new) for each in slabs for new in each[30:]]
    assert 0.04 < np.mean(alarms) <= 0.1


def test_a_small_clear_lesion_and_a_large_faint_one_are_both_detected():
    point = with_detection(OperatingPoint(threshold=20, rules=["all"]), [(85, 100)] * 10, PLAN)
    maps = (probability * ball(32, 32, radius=radius) for probability, radius in ((0.95, 2), (0.4, 9), (0.4, 2)))
    assert [ProbabilityMap.of(quantise(each[None]), PLAN, ONE).mask(point).any() for each in maps] == [
        True,
        True,
        False,
    ]


def test_a_briefly_trained_model_finds_nothing_in_healthy_slabs_unless_told_to(tmp_path):
    def case(random, has_lesion=True):
        lesion = has_lesion * ball(*random.uniform(22, 42, 2), z=random.choice([2, 9]), radius=5)
        mimics = sum(ball(*random.uniform(20, 44, 2), z=z, radius=3) for z in range(0, 12, 2))
        return (np.hypot(X - 32, Y - 32) < 26) + 0.6 * lesion + 0.25 * mimics * ~lesion, lesion

    table = cohort(tmp_path, case, count=24)
    run = locum.train("segment", table, **TINY, steps=80, learning_rate=0.02, out=tmp_path / "run")
    assert run.metrics["arms"]["baseline"]["dice"]["value"] > 0.6
    assert "No healthy case" in (run.model / "README.md").read_text()
    (healthy := tmp_path / "healthy").mkdir()
    slabs = cohort(healthy, lambda random: [each[:, :, :6] for each in case(random, False)], count=20)
    rows = locum.load_model(run.model).predict(slabs)
    assert sum(row["mask"].any() for row in rows) <= 4
    plan = opened("segment", table=table, **TINY, always_present=True, out=tmp_path / "other").plan.postprocessing
    assert plan.relative_thresholds and plan.max_false_alarms is None


@pytest.mark.parametrize(
    ("layers", "noise", "is_whole"),
    [
        ((0, 0, 0), 0, True),  # A skull-stripped brain.
        ((0, 0, 0), 0.05, True),
        ((2, 0, 0), 0, True),  # The same in T2, with bright fluid around it.
        ((2, -1.7, 0), 0, False),  # Scalp, skull and brain.
        ((2, 0, 0), 0.05, False),  # A limb in fat.
    ],
)
def test_a_rim_is_left_out_only_where_there_is_skin(layers, noise, is_whole):
    radius = np.hypot(X - 32, Y - 32).T
    scan = np.select([radius > 28, radius > 26, radius > 24], [-2, *layers[:2]], layers[2])
    scan = scan + np.random.default_rng(0).normal(0, noise, scan.shape)
    searched = inner_body(scan[None], SearchRegion())
    assert searched[radius <= 28].all() == is_whole and searched[radius <= 23].all()
