"""model.json: all that a model folder holds besides its weights and its card."""

import hmac
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from locum.model.familiarity import Ranges

MODEL_FORMAT = 1
MANIFEST = "model.json"


class SeenScans(BaseModel):
    """Recognises the training scans. The salt keeps two models from being matched by their hashes."""

    salt: str
    hashes: list[str]

    @classmethod
    def of(cls, digests: Iterable[str]) -> "SeenScans":
        seen = cls(salt=secrets.token_hex(16), hashes=[])
        seen.hashes = sorted({seen._hash(digest) for digest in digests})
        return seen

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


def network_file(folder: Path, number: int) -> Path:
    return folder / f"network-{number}.safetensors"
