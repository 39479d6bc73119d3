"""Scores each arm's test cases through its predictor, and stores the outputs a few cases to a file."""

import base64
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from locum.cohort.output import file_stem
from locum.cohort.patients import Case
from locum.files import file_lock, read_checksummed, stored_checksum, write_checksummed
from locum.study.splits import Split
from locum.study.stages import Networks, stage_file
from locum.study.study import Study
from locum.tasks.stages import Arm, Stage
from locum.training.hardware import handle_oom

CASES_PER_FILE = 8


def score_arm(study: Study, arm: Arm, split: Split) -> None:
    """Run the arm's predictor on the split's test cases. The processes share out the files between them."""
    networks, fabric, predictor = Networks(study, split), study.fabric, study.task.predictor(arm.config)
    for path, cases in list(_files(study, arm, split))[fabric.global_rank :: fabric.world_size]:
        with file_lock(path.with_suffix(".lock")), handle_oom():
            if read_checksummed(path) is None:
                outputs = [predictor.assess(arm.infer(predictor, case, networks.of(arm))) for case in cases]
                write_checksummed(path, zlib.compress(json.dumps(outputs, default=_encoded).encode(), 1))


def read_outputs(study: Study, arm: Arm, split: Split) -> dict[Case, Any] | None:
    """Read what `score_arm` stored, or give None if any of it is missing or damaged."""
    outputs: dict[Case, Any] = {}
    for path, cases in _files(study, arm, split):
        if (content := read_checksummed(path)) is None:
            return None
        plain = json.loads(zlib.decompress(content), object_hook=_decoded)
        outputs |= zip(cases, _adapter(study.scorer(arm).output_type).validate_python(plain), strict=True)
    return outputs


def _files(study: Study, arm: Arm, split: Split) -> Iterator[tuple[Path, Sequence[Case]]]:
    """Yield each file with its cases. Its name has the network's checksum, so a retrained stage is scored again."""
    cases, name = study.test_cases(arm, split), f"{split.repeat}-{split.fold}-{file_stem(arm.name)}"
    name += f"-{stored_checksum(stage_file(study, arm.stage, split))[:12]}" if isinstance(arm.stage, Stage) else ""
    for start in range(0, len(cases), CASES_PER_FILE):
        yield study.work / "outputs" / name / str(start), cases[start : start + CASES_PER_FILE]


@cache
def _adapter(output_type: type) -> TypeAdapter[list[Any]]:
    return TypeAdapter(list[output_type], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]


def _encoded(value: Any) -> Any:
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, bytes):
        return {"/bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic):
        return value.item()
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return {"/array": file.getvalue()}


def _decoded(plain: dict[str, Any]) -> Any:
    if "/bytes" in plain:
        return base64.b64decode(plain["/bytes"])
    return np.load(io.BytesIO(plain["/array"])) if "/array" in plain else plain
