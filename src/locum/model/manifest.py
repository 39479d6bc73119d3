"""model.json: all that a model folder holds besides its weights and its card."""

import hmac
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError, field_serializer

from locum.cohort.output import read_versioned
from locum.errors import InputError
from locum.model.familiarity import Ranges

MODEL_FORMAT = 1
MANIFEST, CARD = "model.json", "README.md"
SHIPPED_RETINA = "shipped-retina"  # In place of a folder, it names the model that comes with Locum.
Location = str | PathLike[str]


class SeenScans(BaseModel):
    """Recognises the training scans. The salt keeps two models from being matched by their hashes."""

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
    format: int = MODEL_FORMAT
    locum: str
    task: str
    arm: str
    networks: PositiveInt
    description: dict[str, Any]
    seen: SeenScans
    familiar: dict[str, Ranges]  # By column.
    seen_before: list[SeenScans] = []  # By the pre-trained models that it started from, or was taught by.
    runtime: Literal["pytorch", "onnx"] = "pytorch"

    def has_seen(self, digest: str) -> bool:
        return any(each.includes(digest) for each in (self.seen, *self.seen_before))


def find_model(given: Location) -> Path:
    return Path(__file__).with_name("retina") if str(given) == SHIPPED_RETINA else Path(given)


def read_manifest(folder: Path) -> Manifest:
    hint = "Name a whole model folder, such as RUN/model."
    content = read_versioned(within(folder, folder / MANIFEST), MODEL_FORMAT, hint)
    with checking(folder):
        manifest = Manifest.model_validate(content)
    for number in range(manifest.networks):
        if not within(folder, file := network_file(folder, number, manifest.runtime)).is_file():
            raise InputError(f"{file} is missing. Copy the model folder again.")
    return manifest


def within(folder: Path, file: Path) -> Path:
    if file.resolve().parent != folder.resolve():
        raise InputError(f"{file} is a link out of its folder, and a model may read nothing else. Copy the file in.")
    return file


@contextmanager
def checking(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{folder / MANIFEST} is damaged at {fault['loc']}: {fault['msg']}. Copy it again.") from error


def network_file(folder: Path, number: int, runtime: str = "pytorch") -> Path:
    return folder / f"network-{number}.{'onnx' if runtime == 'onnx' else 'safetensors'}"
