"""Makes a model of any arm of a finished run, from the networks of its stages."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from locum.cohort.output import create_folder, file_stem, require_unused
from locum.errors import InputError, suggestion
from locum.files import write_bytes
from locum.model.manifest import CARD, MANIFEST, Location, network_file
from locum.progress import Progress
from locum.study.stages import read_stage
from locum.study.study import WORK
from locum.training.weights import safetensors_bytes

STAGE_FILES = "stage-files.json"


def export(
    model: Location, out: Location, *, arm: str | None = None, pytorch: bool = False, progress: Progress | None = None
) -> Path:
    """Write a model to the new folder `out` as ONNX, which needs no PyTorch, and check it against the original.

    Args:
        model: A model folder, or the folder of a finished run.
        arm: The arm of that run to write, such as `teacher`. By default it is the one that the run saved.
        pytorch: Whether to write an ordinary model folder of the arm, in place of ONNX.
    """
    from locum.model.exporting import export_onnx

    source, out = Path(model), Path(out)
    is_run = (source / "metrics.json").is_file()
    if not arm:
        if pytorch:
            raise InputError("--pytorch needs --arm. The run's own model is its folder 'model'.")
        return export_onnx(source / "model" if is_run else model, out, progress)
    require_unused(out)
    run = source if is_run else source.absolute().parent
    if pytorch:
        return save_arm(run, arm, out)
    with TemporaryDirectory() as folder:
        return export_onnx(save_arm(run, arm, Path(folder)), out, progress)


def arm_folder(run: Path, arm: str) -> Path:
    return run / WORK / "arms" / file_stem(arm.lower())


def save_arm(run: Path, arm: str, out: Path) -> Path:
    """Write an arm's model folder. Nothing is written unless all of its stages are intact."""
    if not ((source := arm_folder(run, arm)) / MANIFEST).is_file():
        manifests = sorted(source.parent.glob(f"*/{MANIFEST}"))
        known = [json.loads(each.read_bytes())["arm"] for each in manifests]
        remedy = suggestion(arm, known) if known else f"--arm needs a finished run that still has its '{WORK}' folder."
        raise InputError(f"{run} holds no trained arm '{arm}'. {remedy}")
    networks = []
    for name in json.loads((source / STAGE_FILES).read_bytes()):
        if not (stored := read_stage(path := run / WORK / Path(name).name)):
            raise InputError(f"{path} is missing or damaged. Run the study's command again, to mend it.")
        networks.append(safetensors_bytes(stored[0]))
    create_folder(out)
    for number, network in enumerate(networks):
        write_bytes(network_file(out, number), network, public=True)
    for name in (CARD, MANIFEST):
        write_bytes(out / name, (source / name).read_bytes(), public=True)
    return out
