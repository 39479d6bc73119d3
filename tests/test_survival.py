"""Kills, changed inputs, damage and full disks lose nothing."""

import json
import resource
import shutil
import signal
from collections import namedtuple

import pytest
import torch
from helpers import movable_rows, read_rows, write_rows
from survival import STUDIES, results_of, start, survives, tiny_study

import locum
from locum.interruption import Stopped
from locum.model.saved import Model
from locum.progress import Progress
from locum.study.study import Study
from locum.training.loop import Trainer


class Heard(Progress):
    """Keeps what is said, and does `then` after so many steps of training or cases of predicting."""

    def __init__(self, after=None, then=lambda: signal.raise_signal(signal.SIGTERM)):
        self.said, self.left, self.then = "", after, then

    def say(self, message):
        self.said += message + "\n"

    def begin(self, label, total):
        self.counts = label in ("Training", "Predicting") and self.left

    def advance(self, amount=1, label=None):
        if self.counts:
            self.left -= 1
            if self.left == 0:
                self.then()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tiny_study("classify", tmp_path_factory.mktemp("data")) | {"arms": "baseline"}


@pytest.fixture(scope="module")
def unbroken(study, tmp_path_factory):
    return locum.train("classify", **study, out=tmp_path_factory.mktemp("unbroken") / "run").folder


@pytest.fixture
def train(study, tmp_path):
    def trained(progress=None, **changes):
        progress = progress or Heard()
        run = locum.train("classify", **study | {"out": tmp_path / "run"} | changes, progress=progress)
        return run, progress.said

    return trained


@pytest.fixture
def stopped(train, tmp_path):
    """A run whose first fold is finished, and whose second has taken two steps."""
    with pytest.raises(Stopped):
        train(heard := Heard(after=8))
    assert "Saved stage training on labels, fold 1 at step 2 of 6." in heard.said
    return tmp_path / "run"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("task", STUDIES)
def test_a_run_that_is_killed_ends_as_an_unbroken_one(task, tmp_path):
    survives(task, tmp_path, kills=2, steps=6, changes=9)


def test_sigterm_saves_and_the_same_call_resumes_from_that_step(stopped, train, unbroken):
    _, said = train(device="cpu")
    assert "Resuming stage training on labels, fold 1 from step 2 of 6." in said
    assert results_of(stopped) == results_of(unbroken)


def test_a_resumed_run_keeps_the_plan_of_its_first_device(train):
    with pytest.raises(Stopped):
        train(Heard(after=1), plan_for="gpu")
    assert json.loads((train()[0].folder / "plan.json").read_text())["settings"]["plan_for"] == "gpu"


def test_changed_settings_and_data_are_named_and_a_moved_table_is_no_change(stopped, train, study, tmp_path):
    rows = movable_rows(study["table"])
    other = "preserved" if rows[1]["label"] == "reduced" else "reduced"
    for changes, cause in [
        ({"seed": 3}, "--seed was 0, and is now 3."),
        ({"learning_rate": 0.1}, "--learning-rate was not given, and is now 0.1."),
        ([rows[0] | {"mri": rows[5]["mri"]}, *rows[1:]], "Case mri000 has changed in 'mri'."),
        ([rows[0], rows[1] | {"label": other}, *rows[2:]], "Case mri001 has changed in 'label'."),
        (rows[:-1], "has lost 'mri007'."),
        (rows[::-1], "are in another order."),
    ]:
        with pytest.raises(locum.InputError, match="holds a run that differs") as raised:
            train(**changes if isinstance(changes, dict) else {"table": write_rows(tmp_path / "new.csv", changes)})
        assert cause in str(raised.value)
    assert "from step 2" in train(table=write_rows(tmp_path / "moved.csv", rows), subgroups="site")[1]


def test_a_changed_mask_is_noticed_and_not_served_from_the_cache(tmp_path):
    settings = tiny_study("segment", tmp_path / "data") | {"steps": 1, "arms": "baseline", "folds": 1}
    locum.train("segment", **settings, out=tmp_path / "run")
    entries, rows = set(tmp_path.glob("locum-cache/*/*/")), read_rows(settings["table"])
    shutil.copy(*(tmp_path / "data" / row["mask"] for row in rows[:2]))
    with pytest.raises(locum.InputError, match="Case head001 has changed in 'mask'"):
        locum.train("segment", **settings, out=tmp_path / "run")
    locum.train("segment", **settings, out=tmp_path / "again")
    assert len(set(tmp_path.glob("locum-cache/*/*/")) - entries) == 1


