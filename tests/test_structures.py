"""Structures by name: matching them between masks, nested regions, and those that were left undrawn."""

import json
import math
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from helpers import cli, opened, read_rows, saved, write_rows
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import locum
from locum.images.masks import mask_digest
from locum.images.scan import Scan
from locum.images.structures import Mask
from locum.inference.config import OperatingPoint, Postprocessing
from locum.inference.postprocessing import ProbabilityMap
from locum.inference.sliding_window import quantise
from locum.preprocessing.labels import IGNORE, MaskContents, in_structure
from locum.preprocessing.resampling import Grid
from locum.progress import Progress
from locum.study.checking import check_table
from locum.tasks.segment.external import require_known_names
from locum.tasks.segment.structures import MaskOptions, choose_labels, describe_labels, for_references
from locum.training.losses import dice_ce_loss, marginal_loss

LEARNS = {"inputs": "scan", "weights": "none", "width": 8, "steps": 100, "folds": 2, "learning_rate": 0.02}
TABLE, ROW = Path("cases.csv"), Scan("volume", np.zeros((1, 1, 6)))


def named(**structures):
    return Mask.of_structures(((name, np.isin(range(6), at)) for name, at in structures.items()), ROW)


def numbered(*values):
    return Mask("volume", np.array(values).reshape(1, 1, -1))


def chosen(*masks, **options):
    return choose_labels([MaskContents.of(mask) for mask in masks], MaskOptions(**options), TABLE)


def read(labels, mask):
    """Each structure's voxels, or None if it is undrawn."""
    found = labels.read(mask, Grid.of(mask))
    return {
        each.name: np.flatnonzero(in_structure(found.classes, column)).tolist() if is_drawn else None
        for each, column, is_drawn in zip(labels.structures, found.members.T, found.drawn, strict=True)
    }


@given(st.lists(arrays(bool, (4, 6)).filter(lambda each: each.any(axis=1).all()), min_size=1, max_size=4), st.randoms())
def test_any_overlapping_structures_come_back_by_name_in_any_order(cases, random):
    expected = [{name: np.flatnonzero(own).tolist() for name, own in zip("abcd", each, strict=True)} for each in cases]
    masks = [named(**dict(random.sample(sorted(each.items()), 4))) for each in expected]
    assert [read(chosen(*masks), mask) for mask in masks] == expected
    assert [read(chosen(masks[0]), mask) for mask in masks] == expected


def test_letter_case_and_separators_do_not_count_and_other_spellings_are_merged_on_request():
    masks = named(**{"GTV-1": [0], "Left kidney": [1]}), named(left_KIDNEY=[2], gtv_mass=[3], body=[2, 3, 4])
    with pytest.raises(locum.InputError, match=r"of 2 masks, 1 lacks 'body', 1 lacks 'gtv_mass'.*--structures"):
        chosen(*masks)
    labels = chosen(*masks, structures="gtv=GTV-1+gtv_mass,left kidney")
    assert [read(labels, mask) for mask in masks] == [
        {"gtv": [0], "left kidney": [1]},
        {"gtv": [3], "left kidney": [2]},
    ]
    assert read(chosen(*masks, structures={"gtv": ["gtv*"]}), named(GTVp=[1], GTVn=[5], PTV=[0])) == {"gtv": [1, 5]}
    with pytest.raises(locum.InputError, match=r"no mask has 'bodi'\. Did you mean 'body'"):
        chosen(*masks, structures="bodi")


def test_a_structure_that_a_mask_lacks_is_absent_or_undrawn_as_the_user_says():
    masks = named(liver=[0], cyst=[1]), named(liver=[2]), named(liver=[3], cyst=[])
    for missing, lacking in (("absent", []), ("undrawn", None)):
        labels = chosen(*masks, missing_structures=missing)
        assert [read(labels, mask)["cyst"] for mask in masks] == [[1], lacking, []]
        assert "1 lacks 'cyst'" in " ".join(describe_labels(list(map(MaskContents.of, masks)), labels))
    masks = numbered(1, 2), numbered(1, 0), numbered(0, 0)
    assert [read(chosen(*masks), mask)["2"] for mask in masks] == [[1], [], []]
    assert [read(chosen(*masks, missing_structures="undrawn"), mask)["2"] for mask in masks] == [[1], None, []]


