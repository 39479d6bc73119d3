"""A scan's modality is found, quantitative scans keep their scale, and a scan of another kind is refused."""

import json

import cv2
import numpy as np
import pytest
import torch
from dicom_files import export, slices
from helpers import opened, row_of, saved, write_rows
from PIL import Image
from pydicom import Dataset

import locum
from locum.preprocessing.loading import Columns, load_as_planned, load_case
from locum.preprocessing.plan import Registration
from locum.preprocessing.resampling import preprocess
from locum.training.augmentation import fade_lesions, random_patch_intensity
from locum.training.config import PatchAugmentation

X, Y, Z = np.indices((32, 32, 6))
BODY, ORGAN = np.hypot(X - 16, Y - 16) < 14, (np.hypot(X - 16, Y - 16) < 5) & (Z > 1) & (Z < 5)
SPOT = (abs(X - 15.5) < 1) & (abs(Y - 15.5) < 1) & (abs(Z - 2.5) < 1)
TINY = {"weights": "none", "width": 4, "folds": 2}
OWN = {"classify": {}, "segment": {"mask_slices": "all"}, "anomaly": {"target": "other", "register": False}}


def phantom(organ, tissue=40, air=-1000, noise=3, seed=0, region=ORGAN):
    values = np.where(region, organ, np.where(BODY, tissue, air))
    return (values + BODY * np.random.default_rng(seed).normal(0, noise, BODY.shape)).astype("f4")


def table(folder, column, scan):
    """Six cases. `scan` takes a seed, and gives an array or the path of a file."""
    rows = []
    for at in range(6):
        own = scan(at)
        own = saved(folder / f"{at}.nii", own) if isinstance(own, np.ndarray) else own
        rows.append({"case": at, column: own, "label": at % 2})
        if own.suffix != ".png":
            affine = locum.read(own).affine
            rows[-1]["mask"] = saved(folder / f"mask{at}.nii", ORGAN.astype("u1"), affine)
            rows[-1]["other"] = saved(folder / f"other{at}.nii", phantom(900, 500, 0, seed=at + 9), affine)
    return write_rows(folder / "cases.csv", rows)


def planned(folder, column, scan, task="classify", **settings):
    cases = table(folder, column, scan)
    study = opened(task, table=cases, inputs=column, out=folder / "run", **TINY, **OWN[task], **settings)
    return study.plan.preprocessing.only([column])


def seen(plan, path):
    [column] = plan.columns
    return preprocess(load_as_planned(row_of(**{column: path}), Columns((column,)), plan), plan)[0].astype(float)


def middle(plan, path):
    array = seen(plan, path)[0]
    return array[len(array) // 2, array.shape[1] // 2, array.shape[2] // 2]


def dicom(folder, values, **tags):
    return export(folder, slices(values.round().astype(np.int16), **tags))


def pet(folder, suv, kilograms=70, megabecquerels=300, **tags):
    """Scanned one half-life after the injection."""
    drug = Dataset()
    drug.RadionuclideTotalDose, drug.RadionuclideHalfLife = megabecquerels * 10**6, 6600
    drug.RadiopharmaceuticalStartTime = "230000"
    tags = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "SeriesTime": "005000"} | tags
    becquerels = suv * megabecquerels * 1e6 / 2 / (1000 * (kilograms or 70))
    drugs = {"RadiopharmaceuticalInformationSequence": [drug], "PatientWeight": kilograms}
    return dicom(folder, becquerels / 10, RescaleSlope=10, RescaleIntercept=0, **drugs, **tags)


@pytest.mark.parametrize(
    ("column", "air", "given", "modality", "normalisation"),
    [
        ("scan", -1000, None, "ct", "ct"),
        ("scan", -100, None, "ct", "ct"),
        ("CT", 20, None, "ct", "ct"),
        ("venous_ct2", 20, None, "ct", "ct"),
        ("direct", 20, None, "mr", "zscore"),
        ("scan", 20, "Scan=CT", "ct", "ct"),
        ("ct", -1000, {"ct": "MRI"}, "mr", "zscore"),
        ("FDG PET", 0, None, "pet", "quantitative"),
        ("adc", 0, None, "mr", "quantitative"),
        ("echo1", 0, None, "mr", "zscore"),
    ],
)
def test_the_modality_comes_from_the_option_the_name_or_the_values(
    tmp_path, column, air, given, modality, normalisation
):
    plan = planned(tmp_path, column, lambda at: phantom(60, air=air, seed=at), modality=given).inputs[column]
    assert (plan.modality, plan.normalisation) == (modality, normalisation)


