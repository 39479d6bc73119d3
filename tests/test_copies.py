"""Copies of one image are found, and different patients' scans are not taken for copies."""

import cv2
import numpy as np
import pytest
from helpers import SHARED, movable_rows, needs_shared_data, read_rows, row_of
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

import locum
from locum.cohort.copies import same_images
from locum.cohort.patients import Case, link_patients
from locum.images.scan import Scan
from locum.images.signature import signature
from locum.tasks.classify.demo import heart_clip, heart_volume
from locum.tasks.segment.demo import head


def in_bytes(pixels):
    return cv2.normalize(pixels, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def speckle(random):
    return in_bytes(sum(sigma * ndimage.gaussian_filter(random.normal(size=(160, 200)), sigma) for sigma in (1.5, 8)))


def disc(x, y, radius):
    rows, columns = np.indices((96, 96)) / 96
    return 1.0 * (np.hypot(columns - x, rows - y) < radius)


def drawing(random):
    return in_bytes(sum(disc(*random.uniform(0.2, 0.8, 2), random.uniform(0.05, 0.3)) for _ in range(4)))


def jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(quality)])[1], 0)


def on_screen(pixels):
    """The same sector outline and text around any image."""
    shown = pixels * cv2.ellipse(np.zeros_like(pixels), (100, 0), (150, 150), 0, 50, 130, 1, -1)
    for line in range(6):
        cv2.putText(shown, "GAIN 54 dB   12 MHz   LEFT", (2, 14 + 28 * line), cv2.FONT_HERSHEY_PLAIN, 0.8, 255)
    return shown


def groups(arrays, kind="photograph"):
    found = DisjointSet(range(len(arrays)))
    for pair in same_images([signature(Scan(kind, array)) for array in arrays]):
        found.merge(*pair)
    return sorted(sorted(group) for group in found.subsets() if len(group) > 1)


@pytest.mark.parametrize(
    ("make", "copies", "others"), [(speckle, 6, 20), (speckle, 40, 10), (speckle, 8, 0), (drawing, 8, 30)]
)
def test_many_recompressed_copies_are_one_group(make, copies, others):
    random = np.random.default_rng(0)
    image = make(random)
    arrays = [jpeg(image, quality) for quality in np.linspace(50, 95, copies)] + [make(random) for _ in range(others)]
    assert groups(arrays) == [list(range(copies))]


@pytest.mark.parametrize("shown", [np.copy, on_screen])
def test_cropped_resized_and_annotated_copies_are_found_and_nothing_else(shown):
    random = np.random.default_rng(0)
    arrays = [shown(speckle(random)) for _ in range(40)]
    for image in arrays[:10]:
        top, bottom, left, right = random.integers(1, 20, 4)
        copy = cv2.drawMarker(image[top:-bottom, left:-right].copy(), (70, 60), 255)
        arrays.append(jpeg(cv2.resize(copy, None, fx=1.3, fy=1.3), 80))
    assert groups(arrays) == [[number, 40 + number] for number in range(10)]


@pytest.mark.parametrize("noise", [0.003, 0.05])
def test_phantoms_of_one_class_are_not_copies(noise):
    random = np.random.default_rng(0)
    classes = [disc(0.5, 0.5, 0.4) + disc(x, 0.5, 0.1) for x in (0.3, 0.7)]
    assert groups([classes[number % 2] + random.normal(0, noise, (96, 96)) for number in range(30)]) == []


def test_phantoms_with_one_texture_are_not_copies():
    random = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(random.normal(size=(96, 96)), 1)
    assert groups([texture + disc(x, y, 0.06) for x in (0.2, 0.4, 0.6, 0.8) for y in (0.2, 0.5, 0.8)]) == []


def test_the_demos_phantoms_are_not_copies():
    random = np.random.default_rng(0)
    assert groups([heart_volume(number % 2, random) for number in range(100)], "volume") == []
    assert groups([heart_clip(number % 2, random) for number in range(40)], "clip") == []
    assert groups([head(random)["t1"] for _ in range(20)], "volume") == []


def test_blank_and_tiny_scans_are_not_copies():
    assert groups([np.zeros((64, 64)), np.ones((64, 64)), np.eye(2), np.arange(900.0)[None]]) == []


@needs_shared_data
def test_the_repeats_in_breast_ultrasound_are_found():
    rows = read_rows(SHARED / "busi/cases.csv")
    found = groups([locum.read(SHARED / "busi" / row["us"]).array for row in rows])
    false = sum(len({rows[number]["patient"] for number in group}) - 1 for group in found)
    assert false <= 2
    assert sum(len(group) - 1 for group in found) - false >= 0.9 * (len(rows) - len({row["patient"] for row in rows}))


def test_near_copies_are_found_among_thousands():
    random = np.random.default_rng(0)
    scans = random.random((3000, 32, 32))
    scans[2900:] = scans[:100] + random.normal(0, 0.04, (100, 32, 32))
    pairs = set(same_images([signature(Scan("photograph", scan)) for scan in scans]))
    assert pairs == {(number, 2900 + number) for number in range(100)}


def cases_of(scans):
    return [Case(row_of(case=name), {"mri": signature(scan)}) for name, scan in scans.items()]


def test_copies_are_found_when_flipped_rescaled_or_noisy(phantoms):
    scans = {row["case"]: locum.read(row["mri"]) for row in movable_rows(phantoms / "mri.csv")}
    first, second, third = list(scans.values())[:3]
    scans["flipped"] = Scan("volume", first.array[::-1].astype(float), first.affine @ np.diag([-1, 1, 1, 1]))
    scans["rescaled"] = Scan("volume", second.array * 0.37 + 100, second.affine)
    scans["noisy"] = Scan("volume", third.array + np.random.default_rng(0).normal(0, 3, third.shape), third.affine)
    copies = {frozenset((one.case, other.case)) for one, other in link_patients(cases_of(scans)).copies}
    assert copies == {frozenset(pair) for pair in [("mri000", "flipped"), ("mri001", "rescaled"), ("mri002", "noisy")]}


def test_scans_that_all_look_alike_are_not_copies():
    random, template = np.random.default_rng(0), np.pad(np.ones((16, 16, 8)), 8)
    scans = {str(n): Scan("volume", template + random.normal(0, 0.01, template.shape)) for n in range(30)}
    assert link_patients(cases_of(scans)).copies == []


@needs_shared_data
def test_the_two_duplicated_hearts_are_found_without_their_patient_ids():
    scans = {row["case"]: locum.read(row["mri"]) for row in movable_rows(SHARED / "heart/mri/cases.csv")}
    copies = sorted(sorted((one.case, other.case)) for one, other in link_patients(cases_of(scans)).copies)
    assert copies == [["acdc055", "acdc150"], ["acdc074", "acdc076"]]