def test_numbers_beside_names_need_their_own_names():
    masks = named(spleen=[0], liver=[1]), numbered(0, 0, 2, 1)
    for options in ({}, {"structures": "liver"}):
        with pytest.raises(locum.InputError, match=r"only number them \(1, 2\).*--labels"):
            chosen(*masks, **options)
    labels = chosen(*masks, labels="1=Spleen, liver=2")
    assert [read(labels, mask) for mask in masks] == [{"Spleen": [0], "liver": [1]}, {"Spleen": [3], "liver": [2]}]
    assert read(chosen(named(cyst=[0]), numbered(0, 255)), numbered(1, 0)) == {"cyst": [0]}


def test_a_corrected_prediction_joins_the_label_maps_that_it_came_from():
    corrected = named(**{"Label 1": [0], "Label 2": [1]})
    assert read(chosen(numbered(2, 1), corrected), corrected) == {"1": [0], "2": [1]}
    corrected = named(whole=[0, 1], core=[1])
    labels = chosen(numbered(2, 1), corrected, regions={"whole": [1, 2], "core": 2})
    assert read(labels, corrected) == {"whole": [0, 1], "core": [1]}


def test_a_structure_that_is_named_by_a_number_comes_back_from_its_prediction():
    labels = chosen(named(**{"7": [0], "liver": [1]}))
    assert read(labels, named(**{"Label 7": [2], "liver": [3]})) == {"7": [2], "liver": [3]}


def test_a_mistyped_number_is_not_merged_away():
    with pytest.raises(locum.InputError, match="--structures: no mask has '33'"):
        chosen(numbered(1, 2, 3), structures="kidneys=2+33")


def test_a_model_with_no_names_says_how_to_score_it_on_named_masks():
    labels, mask = chosen(numbered(0, 1)), named(GTV=[2], body=[1, 2])
    with pytest.raises(locum.InputError, match="--structures '1=GTV'"):
        read(labels, mask)
    assert read(for_references(labels, MaskOptions(structures="1=GTV"), TABLE), mask) == {"1": [2]}


def test_a_star_in_a_files_own_name_is_no_wildcard():
    mask = named(**{"lung*": [0], "lung left": [1]})
    assert read(chosen(mask), mask) == {"lung*": [0], "lung left": [1]}


def test_regions_are_read_from_numbers_and_from_a_corrected_prediction():
    mask = numbered(0, 1, 2, 4, 7, 9)
    labels = chosen(mask, regions="whole=1+2+4,core=1+4", ignore_label=9)
    assert (
        read(labels, mask) == read(labels, named(whole=[1, 2, 3], core=[1, 3])) == {"whole": [1, 2, 3], "core": [1, 3]}
    )
    classes = labels.read(mask, Grid.of(mask)).classes.ravel()
    assert classes[-1] == IGNORE and labels.to_values(classes[:-1]).tolist() == [0, 1, 2, 1, 0]
    with pytest.raises(locum.InputError, match="--regions: no mask has '3'"):
        chosen(mask, regions="whole=1+2+3")


def test_an_external_table_may_number_and_spell_structures_in_its_own_way():
    labels, expected = chosen(named(liver=[0], spleen=[1])), {"liver": [1], "spleen": [0]}
    with pytest.raises(locum.InputError, match=r"values \[1, 2, 3\].*--labels"):
        read(labels, numbered(1, 2, 3))
    with pytest.raises(locum.InputError, match="lacks 'liver', but has 'Leber', 'Spleen'"):
        read(labels, named(Leber=[1], Spleen=[0]))
    theirs = for_references(labels, MaskOptions(labels="1=spleen,2=leber,3=aorta", structures="liver=Leber"), TABLE)
    assert read(theirs, numbered(1, 2, 3)) == read(theirs, named(Leber=[1], Spleen=[0])) == expected