def test_the_header_comes_before_the_name_and_is_printed(tmp_path, capsys):
    def scan(at):
        return dicom(tmp_path / str(at), phantom(60, air=20, seed=at), Modality="CT", PatientID=f"p{at}")

    settings = {"inputs": "t1", "dry_run": True, "out": tmp_path / "run", "progress": locum.Lines()}
    locum.train("classify", table(tmp_path, "t1", scan), **TINY, **settings)
    assert "Modality of 't1': CT. The DICOM header says so." in "".join(capsys.readouterr())


def test_the_name_in_a_data_sets_json_counts(tmp_path):
    for at in range(4):
        for name, array in ((f"imagesTr/c{at}_0000", phantom(60, air=20, seed=at)), (f"labelsTr/c{at}", 1.0 * ORGAN)):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            saved(tmp_path / f"{name}.nii.gz", array)
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}))
    study = opened("segment", table=tmp_path, inputs="ct", out=tmp_path / "run", **TINY)
    assert study.plan.preprocessing.inputs["ct"].normalisation == "ct"


@pytest.mark.parametrize(
    ("given", "cause"), [("scna=ct", "Did you mean 'scan'"), ("scan=spect", "'ct'"), ("ct", "name")]
)
def test_a_mistaken_modality_option_names_its_cause(tmp_path, given, cause):
    with pytest.raises(locum.InputError, match=cause):
        planned(tmp_path, "scan", lambda at: phantom(60, seed=at), modality=given)


@pytest.mark.parametrize("task", OWN)
@pytest.mark.parametrize(
    ("column", "tissue", "air", "levels"),
    [("ct", 40, -1000, (10, 60, 200)), ("pet", 1, 0, (4, 6, 12, 30)), ("adc", 1000, 0, (500, 700, 1400, 3000))],
)
def test_quantitative_scans_keep_their_scale(tmp_path, task, column, tissue, air, levels):
    plan = planned(tmp_path, column, lambda at: phantom(levels[0], tissue, air, tissue / 50, at), task)

    def value(level, around):
        return middle(plan, saved(tmp_path / "new.nii", phantom(level, around, air, noise=0)))

    values = [value(level, tissue) for level in levels]
    assert np.diff(values).min() > 0.3
    assert [value(level, 2 * tissue) for level in levels] == pytest.approx(values, abs=0.01)


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_a_small_bright_finding_is_not_clipped_even_if_the_modality_is_unknown(tmp_path, task):
    plan = planned(tmp_path, "scan", lambda at: phantom(4, 1, 0, 0.02, at, SPOT), task)
    values = [middle(plan, saved(tmp_path / "new.nii", phantom(suv, 1, 0, 0.02, 0, SPOT))) for suv in (4, 6, 12, 30)]
    assert np.diff(values).min() > 0.3


def test_patch_augmentation_adds_only_a_little_noise_to_a_quantitative_scan():
    torch.manual_seed(0)
    scans, labels = torch.full((50, 2, 1, 32, 32), 3.0), torch.ones(50, 1, 32, 32)
    faded = fade_lesions(scans, labels, 1, [True, False], 1, 0.7)
    change = (random_patch_intensity(faded, PatchAugmentation(), [True, False]) - scans).mean((2, 3, 4)).abs()
    assert change[:, 0].max() < 0.005 and change[:, 1].max() > 0.5


