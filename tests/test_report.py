"""What the report gives a paper: the margin, figures and tables as files, agreement, the cohort and subgroups."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import QUICK, movable_rows, opened, read_rows, row_of, write_rows
from sklearn import metrics
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

import locum
from locum.cohort.patients import Case
from locum.evidence.estimates import Outcomes
from locum.evidence.verdict import judge
from locum.report.pages import write_report
from locum.report.summary import summary
from locum.study.comparisons import compare_arms, compare_pairs, reach_verdict
from locum.study.figures import describe_agreement
from locum.study.subgroups import describe_characteristics, group_cases
from locum.tasks.classify.autoencoding import PretrainScorer

STORED = Path(__file__).parent / "stored"
NAMES = ["=<b>$\\frac$", "../肝\x07|", "plain"]


def cases_with(**columns):
    return [Case(row_of(**dict(zip(columns, cells, strict=True))), {}) for cells in zip(*columns.values(), strict=True)]


def mean_differences(gains, spread=0.1, margin=None, unadjusted=()):
    """Compare arms that gain so much over one base, on 40 patients in 5 folds. Any scorer of a plain mean serves."""
    wobble, folds = np.linspace(-spread, spread, 40), np.arange(40) // 8

    def arm(values):
        return Outcomes(np.arange(40), [{"masked_error": values}], [folds])

    pairs = {str(gain): (arm(0.5 + gain + wobble), arm(np.full(40, 0.5))) for gain in gains}
    compared = compare_pairs(pairs, PretrainScorer(None, []), unadjusted, margin)
    return [figures["masked_error"] for figures in compared.values()]


def test_holms_correction_widens_the_intervals_to_agree():
    figures = mean_differences([0.01, 0.085, 0.095, 0.3])
    raw = [each["p_unadjusted"] for each in figures]
    assert [each["p"] for each in figures] == pytest.approx(multipletests(raw, method="holm")[1])
    assert any(each["p_unadjusted"] < 0.05 < each["p"] for each in figures)
    assert [each["low"] > 0 for each in figures] == [each["p"] < 0.05 for each in figures]


@pytest.mark.parametrize(
    ("gain", "margin", "outcome", "words"),
    [
        (0, 0.1, "no worse", "0.1 is ruled out"),
        (0, 0.06, "no difference shown", "--repeats"),
        (0, 0.001, "no difference shown", "is not ruled out"),
        (-0.2, 0.4, "hurt", "0.4 is ruled out"),
        (0.2, 0.1, "helped", "+0.200"),
        (0.07, None, "no difference shown", "--repeats"),
    ],
)
def test_the_verdict_with_and_without_a_margin(gain, margin, outcome, words):
    [figure] = mean_differences([gain], margin=margin, unadjusted=[str(gain)])
    verdict = judge("Dice", figure, None, needs_control=False, margin=margin)
    assert (verdict.outcome, words in verdict.explanation) == (outcome, True)
    assert ("would show a gain" in verdict.explanation) == (outcome in ("no worse", "no difference shown"))


def test_a_margin_and_more_repeats_are_added_to_a_finished_run(taught, tmp_path):
    tables = {
        name: write_rows(tmp_path / f"{name}.csv", movable_rows(taught[name])[:count])
        for name, count in (("table", 16), ("teacher_cases", 8))
    }
    given = taught | tables | {"out": tmp_path / "run", "arms": "student,baseline"}
    before = locum.train("classify", **given, subgroups="site")
    assert (
        before.metrics["comparisons"]["student - baseline"]["auc"]["detectable"] is None
    )  # It would pass an AUC of 1.
    networks = {path: path.stat().st_mtime_ns for path in before.folder.glob("stages/*.network")}
    after = locum.train("classify", **given, margin=0.9, repeats=2)
    assert networks and networks == {path: path.stat().st_mtime_ns for path in networks}
    assert {row["repeat"] for row in read_rows(after.folder / "out_of_fold.csv")} == {"0", "1"}
    assert after.metrics["verdict"]["outcome"] == "no worse"
    assert not (after.folder / "tables/subgroups.csv").exists()
    with pytest.raises(locum.InputError, match="Give --repeats 2"):
        locum.train("classify", **given)
    with pytest.raises(locum.InputError, match="AUC runs from 0 to 1"):
        opened("classify", **taught, margin=5, out=tmp_path / "other")


def test_a_margin_also_asks_whether_the_student_can_stand_in_for_a_paired_teacher(phantoms, tmp_path):
    paired = {"table": phantoms / "mri.csv", "teacher_inputs": "mri", "teacher_weights": "none", "margin": 0.05}
    study, outcomes = opened("classify", **QUICK | paired, out=tmp_path), {}
    for arm in study.arms:
        cases, scorer = study.cohorts[arm.cohort], study.scorer(arm)
        logits = [np.eye(2)[case.label] * (arm.name == "teacher") for case in cases]
        results = scorer.results(cases, logits, scorer.fit(cases, None))
        outcomes[arm] = Outcomes(np.arange(40), [results], [np.arange(40) % 2])
    comparisons = compare_arms(study, outcomes)
    assert comparisons["student - teacher"]["auc"]["value"] == -0.5
    assert "from the teacher by -0.500" in reach_verdict(study, comparisons).explanation


def test_the_confusion_matrix_and_predictive_values_follow_from_the_predictions(run):
    rows = [row for row in read_rows(run.folder / "out_of_fold.csv") if row["arm"] == "student"]
    counts = metrics.confusion_matrix(*([row[name] for row in rows] for name in ("label", "predicted")))
    table = [row for row in read_rows(run.folder / "tables/confusion-matrix.csv") if row["arm"] == "student"]
    assert [int(row["cases"]) for row in table] == counts.ravel().tolist()
    values = run.metrics["confusion"]["student"]["predictive_values"]["reduced"]
    for name, column in (("npv", 0), ("ppv", 1)):
        right, called = counts[column, column], counts[:, column].sum()
        expected = right / called, *proportion_confint(right, called, method="beta")
        assert [values[name][key] for key in ("value", "low", "high")] == pytest.approx(expected)


def test_the_files_hold_the_reports_figures_but_none_of_a_tiny_group(run):
    for row in read_rows(run.folder / "tables/results.csv"):
        assert float(row["low"]) == run.metrics["arms"][row["arm"]][row["metric"]]["low"]
    names = {"differences", "roc-curve", "calibration", "learning-curves", "confusion-matrix"}
    assert {path.stem for path in run.folder.glob("figures/*.svg")} == names
    assert "student" in "".join(ElementTree.parse(run.folder / "figures/roc-curve.svg").getroot().itertext())


def test_classes_get_one_table_and_their_names_stay_text(phantoms, tmp_path):
    rows = movable_rows(phantoms / "mri.csv")[:21]
    rows = [row | {"label": NAMES[at % 3], "site": "a" if at else "b"} for at, row in enumerate(rows)]
    given = QUICK | {"positive": None, "subgroups": "site", "out": tmp_path / "run"}
    run = locum.train("classify", write_rows(tmp_path / "cases.csv", rows), **given)
    auc = run.metrics["arms"]["baseline"]["auc"]["value"]
    assert run.metrics["verdict"]["headline"] == f"AUC {auc:.3f} on 21 cases"
    assert run.metrics["subgroups"]["site"]["(smaller groups)"]["arms"]["baseline"]["brier"]["value"] is None

    assert run.metrics["by_class"]["plain"]["auc"] == "auc_plain"
    plain = f"{run.metrics['arms']['baseline']['auc_plain']['value']:.3f}"
    for text in (summary(run.metrics), (run.model / "README.md").read_text()):
        assert [line.replace("|", "").split()[:2] for line in text.splitlines()].count(["plain", plain]) == 1
    assert "AUC, plain" not in (page := run.report.read_text()) and "<b>" not in page
    assert f"'{NAMES[0]}" in {row["class"] for row in read_rows(run.folder / "tables/by-class.csv")}
    assert NAMES[0] in ElementTree.parse(run.folder / "figures/confusion-matrix.svg").getroot().itertext()


def test_volume_agreement_is_bland_and_altmans_and_shows_no_single_patient(tmp_path):
    random = np.random.default_rng(0)
    reference = random.lognormal(3, 0.5, 32)
    predicted = reference + random.normal(2, 3, 32)
    predicted[0], predicted[1], reference[1] = np.nan, 0, 0
    results = {"predicted_ml": predicted, "reference_ml": reference}
    results |= {f"{key}_{name}": 2 * values for key, values in results.items() for name in NAMES}
    outcomes = Outcomes(np.arange(32), [results], [np.zeros(32)])
    total, *structures = agreement = describe_agreement({"baseline": outcomes})
    errors = (predicted - reference)[2:]
    expected = errors.mean() + 1.96 * errors.std(ddof=1) * np.array([0, -1, 1])
    assert [total[name]["value"] for name in ("bias", "lower", "upper")] == pytest.approx(expected)
    assert [each["structure"] for each in structures] == NAMES
    assert [group["patients"] for group in total["groups"]] == [5] * 6
    assert describe_agreement({"baseline": replace(outcomes, patients=np.arange(32) % 4)}) == []
    [twice, *_] = describe_agreement({"baseline": outcomes.take(np.r_[:32, 5, 5, 5])})
    assert twice["upper"] == pytest.approx(total["upper"])

    stored = json.loads((STORED / "format-2/segment/metrics.json").read_text())
    findings = stored | {"agreement": [each | {"arm": stored["model"]["arm"]} for each in agreement]}
    (tmp_path / "metrics.json").write_text(json.dumps(findings))
    assert "<b>" not in write_report(tmp_path).read_text()
    assert len(list(tmp_path.glob("figures/volume-agreement*.svg"))) == 4
    assert float(read_rows(tmp_path / "tables/volume-agreement.csv")[0]["value"]) == pytest.approx(errors.mean())


def test_a_measurement_goes_into_bins_with_round_edges_but_a_code_or_an_id_does_not():
    ages = [*(f"{age:.1f}".replace(".", ",") for age in np.linspace(31, 79, 74)), *[""] * 5, "n/a"]
    cases, patients = cases_with(age=ages, site=np.arange(80) % 10, patient=range(80)), np.arange(80)
    groups = group_cases("Age", cases, patients)
    assert list(groups)[:4] == ["under 40", "40 to under 60", "60 to under 70", "70 or more"]
    assert groups["under 40"] == np.flatnonzero(np.linspace(31, 79, 74) < 40).tolist()
    assert (groups["(empty)"], groups["(smaller groups)"]) == ([74, 75, 76, 77, 78], [79])
    assert list(group_cases("site", cases, patients)) == list("0123456789")
    assert list(group_cases("patient", cases, patients)) == ["(smaller groups)"]


def test_the_table_of_the_cohort_has_quartiles_and_shares_and_hides_rare_values():
    cases = cases_with(age=range(20, 41), sex=["F"] * 14 + ["m"] * 6 + ["rare"])
    table = describe_characteristics([], cases, np.arange(21))
    assert {row["name"]: row["cells"] for row in table["rows"]} == {
        "Cases": ["21"],
        "Patients": ["21"],
        "age, median (quartiles)": ["30 (25 to 35)"],
        "sex: F": ["14 (67%)"],
        "sex: m": ["6 (29%)"],
        "sex: (smaller groups)": ["1 (5%)"],
    }


@pytest.mark.parametrize("task", ["anomaly", "classify", "match", "segment"])
def test_a_run_of_format_1_gives_its_tables(task, tmp_path):
    stored = json.loads(Path(shutil.copy(STORED / f"{task}-format-1/metrics.json", tmp_path)).read_text())
    write_report(tmp_path)
    assert {row["arm"] for row in read_rows(tmp_path / "tables/results.csv")} == stored["arms"].keys()