def test_more_arms_reuse_finished_stages_and_lose_no_model(train, tmp_path, monkeypatch):
    first, _ = train(arms="pretrained")
    (first.model / "notes.txt").write_text("mine")
    kinds, begin = [], Study.begin
    monkeypatch.setattr(Study, "begin", lambda *given: kinds.append(given[1].name) or begin(*given))
    monkeypatch.setattr("locum.cohort.cache._write", None)
    for _ in range(2):
        run, _ = train(arms="baseline")
    assert (kinds, list(run.metrics["arms"])) == (["supervised"] * 2, ["baseline", "pretrained"])
    assert [path.parent.name for path in run.folder.glob("*/notes.txt")] == ["model-before-1"]
    assert len(list(run.folder.glob("model*"))) == 2


@pytest.mark.parametrize("pattern", ["run/stages/*.checkpoint", "run/stages/*.network", "run/**/0", "*/*/*/scans.npy"])
def test_a_damaged_file_is_made_again(stopped, train, unbroken, tmp_path, pattern):
    flip_a_byte(next(tmp_path.glob(pattern)))
    train()
    assert results_of(stopped) == results_of(unbroken)


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(train, unbroken, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

    try:
        with pytest.raises(locum.InputError, match=r"cannot be written \(File too large\)\. Free some space"):
            train(Heard(after=8, then=fill_the_disk))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.rglob(".partial-*"))
    assert "1 of 2 stages are finished" in train()[1]
    assert results_of(tmp_path / "run") == results_of(unbroken)


def test_free_space_is_checked_first(train, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: namedtuple("Usage", "free")(10))
    with pytest.raises(locum.InputError, match=r"The preprocessed scans need about .* another --cache"):
        train()


def test_running_out_of_memory_or_into_nan_names_the_remedy(stopped, train, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", lambda *given: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(locum.InputError, match="Stage 'training on labels', fold 1: Memory ran out"):
            train()
    with monkeypatch.context() as patch:
        patch.setattr("torch.nn.functional.cross_entropy", lambda logits, labels, **_: logits.sum(1) * torch.nan)
        with pytest.raises(locum.InputError, match="not finite at step 3"):
            train()
    train()
    assert results_of(stopped) == results_of(unbroken)


def test_the_last_job_of_an_array_writes_the_report(train, unbroken):
    run, said = train(fold=1)
    assert (run.metrics, run.report.exists(), "Still to finish: fold 0." in said) == ({}, False, True)
    assert train(fold=0)[0].report.exists()
    assert results_of(run.folder) == results_of(unbroken)
    with pytest.raises(locum.InputError, match="folds are 0 to 1"):
        train(fold=2)


def test_jobs_that_start_together_share_one_folder(study, tmp_path):
    start("classify", study | {"out": tmp_path / "alone" / "run"}).join()
    jobs = [start("classify", study | {"out": tmp_path / "run", "fold": fold}) for fold in (0, 1, None)]
    assert [job.join() or job.exitcode for job in jobs] == [0, 0, 0]
    assert results_of(tmp_path / "run") == results_of(tmp_path / "alone" / "run")


def test_a_prediction_resumes_and_redoes_what_changed(unbroken, study, tmp_path, monkeypatch):
    model, rows = locum.load_model(unbroken / "model"), movable_rows(study["table"])

    def kill():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.predict(write_rows(tmp_path / "cases.csv", rows), tmp_path / "out", progress=Heard(after=5, then=kill))
    with pytest.raises(locum.InputError, match="with other options"):
        model.predict(tmp_path / "cases.csv", tmp_path / "out", saliency=True)
    log = tmp_path / "out" / ".unfinished"
    log.write_bytes(log.read_bytes()[:-20])
    write_rows(tmp_path / "cases.csv", [rows[0] | {"mri": rows[7]["mri"]}, *rows[1:]])
    expected, done, real = model.predict(tmp_path / "cases.csv"), [], Model._predict_row
    monkeypatch.setattr(Model, "_predict_row", lambda *given: done.append(given[1].case[-1]) or real(*given))
    assert model.predict(tmp_path / "cases.csv", tmp_path / "out") == expected
    assert ("".join(done), [path.name for path in (tmp_path / "out").iterdir()]) == ("04567", ["predictions.csv"])


def test_a_model_may_not_link_out_of_its_folder(unbroken, tmp_path):
    network = shutil.copytree(unbroken / "model", tmp_path / "model") / "network-1.safetensors"
    network.symlink_to(network.rename(tmp_path / "elsewhere"))
    with pytest.raises(locum.InputError, match="link out of its folder"):
        locum.load_model(tmp_path / "model")
