"""Reading of a scan from a ZIP or gzip archive, through a private temporary folder."""

import gzip
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from locum.errors import InputError
from locum.images.limits import MAX_UNPACKED_BYTES
from locum.images.scan import Scan

CHUNK_BYTES = 2**20
ENCRYPTED_FLAG = 0x1


class Unpacked:
    """A temporary folder that is removed when nothing refers to it any more."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="locum-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def read_archive(path: Path, read_unpacked: Callable[[Path], Scan]) -> Scan:
    """Unpack an archive, and read its folder or, for gzip, its only file. Errors name the archive."""
    unpacked = Unpacked()
    root = unpacked.folder / path.stem.strip(".")
    try:
        (_unzip if path.suffix.lower() == ".zip" else _gunzip)(path, root)
        scan = read_unpacked(root)
    except BaseException as error:
        unpacked.remove()
        if isinstance(error, InputError):
            raise InputError(*(each.replace(str(root), str(path)) for each in error.problems)) from error
        raise
    # A DICOM SEG is written from its source files, so they last as long as the frames do.
    return replace(scan, frames=tuple(replace(frame, unpacked=unpacked) for frame in scan.frames))


def _unzip(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.flag_bits & ENCRYPTED_FLAG for member in members):
            raise InputError(f"{path} is protected by a password. Unpack it, and name the scan inside.")
        _require_room(path, sum(member.file_size for member in members), folder.parent)
        folder.mkdir(exist_ok=True)
        archive.extractall(folder)


def _gunzip(path: Path, file: Path) -> None:
    with gzip.open(path) as packed, file.open("wb") as plain:
        _require_room(path, packed.seek(0, os.SEEK_END), file.parent)
        packed.seek(0)
        shutil.copyfileobj(packed, plain, CHUNK_BYTES)


def _require_room(path: Path, size: int, folder: Path) -> None:
    if size > (room := min(MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free)):
        raise InputError(
            f"{path} unpacks to {size / 1e9:.3g} GB, and the limit here is {room / 1e9:.3g} GB. Unpack it, and name"
            " the scan inside."
        )
