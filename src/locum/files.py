"""Atomic file writes, checksummed files, and locks between processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from locum.errors import StorageError
from locum.progress import Progress

OWNER_ONLY = 0o700  # For a folder.
CHECKSUM_BYTES = sha256().digest_size


def partial_path(path: Path) -> Path:
    """Return the temporary path for `path`. It keeps the extension, and is fixed so that a retry replaces leftovers."""
    return path.with_name(f".partial-{path.name}")


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written ({error.strerror or error}). Free some space or fix its permissions, and run"
            " the same command again: finished work is kept."
        ) from error


@contextmanager
def atomic_write(path: Path, *, public: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once written, so that no reader sees a half-written file.

    Only its owner may read the file, unless it is `public`: that is for what holds nothing of any patient.
    """
    partial = partial_path(path)
    with handle_write_errors(path):
        try:
            partial.unlink(missing_ok=True)
            partial.touch(0o666 if public else 0o600)
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, *parts: bytes, public: bool = False) -> None:
    with atomic_write(path, public=public) as partial, partial.open("wb") as file:
        file.writelines(parts)


def write_checksummed(path: Path, content: bytes) -> None:
    """Write the content, preceded by its SHA-256 checksum."""
    write_bytes(path, sha256(content).digest(), content)


def read_checksummed(path: Path) -> bytes | None:
    """Return the content saved by `write_checksummed`, or None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except FileNotFoundError:
        return None
    return content if sha256(content).digest() == checksum else None


def stored_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(CHECKSUM_BYTES).hex()


@contextmanager
def file_lock(path: Path, progress: Progress | None = None) -> Iterator[None]:
    """Hold an exclusive lock, waiting for it if necessary. The system releases it even if the process is killed."""
    lock = FileLock(path)
    with handle_write_errors(path):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            (progress or Progress()).say(f"Waiting for another process, which holds {path}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
