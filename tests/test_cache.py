"""Cache entries outlive a change to the code and can be pruned. A run does not outlive one."""

import os
import shutil
import time
from pathlib import Path

import pytest
from helpers import cli
from survival import tiny_study

import locum


@pytest.fixture
def train(tmp_path):
    settings = tiny_study("classify", tmp_path / "data") | {"arms": "baseline", "steps": 1, "folds": 1}
    return lambda out, **changes: locum.train("classify", **settings | changes, out=tmp_path / out)


def entries(folder):
    return set(folder.glob("locum-cache/*/*/"))


def test_changed_code_stops_a_run_from_resuming_and_keeps_the_cache(train, tmp_path):
    run, before = train("run"), entries(tmp_path)
    package = shutil.copytree(Path(locum.__file__).parent, tmp_path / "site/locum")
    options = "data/cases.csv --inputs mri --positive reduced --weights none --width 4 --steps 1 --folds 1 --out"

    def with_the_copy(out):
        return cli("train", "classify", *options.split(), out, cwd=tmp_path, PYTHONPATH=str(package.parent))

    assert with_the_copy(run.folder).returncode == 0
    (loop := package / "training/loop.py").write_text(loop.read_text().replace("0.999", "0.99"))
    assert "The checksum of the code was" in with_the_copy(run.folder).stderr
    assert with_the_copy("again").returncode == 0
    assert entries(tmp_path) == before


def test_an_entry_depends_on_the_preprocessing_and_its_version_alone(train, tmp_path, monkeypatch):
    train("first")
    train("second", seed=1, plan={"augmentation": {"noise": 0.1}})
    assert len(entries(tmp_path)) == 8
    train("third", plan={"preprocessing": {"inputs": {"mri": {"percentiles": [1, 99]}}}})
    monkeypatch.setattr("locum.cohort.cache.PREPROCESSING_VERSION", -1)
    train("fourth")
    assert len(entries(tmp_path)) == 24


def test_pruning_deletes_what_was_not_used_lately_and_nothing_else(train, tmp_path):
    train("first")
    used = entries(tmp_path)
    train("second", size="4,32,32")
    (own := tmp_path / "locum-cache" / "ab" / ("c" * 30)).mkdir(parents=True)
    (own / "notes.txt").write_text("mine")
    for file in tmp_path.glob("locum-cache/*/*/*"):
        os.utime(file, (time.time() - 40 * 86_400,) * 2)
    train("third")
    assert "Deleted 8 entries" in cli("prune", cwd=tmp_path).stdout
    assert entries(tmp_path) == used | {own}
    cli("prune", tmp_path / "locum-cache", "--days", "0")
    assert entries(tmp_path) == {own}
