"""What each arm made of its test cases, stored a few cases to a file as soon as it is known."""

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
from locum.networks.arrays import as_function
from locum.study.splits import Split
from locum.study.stages import Networks, stage_file
from locum.study.study import Study
from locum.tasks.arms import Arm
from locum.training.hardware import handle_oom

CASES_PER_FILE = 8


def score_arm(study: Study, arm: Arm, split: Split) -> None:
    """The processes deal out the files between them, so each case is scored once."""
    networks, fabric = Networks(study, split), study.fabric
    for path, cases in list(_parts(study, arm, split))[fabric.global_rank :: fabric.world_size]:
        with file_lock(path.with_suffix(".lock")), handle_oom():
            if read_checksummed(path) is None:
                outputs = study.experiment.outputs(arm, as_function(networks[arm.stage]), cases)
                write_checksummed(path, zlib.compress(json.dumps(list(outputs), default=_encoded).encode(), 1))


def read_outputs(study: Study, arm: Arm, split: Split) -> dict[Case, Any] | None:
    """None unless all are there."""
    outputs: dict[Case, Any] = {}
    for path, cases in _parts(study, arm, split):
        if (content := read_checksummed(path)) is None:
            return None
        plain = json.loads(zlib.decompress(content), object_hook=_decoded)
        outputs |= zip(cases, _adapter(study.experiment.output_type).validate_python(plain), strict=True)
    return outputs


def _parts(study: Study, arm: Arm, split: Split) -> Iterator[tuple[Path, Sequence[Case]]]:
    """The names hold the network's checksum, so a stage that is trained again is scored again."""
    cases = study.splits.test(arm.cohort, split) if study.splits.tests else study.experiment.validation_cases()
    name = (
        f"{split.repeat}-{split.fold}-{file_stem(arm.name)}-{stored_checksum(stage_file(study, arm.stage, split))[:12]}"
    )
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
