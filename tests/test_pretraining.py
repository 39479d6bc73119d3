"""One masked auto-encoder for later studies."""

import pytest
import torch
from helpers import QUICK, movable_rows, opened, write_rows
from safetensors.torch import load_file
from survival import tiny_study

import locum

STUDY = {name: value for name, value in QUICK.items() if name not in ("weights", "width")}


@pytest.fixture(scope="module")
def pretrained(phantoms, tmp_path_factory):
    settings = {"inputs": "mri", "weights": "none", "width": 4, "steps": 3, "size": "2,112,112"}
    return locum.train("pretrain", phantoms / "new.csv", **settings, out=tmp_path_factory.mktemp("mae") / "run").model


@pytest.mark.parametrize("task", ["classify", "segment", "anomaly"])
def test_a_study_starts_from_its_encoder(pretrained, tmp_path, task):
    given = tiny_study(task, tmp_path / "data") | {"init": pretrained, "weights": None, "width": None}
    states = (
        opened(task, **given, out=tmp_path / "run").arms[0].stage.network().state_dict(),
        load_file(pretrained / "network-0.safetensors"),
    )
    ours, theirs = (
        [each for name, each in state.items() if name.endswith("layer2.0.conv1.weight")] for state in states
    )
    assert torch.equal(*ours, *theirs)


def test_its_scans_may_not_be_tested_on_then_or_later(pretrained, phantoms, tmp_path):
    rows = movable_rows(phantoms / "mri.csv")[:10]
    leaky = write_rows(tmp_path / "leaky.csv", [*rows, movable_rows(phantoms / "new.csv")[3] | {"case": "renamed"}])
    for option in ("init", "weights"):
        with pytest.raises(locum.InputError, match=r"saw 1 scan(.|\n)*case renamed"):
            locum.train("classify", leaky, **STUDY, **{option: pretrained}, out=tmp_path / "run")
    run = locum.train(
        "classify", write_rows(tmp_path / "clean.csv", rows), **STUDY, init=pretrained, out=tmp_path / "run"
    )
    with pytest.raises(locum.InputError, match="trained on 20 of these"):
        locum.evaluate(run.model, phantoms / "new.csv", tmp_path / "outside")


def test_a_vit_learns_to_fill_in_scans_that_it_never_saw(phantoms, tmp_path):
    settings = {"inputs": "mri", "network": "vit", "width": 32, "depth": 1, "size": "4,32,32", "learning_rate": 0.003}
    errors = []
    for steps in (1, 200):
        run = locum.train("pretrain", phantoms / "new.csv", **settings, folds=2, steps=steps, out=tmp_path / str(steps))
        errors.append(run.metrics["arms"]["pretrain"]["masked_error"])
    assert errors[1]["high"] < errors[0]["low"]
    later = locum.train("classify", phantoms / "mri.csv", **STUDY, init=run.model, preset="paper", out=tmp_path / "run")
    assert later.metrics["arm_details"]["baseline"]["steps"] == [2]
