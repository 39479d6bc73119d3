"""Runs each page's commands and Python, in order, on phantoms. Only the studies' sizes are changed."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from dicom_files import export, slices
from helpers import read_rows, saved, write_rows

import locum
from locum.cli.app import main
from locum.study import run
from locum.tasks import TASKS
from locum.tasks.anomaly import demo as knees
from locum.tasks.classify import demo as hearts
from locum.tasks.match import demo as eyes
from locum.tasks.segment import demo as heads

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.stem != "measurements")]


def steps_of(page):
    """Python as text, and commands as lists of words."""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield block
        for line in block.replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines():
            if re.match(r"(srun |torchrun .*-m )?locum ", line):
                words = shlex.split(line, comments=True)
                yield words[words.index("locum") :]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the pages name. A row has a head, a heart, a knee and an eye, which no command reads together."""
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)
    hearts.write_echo_cases(folder / "echo.csv", 6, random)
    heads.write_cases(folder / "heads.csv", 14, random)
    hearts.write_mri_cases(folder / "hearts.csv", 14, random)
    knees.write_cases(folder / "knees.csv", 6, 0, random)
    eyes.write_cases(folder / "eyes.csv", 3, random)
    eyes.write_pairs(folder / "pairs.csv", 1, random)
    tables = [read_rows(folder / f"{name}.csv") for name in ("eyes", "knees", "hearts", "heads")]
    rows = [
        {name: cell for table in tables for row in table[at : at + 1] for name, cell in row.items()} for at in range(14)
    ]
    for at, row in enumerate(rows):
        row |= {
            "t1c": row["t1"],
            "diagnosis": row["label"],
            "age": 20 + at,
            "site": "ab"[at // 2 % 2],
            "grade": 2 + at % 2,
        }
    for name in ("cases", "mri", "ages"):
        write_rows(folder / f"{name}.csv", rows[:8])
    for row in rows[:4]:
        mask = nibabel.load(folder / row["mask"])
        labels = np.asarray(mask.dataobj) * (1 + np.indices(mask.shape)[2] % 2)
        saved(folder / f"{row['case']}-organs.nii", labels.astype(np.uint8), mask.affine)
    write_rows(
        folder / "organs.csv", [row | {"t2": row["t1"], "mask": f"{row['case']}-organs.nii"} for row in rows[:4]]
    )
    for name in ("new-cases", "other-hospital", "research", "unlabelled"):
        write_rows(folder / f"{name}.csv", rows[8:])
    shutil.copy(folder / rows[9]["t1"], folder / "scan.nii.gz")
    for name, copy in {"fixed": "visit1", "moving": "visit2"}.items():
        shutil.copy(ROOT / f"tests/stored/match-format-1/{name}.jpg", folder / f"{copy}.jpg")
    write_rows(folder / "lesions.csv", [{"moving_x": 90, "moving_y": 100}])
    tags = {"SeriesNumber": 5, "SeriesDescription": "T2 sag", "BodyPartExamined": "PELVIS", "PatientAge": "030Y"}
    for name in ("export/p01", "dicom-export"):
        export(folder / name, slices(nibabel.load(folder / "scan.nii.gz").get_fdata().astype(np.int16), **tags))
    dataset = folder / "Dataset005_Prostate"
    for at, row in enumerate(rows[:5]):
        images = "imagesTr" if at else "imagesTs"
        for column, name in {
            "t1": f"{images}/c{at}_0000",
            "flair": f"{images}/c{at}_0001",
            "mask": f"labelsTr/c{at}",
        }.items():
            (dataset / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / row[column], dataset / f"{name}.nii.gz")
    (dataset / "dataset.json").write_text('{"channel_names": {"0": "T2", "1": "ADC"}, "file_ending": ".nii.gz"}')
    return folder


@pytest.fixture
def small_studies(monkeypatch):
    def shrunk(task, settings, *rest):
        small = {"minutes": None, "steps": 1, "folds": None if settings.split_by else min(settings.folds, 2)}
        small |= {"register": False} if task == "anomaly" else {}
        if task == "match":
            small |= {"side": 192, "patch": 64, "width": 12, "teacher_width": 4}
        elif task != "regression" and not settings.init and not settings.plan:
            small |= {"weights": "none", "width": 4}
        if task == "classify" and settings.teacher_inputs:
            small |= {"teacher_weights": "none", "teacher_width": 4}
        return whole(task, settings.gather(settings.model_dump(by_alias=True, exclude_unset=True) | small), *rest)

    whole = run.run_study
    monkeypatch.setattr(run, "run_study", shrunk)
    monkeypatch.setattr("locum.tasks.TASKS", dict(TASKS))
    monkeypatch.syspath_prepend(ROOT / "docs/examples")


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps_of(page))], ids=lambda page: page.stem)
def test_the_page_works(page, files, small_studies, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    names = {"locum": locum}
    for step in steps_of(page):
        if isinstance(step, str):
            exec(step, names)
            continue
        out = Path(step[step.index("--out") + 1]) if "--out" in step else None
        if step[1] == "scan":
            out.unlink(missing_ok=True)
        elif out:
            shutil.rmtree(out, ignore_errors=True)  # A page may show several ways to one result.
        monkeypatch.setattr(sys, "argv", step)
        with pytest.raises(SystemExit) as ended:
            main()
        assert (ended.value.code, not out or out.exists()) == (0, True), step
        if step[1] == "scan":
            shutil.copy(files / "cases.csv", "cases.csv")  # The user adds the masks and labels.


def test_the_reference_is_that_of_the_code():
    script = runpy.run_path(ROOT / "scripts/write_reference.py")
    assert script["PAGE"].read_text().splitlines() == "\n".join(script["lines"]()).splitlines()


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            text = target.read_text().lower().replace("-", " ") if heading else ""
            assert not heading or f"# {heading.replace('-', ' ')}\n" in text, (page.name, heading)
