"""Reads and writes model.json, which is everything in a model folder besides its weights and its card."""

import hmac
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_serializer

from locum.cohort.output import read_versioned, write_json
from locum.errors import InputError
from locum.inference.ood import Ranges
from locum.inference.swaps import ColumnPair
from locum.model.migrations import from_format_1
from locum.preprocessing.plan import OodMargins
from locum.tasks import find_task
from locum.tasks.contract import Task

MODEL_FORMAT = 2
MANIFEST, CARD = "model.json", "README.md"
SHIPPED_RETINA = "shipped-retina"  # In place of a folder, this names the model that comes with Locum.
Location = str | PathLike[str]


class SeenScans(BaseModel):
    """Salted hashes of the training scans. The salt keeps two models from being matched by their hashes."""

    salt: str
    hashes: set[str]

    @classmethod
    def of(cls, digests: Iterable[str]) -> "SeenScans":
        seen = cls(salt=secrets.token_hex(16), hashes=set())
        seen.hashes = {seen._hash(digest) for digest in digests}
        return seen

    @field_serializer("hashes")
    def _in_order(self, hashes: set[str]) -> list[str]:
        return sorted(hashes)

    def includes(self, digest: str) -> bool:
        return self._hash(digest) in self.hashes

    def _hash(self, digest: str) -> str:
        return hmac.new(self.salt.encode(), digest.encode(), "sha256").hexdigest()[:32]


class Manifest(BaseModel):
    """The content of model.json in the current format."""

    model_config = ConfigDict(populate_by_name=True)

    format: int = MODEL_FORMAT
    locum: str
    task: str
    arm: str
    networks: NonNegativeInt
    config: dict[str, Any] = Field(alias="description")  # The task's `ModelConfig`.
    seen: SeenScans
    seen_before: list[SeenScans] = []  # The scans of the saved models that it started from, or was taught by.
    ood_ranges: dict[str, Ranges] = Field(alias="familiar")  # By column.
    ood_margins: OodMargins
    column_pairs: list[ColumnPair] = []  # The columns that can be told apart. Format 1 has none.
    runtime: Literal["pytorch", "onnx"] = "pytorch"

    def has_seen(self, digest: str) -> bool:
        return any(each.includes(digest) for each in (self.seen, *self.seen_before))

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json", by_alias=True), public=True)


@dataclass(frozen=True)
class ModelFolder:
    """A model folder that was found complete, with its config checked by its task."""

    path: Path
    manifest: Manifest
    task: Task
    config: Any
    files: list[Path]  # Of its networks.


def open_model(location: Location) -> ModelFolder:
    """Read a model folder of any format, without loading its networks."""
    folder = Path(__file__).with_name("retina") if str(location) == SHIPPED_RETINA else Path(location)
    hint = "Name a whole model folder, such as RUN/model."
    content = read_versioned(require_inside(folder, folder / MANIFEST), MODEL_FORMAT, hint)
    with _handle_damage(folder):
        files = _network_files(folder, content["networks"], content.get("runtime", "pytorch"))
        manifest = Manifest.model_validate(from_format_1(content, files) if content["format"] == 1 else content)
        task = find_task(manifest.task)
        config = task.config.model_validate(manifest.config)
        return ModelFolder(folder, manifest, task, config, files[: manifest.networks])


def _network_files(folder: Path, count: int, runtime: str) -> list[Path]:
    for number in range(count):
        if not require_inside(folder, file := network_file(folder, number, runtime)).is_file():
            raise InputError(f"{file} is missing. Copy the model folder again.")
    return [network_file(folder, number, runtime) for number in range(count)]


def require_inside(folder: Path, file: Path) -> Path:
    """Refuse a link that leads out of a model's folder."""
    if file.resolve().parent != folder.resolve():
        raise InputError(f"{file} is a link out of its folder, and a model may read nothing else. Copy the file in.")
    return file


@contextmanager
def _handle_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{folder / MANIFEST} is damaged at {fault['loc']}: {fault['msg']}. Copy it again.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({error!r}). Copy it again.") from error


def network_file(folder: Path, number: int, runtime: str = "pytorch") -> Path:
    return folder / f"network-{number}.{'onnx' if runtime == 'onnx' else 'safetensors'}"
