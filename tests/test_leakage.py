"""Nothing learns from a patient on whom it is tested."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
from helpers import QUICK, movable_rows, read_rows, row_of, saved, write_rows
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import locum
from locum.cohort.cache import Cache
from locum.cohort.folds import assign_folds
from locum.cohort.patients import Case, Stratum, link_patients
from locum.study.study import Study
from locum.tasks.classify.metrics import ClassifyScorer


@pytest.fixture
def reads(monkeypatch):
    """The rows whose pixels each (stage, repeat, fold) took from the cache, in setting up or in any step."""
    seen, reader = defaultdict(set), []
    begin, fetch = Study.begin, Cache.__getitem__

    def spied_begin(self, stage, split, steps, trained):
        reader.append((stage.name, split.repeat, None if stage.once else split.fold))
        training = begin(self, stage, split, steps, trained)
        list(training)
        reader.pop()
        return training

    def spied_fetch(self, case):
        if reader:
            seen[reader[-1]].add(case.row)
        return fetch(self, case)

    monkeypatch.setattr(Study, "begin", spied_begin)
    monkeypatch.setattr(Cache, "__getitem__", spied_fetch)
    return seen


def assert_no_stage_saw_a_test_patient(reads, run):
    tested = defaultdict(set)
    for row in read_rows(run.folder / "out_of_fold.csv"):
        for fold in (int(row["fold"]), None):
            tested[int(row["repeat"]), fold].add(row["patient"].lower())
    assert {stage for stage, _, _ in reads} == set(json.loads((run.folder / "plan.json").read_text())["steps"])
    for (stage, repeat, fold), rows in reads.items():
        assert tested[repeat, fold]
        assert not {row["truly"] for row in rows} & tested[repeat, fold], stage


def test_no_stage_sees_a_test_patient_from_any_table(phantoms, taught, tmp_path, reads):
    mri = [
        row | {"patient": f"p{n // 2}", "truly": f"p{n // 2}"}
        for n, row in enumerate(movable_rows(phantoms / "mri.csv"))
    ]
    echo = [
        row | {"patient": f"P{n + 10}", "truly": f"p{n + 10}"}
        for n, row in enumerate(movable_rows(phantoms / "echo.csv"))
    ]
    new = movable_rows(phantoms / "new.csv")
    extra = [row | {"truly": row["patient"]} for row in new[:4]]
    extra += [row | {"patient": f"p{n}", "truly": f"p{n}"} for n, row in enumerate(new[4:8])]
    extra += [row | {"case": f"copy{n}", "patient": f"copy{n}"} for n, row in enumerate(mri[20:24])]
    tables = {
        name: write_rows(tmp_path / f"{name}.csv", rows)
        for name, rows in {"table": mri, "teacher_cases": echo, "unlabelled": extra}.items()
    }
    run = locum.train("classify", **taught | tables | {"arms": "all", "steps": 6, "repeats": 2}, out=tmp_path / "run")
    assert_no_stage_saw_a_test_patient(reads, run)
    assert [key for key in reads if key[0] == "pretrain"] == [("pretrain", 0, None)]
    assert run.metrics["cohorts"]["pre-training"]["cases"] == 4
    assert run.metrics["left_out"][0]["cases"] == 8


def test_no_stage_sees_a_test_patients_unlabelled_or_paired_scans(phantoms, taught, tmp_path, reads):
    clips = [row["ultrasound"] for row in movable_rows(phantoms / "echo.csv")]
    rows = [
        row | {"ultrasound": clips[n] if n < 24 else "", "patient": f"p{n % 30}", "truly": f"p{n % 30}"}
        for n, row in enumerate(movable_rows(phantoms / "mri.csv"))
    ]
    for row in rows[:10]:
        row["label"] = ""
    paired = {"table": write_rows(tmp_path / "paired.csv", rows), "teacher_cases": None, "teacher_positive": None}
    run = locum.train("classify", **taught | paired | {"arms": "all", "steps": 8}, out=tmp_path / "run")
    assert_no_stage_saw_a_test_patient(reads, run)
    for stage in ("finetune+distil", "finetune+self_train", "pretrain"):
        assert any(not row["label"] for row in reads[stage, 0, 0]), f"{stage} should use the unlabelled rows"
    assert "teacher - baseline" in run.metrics["comparisons"]


def test_thresholds_and_calibration_come_from_the_other_folds(phantoms, tmp_path, monkeypatch):
    events = []
    for name, real in {"fit": ClassifyScorer.fit, "results": ClassifyScorer.results}.items():

        def spy(self, cases, *rest, name=name, real=real):
            events.append((name, {case.row.patient for case in cases}))
            return real(self, cases, *rest)

        monkeypatch.setattr(ClassifyScorer, name, spy)
    locum.train("classify", phantoms / "mri.csv", **QUICK | {"folds": 4}, out=tmp_path / "run")
    judged = [(events[index - 1], cases) for index, (name, cases) in enumerate(events) if name == "results"]
    assert len(judged) == 4
    assert all(before == "fit" and not fitted & cases for (before, fitted), cases in judged)


def test_random_labels_score_chance_even_when_every_scan_is_listed_twice(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows = []
    for number in range(200):
        scan = np.kron(random.normal(size=(4, 4, 1)), np.ones((8, 8, 1))).astype(np.float32)
        for copy in "ab":
            name = f"{copy}{number}"
            rows.append({"case": name, "mri": saved(tmp_path / f"{name}.nii", scan), "label": number % 2})
    settings = {"table": write_rows(tmp_path / "twice.csv", rows), "inputs": "mri", "weights": "none", "width": 16}
    settings |= {"folds": 3, "steps": 350}
    settings["plan"] = {"augmentation": {"enabled": False}}  # So it memorises quickly.

    honest = locum.train("classify", **settings, out=tmp_path / "honest")
    assert honest.metrics["arms"]["baseline"]["auc"]["value"] == pytest.approx(0.5, abs=0.15)  # Over 3 standard errors.
    scored = read_rows(honest.folder / "out_of_fold.csv")
    assert len({(row["case"][1:], row["fold"]) for row in scored}) == 200

    # The network can memorise, so the figure above is owed to the folds.
    monkeypatch.setattr("locum.cohort.patients.same_images", lambda signatures: [])
    leaky = read_rows(locum.train("classify", **settings, out=tmp_path / "leaky").folder / "out_of_fold.csv")
    assert roc_auc_score([row["label"] for row in leaky], [float(row["score_1"]) for row in leaky]) > 0.7


@given(st.integers(2, 6), st.lists(st.integers(6, 40), min_size=2, max_size=4), st.integers(0, 100))
def test_folds_spread_every_class_evenly(folds, sizes, seed):
    cases = [
        Case(row_of(case=f"{label}-{number}-{visit}", patient=f"{label}-{number}"), {}, Stratum(label, ""))
        for label, size in enumerate(sizes)
        for number in range(size)
        for visit in range(1 + number % 3)
    ]
    patients = link_patients(cases)
    fold_of = assign_folds([cases], patients, folds, np.random.default_rng(seed), {})
    for label, size in enumerate(sizes):
        counts = Counter(
            fold_of[person] for person in {patients.of[case] for case in cases if case.stratum.rank == label}
        )
        assert len(counts) == folds
        assert set(counts.values()) <= {size // folds, size // folds + 1}
