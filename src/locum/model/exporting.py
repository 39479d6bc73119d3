"""Writes a model's networks as ONNX, beside everything else that prediction needs."""

import logging
import warnings
from collections.abc import Sequence
from importlib.metadata import requires
from pathlib import Path

import numpy as np
import torch
from packaging.requirements import Requirement
from torch import nn

from locum.cohort.output import create_folder, require_unused
from locum.errors import InputError
from locum.files import handle_write_errors, write_bytes
from locum.model.manifest import CARD, Location, network_file, open_model, require_inside
from locum.model.onnx_runtime import load_graph
from locum.model.pytorch import read_network
from locum.networks.arrays import as_function
from locum.progress import Progress
from locum.tasks.contract import DynamicAxis, Shape

ONLY_FOR_TRAINING = {  # Prediction needs every other dependency.
    *("torch", "torchvision", "timm", "lightning-fabric", "monai", "einops", "safetensors", "onnxscript"),
    *("scikit-learn", "jinja2", "matplotlib", "tomlkit"),
}
TOLERANCE = 1e-3  # Of an output's largest value.


def export_onnx(model: Location, out: Location, progress: Progress | None = None) -> Path:
    """Write `model` to the new folder `out` as ONNX, which needs no PyTorch, and check it against the original."""
    stored, out, progress = open_model(model), Path(out), progress or Progress()
    require_unused(out)
    source, manifest, shapes = stored.path, stored.manifest, stored.task.predictor(stored.config).input_shapes
    if manifest.runtime == "onnx":
        raise InputError(f"{source} is an export already. Copy the folder instead.")
    if stored.files and not shapes:
        raise InputError(f"A {manifest.task} model cannot be exported. Export the model of a study that used it.")

    progress.begin("Exporting", manifest.networks or 1)
    networks, is_new = [read_network(stored, file) for file in stored.files], not out.exists()
    programs = [_trace(network, shapes) for network in networks[:1]] * len(networks)
    create_folder(out)
    try:
        for number, (network, program) in enumerate(zip(networks, programs, strict=True)):
            program.apply_weights(_weights_of(network, program))
            write_bytes(network_file(out, number, "onnx"), _without_traces(program), public=True)
            _require_same(network, network_file(out, number, "onnx"), shapes)
            progress.advance()
        required = map(Requirement, requires("locum") or ())
        needed = (each for each in required if not each.marker and each.name not in ONLY_FOR_TRAINING)
        write_bytes(out / "requirements.txt", *(f"{each}\n".encode() for each in needed), public=True)
        if require_inside(source, source / CARD).is_file():
            write_bytes(out / CARD, (source / CARD).read_bytes(), public=True)
        manifest.model_copy(update={"runtime": "onnx"}).write(out)
    except BaseException:
        with handle_write_errors(out):  # Half an export would only stand in the way of the next attempt.
            for file in out.iterdir():
                file.unlink()
            if is_new:
                out.rmdir()
        raise
    return out


def _examples(shapes: Sequence[Shape], size: int) -> list[np.ndarray]:
    """Make random inputs whose dynamic axes all differ in length, so that a graph cannot confuse them."""
    random = np.random.default_rng(size)
    sides = (
        [side.multiple * (size + axis) if isinstance(side, DynamicAxis) else side for axis, side in enumerate(shape)]
        for shape in shapes
    )
    return [np.asarray(random.random(each), np.float32) for each in sides]


def _trace(network: nn.Module, shapes: Sequence[Shape]) -> torch.onnx.ONNXProgram:
    """Trace a network without optimising, so that the graph takes any fold's weights. ONNX Runtime optimises it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d) and layer.bias is None:  # The exporter would make one up, in the wrong shape.
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    free = torch.export.Dim.AUTO
    dynamic = [{axis: free for axis, side in enumerate(shape) if isinstance(side, DynamicAxis)} for shape in shapes]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                tuple(map(torch.from_numpy, _examples(shapes, 2))),
                input_names=[f"input_{number}" for number in range(len(shapes))],
                dynamic_shapes=dynamic,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError("PyTorch cannot write this network as ONNX. Train with another --encoder.") from error
    assert program
    return program


def _weights_of(network: nn.Module, program: torch.onnx.ONNXProgram) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in network.state_dict().items() if name in program.model.graph.initializers}


def _without_traces(program: torch.onnx.ONNXProgram) -> bytes:
    """Serialise a graph without PyTorch's stack traces, which hold this computer's paths."""
    for nodes in (program.model.graph.all_nodes(), *(each.all_nodes() for each in program.model.functions.values())):
        for node in nodes:
            node.metadata_props.clear()
    return program.model_proto.SerializeToString()


def _require_same(network: nn.Module, file: Path, shapes: Sequence[Shape]) -> None:
    """Check that an exported file gives its network's outputs, on inputs of another size than it was traced with."""
    inputs, exported = _examples(shapes, 1), load_graph(file)
    try:
        for ours, theirs in zip(as_function(network)(*inputs), exported(*inputs), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=TOLERANCE * np.abs(ours).max())
    except Exception as error:
        raise InputError("This network gives other results as ONNX. Train with another --encoder.") from error
