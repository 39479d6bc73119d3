"""Runs an exported network in ONNX Runtime, on the CPU."""

from pathlib import Path

import numpy as np
import onnxruntime

from locum.errors import InputError
from locum.inference.sliding_window import Network
from locum.progress import usable_cores

FATAL_ONLY = 4


def load_graph(file: Path) -> Network:
    """Give an ONNX file as a function of arrays."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # An ensemble shares the cores.
    options.enable_cpu_mem_arena = False  # Else each network of an ensemble keeps its own peak.
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no narrower class.
        raise InputError(f"{file} is damaged ({error}). Copy the folder again, or export it again.") from error
    names = [each.name for each in session.get_inputs()]

    def function(*arrays: np.ndarray) -> list[np.ndarray]:
        given = {name: np.asarray(arrays[int(name.removeprefix("input_"))], np.float32) for name in names}
        try:
            return [np.asarray(output, np.float32) for output in session.run(None, given)]
        except Exception as error:
            raise InputError(f"{file} could not be run ({error}). Free some memory, or export it again.") from error

    return function
