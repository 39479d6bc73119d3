"""An exported network, run by ONNX Runtime on the CPU."""

import os
from pathlib import Path

import numpy as np

from locum.errors import InputError
from locum.progress import usable_cores
from locum.tasks.contract import Network

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It would report its use to its makers. It reads this as it loads.
import onnxruntime

FATAL_ONLY = 4


def load_graph(file: Path) -> Network:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # An ensemble's pools take turns.
    options.enable_cpu_mem_arena = False  # Else each network of an ensemble keeps its own peak.
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no narrower class.
        raise InputError(f"{file} is damaged ({error}). Copy the folder again, or export it again.") from error
    names = [each.name for each in session.get_inputs()]

    def function(*arrays: np.ndarray) -> list[np.ndarray]:
        given = {name: np.asarray(arrays[int(name.removeprefix("input_"))], np.float32) for name in names}
        return [np.asarray(output, np.float32) for output in session.run(None, given)]

    return function
