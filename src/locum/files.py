"""Writes files so that a reader finds the old one or the whole new one, and takes turns with other processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from locum.errors import StorageError
from locum.progress import Progress

CHECKSUM_BYTES = sha256().digest_size


def partial_path(path: Path) -> Path:
    """The name is fixed, so the next attempt replaces what a killed one left. It keeps the ending, for the format."""
    return path.with_name(f".partial-{path.name}")


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written ({error.strerror or error}). Free some space or mend its permissions, and run"
            " the same command again: finished work is kept."
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`."""
    partial = partial_path(path)
    with handle_write_errors(path):
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_bytes(path: Path, *parts: bytes) -> None:
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.writelines(parts)


def write_checksummed(path: Path, content: bytes) -> None:
    """After its checksum."""
    write_bytes(path, sha256(content).digest(), content)


def read_checksummed(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            seal, content = file.read(CHECKSUM_BYTES), file.read()
    except FileNotFoundError:
        return None
    return content if sha256(content).digest() == seal else None


def stored_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(CHECKSUM_BYTES).hex()


@contextmanager
def file_lock(path: Path, progress: Progress | None = None) -> Iterator[None]:
    """Waits for its turn. The system frees the lock when a process ends, however it ends."""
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