def test_another_data_sets_own_names_and_regions_outweigh_the_models_numbers(tmp_path):
    def theirs(labels, declared, **options):
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": declared}))
        return for_references(labels, MaskOptions(**options), tmp_path)

    mask, german = numbered(1, 2), {"Milz": 1, "Leber": 2}
    organs = chosen(mask, labels="1=liver,2=spleen")
    assert read(theirs(organs, german, structures="liver=Leber,spleen=Milz"), mask) == {"liver": [1], "spleen": [0]}
    assert read(theirs(chosen(mask), german), mask) == {"1": [0], "2": [1]}
    with pytest.raises(locum.InputError, match="lacks 'liver', 'spleen'"):
        read(theirs(organs, german), mask)
    with pytest.raises(locum.InputError, match="lacks 'spleen'"):
        read(theirs(organs, {"liver": 1}), numbered(1, 0))
    nested = chosen(numbered(1, 2, 3), regions="whole=1+2+3,core=2+3")
    renumbered = theirs(nested, {"Whole": [1, 2, 3], "Core": [1, 3]})
    assert read(renumbered, numbered(1, 2, 3)) == {"whole": [0, 1, 2], "core": [0, 2]}


def test_a_region_may_have_another_spelling_in_an_external_table():
    labels = chosen(numbered(1, 2), regions="whole=1+2,core=2")
    theirs = for_references(labels, MaskOptions(structures="whole=WT,core=TC"), TABLE)
    assert read(theirs, named(WT=[0, 1], TC=[1])) == read(theirs, numbered(1, 2)) == {"whole": [0, 1], "core": [1]}


def test_a_region_that_is_named_after_one_of_its_labels_still_needs_the_others():
    with pytest.raises(locum.InputError, match="1 lacks 'tumour'"):
        chosen(named(liver=[0], tumour=[1]), named(liver=[0]), regions="Liver=liver+tumour")


def test_another_tools_spelling_is_not_scored_as_a_miss():
    labels = chosen(named(liver=[0], left_kidney=[1]))
    misspelled, lacking = map(MaskContents.of, (named(liver=[0], kidney_left=[1]), named(liver=[0])))
    with pytest.raises(locum.InputError, match="has 'left_kidney', but they have 'kidney_left'"):
        require_known_names(TABLE, [misspelled, lacking], labels)
    require_known_names(TABLE, [lacking], labels)
    require_known_names(TABLE, [misspelled, MaskContents.of(named(left_kidney=[]))], labels)


def test_the_marginal_loss_by_hand():
    logits = torch.tensor([[0.5, 0.1, 0.3], [0.3, 0.2, 0.3], [0.2, 0.7, 0.4]]).log()[None]
    labels, apart, nested = torch.tensor([[0, 2, IGNORE]]), torch.eye(3)[:, 1:].bool(), torch.ones(3, 2).tril(-1).bool()
    both, second = torch.tensor([[True, True]]), torch.tensor([[False, True]])
    assert marginal_loss(logits, labels, apart, both) == pytest.approx(dice_ce_loss(logits, labels))
    inner, outer = (2 * 0.7 + 1) / (0.9 + 1 + 1), (2 * 0.9 + 1) / (1.4 + 1 + 1)
    assert marginal_loss(logits, labels, nested, both) == pytest.approx(
        -math.log(0.5 * 0.7) / 2 + 1 - (inner + outer) / 2
    )
    assert marginal_loss(logits, labels, apart, second) == pytest.approx(-math.log(0.8 * 0.7) / 2 + 1 - (inner + 1) / 2)


def test_a_region_is_kept_where_it_is_more_likely_than_not():
    members = np.tri(4, 3, -1, bool)  # The whole, its core, and the middle of that.
    probabilities = np.array([[0.4, 0.6, 0.1, 0.1], [0.3, 0.2, 0.3, 0.1], [0.3, 0.2, 0.6, 0.1]])[:, None, None]
    found = ProbabilityMap.of(quantise(probabilities), Postprocessing(), members)
    assert found.mask(OperatingPoint(threshold=50, rules=["all"] * 3)).ravel().tolist() == [2, 1, 3, 0]