def test_pet_is_converted_to_suv_by_its_units(tmp_path):
    def scan(at):
        return pet(tmp_path / str(at), phantom(6, 1, 0, 0.02, at), 50 + 10 * at, 400 - 50 * at, PatientID=f"p{at}")

    plan, suv = planned(tmp_path, "scan", scan), phantom(12, 1, 0, noise=0)
    in_suv = dicom(tmp_path / "suv", 100 * suv, Modality="PT", Units="GML", RescaleSlope=0.01, RescaleIntercept=0)
    for path in (pet(tmp_path / "light", suv, 45, 400), pet(tmp_path / "heavy", suv, 120, 150), in_suv):
        assert middle(plan, path) == pytest.approx(middle(plan, saved(tmp_path / "suv.nii", suv)), abs=0.02)
    with pytest.raises(locum.InputError, match=r"other units.*weight and the dose"):
        seen(plan, pet(tmp_path / "unweighed", suv, kilograms=None))


def hand(seed):
    shape = cv2.ellipse(np.zeros((128, 128), np.uint8), (64, 88), (30, 30), 0, 0, 360, 1, -1)
    for tip in ((20, 20), (48, 8), (76, 8), (104, 20)):
        cv2.line(shape, (64, 80), tip, 1, 4)
    return shape * np.random.default_rng(seed).integers(150, 200, shape.shape, np.uint8)


def fan(seed):
    shape = cv2.ellipse(np.zeros((128, 128), np.uint8), (64, 20), (95, 95), 0, 55, 125, 1, -1)
    speckled = shape * np.random.default_rng(seed).integers(20, 200, shape.shape, np.uint8)
    return cv2.putText(speckled, "ill", (4, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255)


@pytest.mark.parametrize(
    ("picture", "column", "is_blanked"),
    [(hand, "image", False), (hand, "xray", False), (hand, "ultrasound", True), (fan, "image", True)],
)
def test_only_ultrasound_is_blanked(tmp_path, picture, column, is_blanked):
    def scan(at, pixels=None):
        Image.fromarray(picture(at) if pixels is None else pixels).save(tmp_path / f"{at}.png")
        return tmp_path / f"{at}.png"

    plan, without_corner = planned(tmp_path, column, scan), picture(0)
    without_corner[:30, :34] = 0
    assert plan.sector.enabled == is_blanked
    assert np.allclose(seen(plan, scan(0)), seen(plan, scan(9, without_corner))) == is_blanked


def test_a_scan_of_another_modality_or_patient_gets_no_mask(tmp_path):
    cases = table(tmp_path, "ct", lambda at: phantom(60, seed=at))
    run = locum.train("segment", cases, inputs="ct,other", steps=1, **TINY, out=tmp_path / "run")
    ct, mri = phantom(60, seed=20), phantom(900, 500, 0, seed=21).clip(0)
    ours, theirs = (dicom(tmp_path / name, mri, PatientID=name) for name in ("p1", "p2"))
    right, grid = dicom(tmp_path / "ct", ct, Modality="CT"), locum.read(ours).affine
    rows = {
        "ok": (right, ours),
        "says that it is MRI, and this column is for CT": (ours, dicom(tmp_path / "more", mri + 1)),
        "not in Hounsfield units": (saved(tmp_path / "mri.nii", mri + 1, grid), ours),
        "different PatientIDs ('p1' in 'ct', 'p2' in 'other')": (right, theirs),
    }
    new = [{"case": f"c{at}", "ct": one, "other": other} for at, (one, other) in enumerate(rows.values())]
    results = locum.load_model(run.model).predict(write_rows(tmp_path / "new.csv", new), tmp_path / "out")
    assert [cause in result["status"] for cause, result in zip(rows, results, strict=True)] == [True] * 4
    assert {path.name.partition(".")[0] for path in (tmp_path / "out").iterdir()} == {"c0", "predictions"}


def test_another_frame_of_reference_gets_a_notice_unless_it_is_registered(tmp_path):
    other = slices(phantom(900, 500, 0).astype(np.int16))
    for each in other:
        each.FrameOfReferenceUID = "1.2.3.10"
    row = row_of(t1=dicom(tmp_path / "t1", phantom(300, 500, 0)), t2=export(tmp_path / "t2", other))
    [notice] = load_case(row, Columns(("t1", "t2"))).scans["t2"].notices
    assert "--register" in notice
    assert not load_case(row, Columns(("t1", "t2")), Registration(enabled=True)).scans["t2"].notices
