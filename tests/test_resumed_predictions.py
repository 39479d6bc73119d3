"""A resumed prediction keeps a row only if its inputs, its outputs and the model are unchanged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_files import export, slices
from helpers import blob, row_of, saved, write_rows

import locum
from locum.model.row_keys import row_keys
from locum.progress import Progress

STORED, GRID = Path(__file__).parent / "stored/segment-format-1/model", np.diag([4.0, 4, 8, 1])


class Stops(Progress):
    def advance(self, amount=1, label=None):
        raise KeyboardInterrupt


def series(folder, radius):
    return export(folder, slices(blob(radius).astype(np.int16), GRID))


def overwrite(file, content):
    """Keep the modification time, as `cp -p` does."""
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock ticks only every few ms.
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def resume(tmp_path):
    """Stops after the DICOM case 'a', and gives a function that resumes. It gives a's row, and whether it was kept."""
    folder = shutil.copytree(STORED, tmp_path / "model")
    model = locum.load_model(folder, precision="fp32")
    scans = {"a": series(tmp_path / "series", 4), "b": saved(tmp_path / "b.nii", blob(6), GRID)}
    rows = [{"case": case} | dict.fromkeys(model.predictor.reads, scan) for case, scan in scans.items()]
    table, said = write_rows(tmp_path / "cases.csv", rows), []
    with pytest.raises(KeyboardInterrupt):
        model.predict(table, tmp_path / "out", progress=Stops())

    class Listens(Progress):
        def say(self, message):
            said.append(message)

    def again(precision="fp32"):
        row, _ = locum.load_model(folder, precision=precision).predict(table, tmp_path / "out", progress=Listens())
        return row, bool(said)

    return again


def test_a_new_case_that_differs_only_in_letter_case_takes_no_files_of_a_finished_one(tmp_path):
    model, scan = locum.load_model(STORED, precision="fp32"), saved(tmp_path / "scan.nii", blob(6), GRID)

    def predict(cases, **options):
        rows = [{"case": case} | dict.fromkeys(model.predictor.reads, scan) for case in cases]
        return model.predict(write_rows(tmp_path / "cases.csv", rows), tmp_path / "out", **options)

    with pytest.raises(KeyboardInterrupt):
        predict(["Hippo_037", "b"], progress=Stops())
    assert (tmp_path / "out/Hippo_037.nii.gz").exists()
    names = {row[column] for row in predict(["hippo_037", "Hippo_037"]) for column in ("mask", "slicer_seg")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*names, "predictions.csv"}
    assert len({name.lower() for name in names}) == 4


def test_an_unchanged_row_is_kept(resume):
    assert resume()[1]


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no change time")
def test_slices_replaced_with_the_same_size_and_time_are_read_again(resume, tmp_path):
    for old, new in zip((tmp_path / "series").iterdir(), series(tmp_path / "new", 9).iterdir(), strict=True):
        overwrite(old, new.read_bytes())
    (row, was_kept), model = resume(), locum.load_model(STORED, precision="fp32")
    [expected] = model.predict(dict.fromkeys(model.predictor.reads, tmp_path / "new"))
    assert (was_kept, row["volume_ml"]) == (False, expected["volume_ml"])


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"")], ids=["deleted", "emptied"])
@pytest.mark.parametrize("name", ["a.nii.gz", "a.seg.dcm"])
def test_a_damaged_output_is_written_again(resume, tmp_path, name, damage):
    damage(tmp_path / "out" / name)
    assert not resume()[1] and (tmp_path / "out" / name).stat().st_size


def test_a_row_that_now_fails_leaves_no_old_mask(resume, tmp_path):
    shutil.rmtree(tmp_path / "series")
    assert resume()[0]["status"] != "ok" and not list((tmp_path / "out").glob("a.*"))


def test_other_weights_redo_every_row(resume, tmp_path):
    shutil.copy(tmp_path / "model/network-1.safetensors", tmp_path / "model/network-0.safetensors")
    assert not resume()[1]


def test_another_precision_redoes_every_row(resume):
    assert not resume("bf16")[1]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.mhd", "ElementDataFile = my data 2.raw"),
        ("a.mhd", "ElementDataFile = LIST\nmy data 1.raw\nmy data 2.raw"),
        ("a.nhdr", "data file: ./my data 2.raw"),
        ("a.nhdr", "datafile: my data %d.raw 1 2 1"),
    ],
)
def test_a_detached_headers_data_files_count(tmp_path, name, line):
    (tmp_path / name).write_text(f"NRRD0004\n{line}\n")
    rows, keys = [row_of(scan=f"{tmp_path / name}#volume=0")], []
    for file, content in (("my data 2.raw", b"1"), ("unrelated.raw", b"1"), ("my data 2.raw", b"22")):
        (tmp_path / file).write_bytes(content)
        keys += row_keys(rows, ["scan"], "")
    assert keys[0] == keys[1] != keys[2]