def phantom(random):
    """A scan of an organ with a brighter core, and of a dark cyst, with those three structures."""
    x, y, _ = np.indices((32, 32, 4))
    (a, b), (c, d) = random.integers(9, 13, 2), (random.integers(6, 26), 26)
    organ, core, cyst = np.hypot(x - a, y - b) < 8, np.hypot(x - a, y - b) < 4, np.hypot(x - c, y - d) < 4.5
    return 200 + 150 * organ + 200 * core - 150 * cyst + random.normal(0, 8, x.shape), organ, core, cyst


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def test_an_nnunet_data_set_with_regions_and_an_ignore_label(tmp_path):
    random = np.random.default_rng(0)
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    for number in range(8):
        scan, organ, core, cyst = phantom(random)
        saved(tmp_path / f"imagesTr/Case_{number}_0000.nii.gz", scan)
        labels = (1 * organ + core + 3 * cyst).astype(np.uint8)
        labels[:, :, :2] = 4
        saved(tmp_path / f"labelsTr/Case_{number}.nii.gz", labels)
    labels = {"background": 0, "whole organ": [1, 2], "core": 2, "cyst": [3], "ignore": 4}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "scan"}, "labels": labels}))
    assert "label 2 (core) in 8, label 3 (cyst) in 8, label 4 (ignored) in 8" in " ".join(
        cli("check", tmp_path).stdout.split()
    )

    run = locum.train("segment", tmp_path, **LEARNS, out=tmp_path / "run")
    figures = run.metrics["arms"]["baseline"]
    assert min(figures[f"dice_{name}"]["value"] for name in ("whole_organ", "core", "cyst")) > 0.8
    assert figures["hd95_whole_organ"]["value"] < 8
    assert "whole organ (1, 2); core (2); cyst (3)" in (run.model / "README.md").read_text()
    assert "■</span> whole organ" in (run.folder / "cases.html").read_text(encoding="utf-8")

    scan, organ, core, cyst = phantom(random)
    [result] = locum.load_model(run.model).predict({"scan": saved(tmp_path / "new.nii", scan)})
    for name, values, truth in (("whole_organ", [1, 2], organ), ("core", [2], core), ("cyst", [3], cyst)):
        assert dice(found := np.isin(result["mask"], values), truth) > 0.8
        assert result[f"volume_ml_{name}"] == pytest.approx(0.16 * found.sum())


def test_an_nnunet_data_set_of_colour_pictures(tmp_path):
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    for number in range(2):
        pixels = np.random.default_rng(number).integers(0, 255, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"imagesTr/{number}_0000.png")
        Image.fromarray(np.pad(np.ones((8, 8), np.uint8), 12)).save(tmp_path / f"labelsTr/{number}.png")
    described = {"channel_names": dict(enumerate("RGB")), "labels": {"background": 0, "cell": 1}, "file_ending": ".png"}
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    run = locum.train("segment", tmp_path, **LEARNS | {"inputs": "r,g,b", "steps": 1}, out=tmp_path / "run")
    assert "dice_cell" in run.metrics["arms"]["baseline"]
    assert run.metrics["plan"]["preprocessing / inputs / rgb"]["channels"] == "3"


def test_scribbles_on_an_ignored_white_ground_keep_their_meaning(tmp_path):
    rows, masks = [], np.full((2, 32, 32), 255, np.uint8)
    masks[:, 4:8, 4:28], masks[0, 16:20, 12:20] = 0, 1
    for number, mask in enumerate(masks):
        rows.append({"case": number, "scan": f"{number}.png", "mask": f"mask{number}.png"})
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (32, 32), np.uint8)).save(
            tmp_path / f"{number}.png"
        )
        Image.fromarray(mask).save(tmp_path / rows[-1]["mask"])
    table = write_rows(tmp_path / "cases.csv", rows)
    study = opened("segment", table=table, **LEARNS | {"folds": 1}, ignore_label=255, out=tmp_path / "run")
    study.cache.fill(Progress())
    for case in study.cache.recipes:
        assert (study.cache.part("masks")[case][0] == masks[int(case.row.case)]).all()
    before = mask_digest(tmp_path / "mask1.png")
    masks[1, 9, 4:28] = 0
    Image.fromarray(masks[1]).save(tmp_path / "mask1.png")
    assert mask_digest(tmp_path / "mask1.png") != before


