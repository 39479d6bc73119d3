import numpy as np
import pytest
from helpers import QUICK
from hypothesis import settings

import locum
from locum.tasks.classify.demo import write_echo_cases, write_mri_cases

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    random = np.random.default_rng(1)
    write_mri_cases(folder / "mri.csv", 40, random)
    write_mri_cases(folder / "new.csv", 20, random, prefix="new")
    write_echo_cases(folder / "echo.csv", 24, random)
    return folder


@pytest.fixture(scope="session")
def taught(phantoms):
    """The settings of a very short study with an unpaired teacher."""
    return QUICK | {
        "table": phantoms / "mri.csv",
        "teacher_cases": phantoms / "echo.csv",
        "teacher_inputs": "ultrasound",
        "teacher_positive": "reduced",
        "teacher_weights": "none",
        "teacher_width": 4,
    }


@pytest.fixture(scope="session")
def run(taught, tmp_path_factory):
    longer = {"steps": 40, "folds": 3, "subgroups": "site,patient", "learning_rate": 0.005}
    return locum.train("classify", **taught | longer, out=tmp_path_factory.mktemp("study") / "run")
