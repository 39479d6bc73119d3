"""The command line, as a user runs it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, read_rows, write_rows

from locum import progress

IN_TWO_FOLDS = """
import os, locum
assert locum.__file__.startswith(os.environ["PYTHONPATH"])
from locum.cli.app import main
from locum.study import demo

run = demo.run_study
demo.run_study = lambda task, settings, *rest: run(task, settings.model_copy(update={"folds": 2}), *rest)
main()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Locum from a wheel, outside the checkout. The wheel is built from a copy, so that no stale file gets in."""
    root, folder = Path(__file__).parents[1], tmp_path_factory.mktemp("wheel")
    shutil.copytree(root / "src", folder / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, folder)
    pip, alone = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *alone, "--no-build-isolation", "."], cwd=folder, check=True)
    subprocess.run([*pip, "install", *alone, "--target", "site", *folder.glob("*.whl")], cwd=folder, check=True)
    return str(folder / "site")


def test_the_wheel_has_every_file_and_registers(installed, tmp_path):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(Path(installed, "locum")) == files(Path(__file__).parents[1] / "src/locum")
    pair = [Path(__file__).parent / f"stored/match-format-1/{name}.jpg" for name in ("fixed", "moving")]
    assert cli("register", *pair, "--out", "aligned", cwd=tmp_path, PYTHONPATH=installed).returncode == 0


@pytest.mark.parametrize("command", ["", "train", "train anomaly", "predict", "evaluate"])
def test_help_shows_no_type_for_a_switch_and_no_braces(command):
    shown = cli(*command.split(), "--help").stdout
    assert "--help" in shown and "<bool>" not in shown and "{" not in shown


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "locum", "train", "classify", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--teacher-cases" in result.stdout
    assert not imported & {"torch", "numpy", "scipy", "matplotlib"}


@pytest.mark.parametrize(
    ("task", "metric", "least", "new"),
    [
        ([], "dice", 0.65, 10),
        (["classify"], "auc", 0.8, 20),
        (["anomaly"], "lesion_sensitivity", 0.85, 10),
        (["match"], "mauc", 0.7, 3),
    ],
)
def test_the_wheels_demo_runs_offline_and_its_next_command_works(installed, tmp_path, task, metric, least, new):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-models"), "PYTHONPATH": installed}
    command = [sys.executable, "-c", IN_TWO_FOLDS, "demo", *task]
    demo = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=offline)
    assert demo.returncode == 0, demo.stderr
    assert "synthetic" in demo.stdout
    assert ("withholds" in demo.stdout) == (metric == "dice")
    assert "\x1b" not in demo.stderr
    report, command = (line.partition(":")[2].strip() for line in demo.stdout.splitlines()[-2:])
    assert "synthetic" in (tmp_path / report).read_text()
    assert (
        json.loads((tmp_path / "locum-demo/run/metrics.json").read_text())["arms"]["student"][metric]["value"] > least
    )
    assert cli(*shlex.split(command)[1:], cwd=tmp_path).returncode == 0
    assert [row["status"] for row in read_rows(tmp_path / "locum-demo/predictions/predictions.csv")] == ["ok"] * new


def test_train_predict_evaluate_and_report(phantoms, tmp_path):
    options = "--inputs mri --positive reduced --weights none --width 4 --folds 2 --no-clahe --box 100 --out run"
    trained = cli("train", "classify", phantoms / "mri.csv", *options.split(), cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert "It should take about" in trained.stderr

    one = cli("predict", "run/model", "--image", f"mri={phantoms}/volumes/new000.nii.gz", "--out", "one", cwd=tmp_path)
    assert one.returncode == 0, one.stderr
    assert read_rows(tmp_path / "one/predictions.csv")[0]["case"] == "new000"
    assert cli("evaluate", "run/model", phantoms / "new.csv", "--out", "outside", cwd=tmp_path).returncode == 0

    before = (tmp_path / "run/report.html").read_text()
    (tmp_path / "run/report.html").unlink()
    cli("report", tmp_path / "run")
    assert (tmp_path / "run/report.html").read_text() == before


def test_mendable_faults_exit_with_two_and_no_traceback(run, tmp_path):
    table = write_rows(tmp_path / "cases.csv", [{"case": "a", "mri": "gone.nii"}])
    for arguments, cause in [
        (("train", "classify", table), "--inputs is missing"),
        (("predict", run.model, table), "row 2 (case a), column 'mri'"),
    ]:
        result = cli(*arguments, "--out", tmp_path / "out")
        assert (result.returncode, "Traceback" in result.stderr, cause in result.stderr) == (2, False, True)


def test_plain_lines_give_the_time_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    lines = progress.Lines()
    lines.begin("Training", 100)
    for now[0] in (1.0, 60.0):
        lines.advance(10)
    assert capsys.readouterr().err.splitlines() == ["Training...", "Training; 20% done, about 4 min left"]