def test_an_undrawn_structure_is_learned_from_the_few_cases_that_have_it(tmp_path):
    random, rows = np.random.default_rng(1), []
    for number in range(12):
        scan, organ, _, cyst = phantom(random)
        (folder := tmp_path / f"{number}").mkdir()
        for name, inside in {"Organ": organ, **({"cyst": cyst} if number < 4 else {})}.items():
            saved(folder / f"{name}.nii.gz", inside.astype(np.uint8))
        rows.append({"case": number, "scan": saved(tmp_path / f"{number}.nii", scan), "mask": folder})
    table = write_rows(tmp_path / "cases.csv", rows)
    with pytest.raises(locum.InputError, match="of 12 masks, 8 lack 'cyst'"):
        locum.train("segment", table, **LEARNS, out=tmp_path / "run")
    run = locum.train("segment", table, **LEARNS | {"folds": 1}, missing_structures="undrawn", out=tmp_path / "run")

    scan, organ, _, cyst = phantom(random)
    new = write_rows(tmp_path / "new.csv", [{"case": "New", "scan": saved(tmp_path / "new.nii", scan)}])
    [result] = locum.load_model(run.model).predict(new, tmp_path / "out")
    labels = np.asarray(nibabel.load(tmp_path / "out/New.nii.gz").dataobj)
    assert dice(labels == 1, cyst) > 0.8 and dice(labels == 2, organ) > 0.8

    back = [*read_rows(new), rows[11]]
    back[0]["mask"] = tmp_path / "out" / result["slicer_seg"]
    options = {"allow_seen": True, "missing_structures": "undrawn"}
    locum.evaluate(run.model, write_rows(tmp_path / "back.csv", back), tmp_path / "scores", **options)
    own, undrawn = read_rows(tmp_path / "scores/results.csv")
    assert (own["dice_cyst"], own["dice_Organ"], undrawn["dice_cyst"]) == ("1.0", "1.0", "")
    assert undrawn["dice"] == undrawn["dice_Organ"]


def test_slicer_files_are_matched_by_name_and_a_masks_notice_is_shown(tmp_path):
    random, rows, truth = np.random.default_rng(2), [], []
    for number in range(3):
        scan, organ, _, cyst = phantom(random)
        values = {"organ": 1 + number % 2, "cyst": 2 - number % 2}
        labels = (values["organ"] * organ + values["cyst"] * cyst).astype(np.uint8)
        rows.append({"case": f"c{number}", "scan": saved(tmp_path / f"{number}.nii", scan)})
        truth.append([0.16 * organ.sum(), 0.16 * cyst.sum()])
        if number == 2:
            nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), mask := tmp_path / "lost.nii")
        else:
            image = SimpleITK.GetImageFromArray(labels.T)
            image.CopyInformation(SimpleITK.ReadImage(rows[-1]["scan"]))
            for at, (name, value) in enumerate(values.items()):
                for key, text in {"ID": name, "Name": name, "LabelValue": value, "Layer": 0}.items():
                    image.SetMetaData(f"Segment{at}_{key}", str(text))
            SimpleITK.WriteImage(image, mask := tmp_path / f"{number}.seg.nrrd")
        rows[-1]["mask"] = mask
    table = write_rows(tmp_path / "cases.csv", rows)
    checked = check_table(table, None, [], Progress()).sections
    assert checked["Masks"][1:] == ["  cyst in 2", "  organ in 2"] and "voxel by voxel" in checked["Notices"][0]
    run = locum.train("segment", table, **LEARNS | {"steps": 1}, labels={1: "organ", 2: "cyst"}, out=tmp_path / "run")
    scored = read_rows(run.folder / "out_of_fold.csv")
    found = [[float(row[f"reference_ml_{name}"]) for name in ("organ", "cyst")] for row in scored]
    assert np.allclose(found, truth)
    assert "voxel by voxel" in (run.folder / "cases.html").read_text(encoding="utf-8")
