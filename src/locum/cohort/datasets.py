"""Conversion of an nnU-Net or Medical Segmentation Decathlon data set to table rows."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from locum.errors import InputError

DATASET_JSON, SPLITS_JSON = "dataset.json", "splits_final.json"
TRAIN_IMAGES, TEST_IMAGES = "imagesTr", "imagesTs"
COLOUR = "rgb"  # The column of a data set whose channels are the colours of one picture.
PICTURES = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg")


@dataclass(frozen=True)
class DeclaredLabels:
    """The labels of a dataset.json."""

    names: dict[int, str] = field(default_factory=dict)  # By value. One that only regions use has its number.
    regions: dict[str, list[int]] = field(default_factory=dict)
    ignore: int | None = None


def find_dataset_json(path: Path) -> Path | None:
    """Find dataset.json, given that file, the data set's folder, or its imagesTr or imagesTs folder."""
    folder = path.parent if path.name in (TRAIN_IMAGES, TEST_IMAGES) else path
    file = path if path.suffix.lower() == ".json" else folder / DATASET_JSON
    return file if file.is_file() else None


def dataset_lines(file: Path, *, test: bool) -> list[list[str]]:
    """Return a header row and a row for each case, with paths relative to `file`."""
    with _opened(file) as metadata:
        channels = [COLOUR] if _has_colour_files(metadata, file.parent) else _channel_names(metadata)
        arguments = (metadata, file.parent, len(channels), test)
        cases = _cases_from_json(*arguments) or _cases_from_files(*arguments)
    columns = [name if channels.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(channels)]
    return [["case", "mask", *columns], *([case, *cells] for case, cells in cases.items())]


def declared_labels(table: Path) -> DeclaredLabels:
    """Read what a data set's dataset.json says of its masks. Any other table says nothing."""
    if not (file := find_dataset_json(table)):
        return DeclaredLabels()
    with _opened(file) as metadata:
        entries = metadata.get("labels", {}).items()
        if all(key.isdecimal() for key, _ in entries):  # The Decathlon and nnU-Net 1 map values to names.
            entries = [(str(name), key) for key, name in entries]
        listed = [(name, [int(each) for each in (own if isinstance(own, list) else [own])]) for name, own in entries]
    ignore = next((values[0] for name, values in listed if name == "ignore"), None)
    listed = [(name, values) for name, values in listed if any(values) and name != "ignore"]
    names = {value: str(value) for _, values in listed for value in values if value}
    names |= {values[0]: name for name, values in listed if len(values) == 1}
    return DeclaredLabels(names, dict(listed) if any(len(values) > 1 for _, values in listed) else {}, ignore)


def as_columns(table: Path, inputs: list[str]) -> list[str]:
    """Give the column of a data set's colour pictures in place of their three channels, and leave other inputs."""
    if len(inputs) != 3 or not (file := find_dataset_json(table)):
        return inputs
    with _opened(file) as metadata:
        are_channels = {name.casefold() for name in _channel_names(metadata)} == {name.casefold() for name in inputs}
        return [COLOUR] if are_channels and _has_colour_files(metadata, file.parent) else inputs


@contextmanager
def _opened(file: Path) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} does not describe an nnU-Net or Decathlon data set ({error!r}). Fix it, or write a table."
        ) from error


def _channel_names(metadata: dict[str, Any]) -> list[str]:
    names = metadata.get("channel_names") or metadata["modality"]
    return [str(names[number]) for number in sorted(names, key=int)]


def _has_colour_files(metadata: dict[str, Any], folder: Path) -> bool:
    """Say whether a case's three channels are the colours of one picture, as nnU-Net allows."""
    ending, listed = metadata.get("file_ending", ""), metadata.get("dataset", {}).values()
    is_split = any(len(files["images"]) > 1 for files in listed) or any(folder.glob(f"images*/*_0001{ending}"))
    return len(_channel_names(metadata)) == 3 and ending.lower() in PICTURES and not is_split


def _cases_from_json(metadata: dict[str, Any], folder: Path, channels: int, test: bool) -> dict[str, list[str]]:
    """Return the cases that dataset.json lists. A Decathlon image holds all its channels in one file."""
    if "dataset" in metadata and not test:
        return {case: [files["label"], *files["images"]] for case, files in metadata["dataset"].items()}
    cases = {}
    for entry in metadata.get("test" if test else "training", []):
        image, mask = (entry, "") if isinstance(entry, str) else (entry["image"], entry.get("label", ""))
        if (folder / image).exists() or not (folder / image.replace(".nii", "_0000.nii")).exists():
            choices = [f"#volume={number}" for number in range(channels)] if channels > 1 else [""]
            cases[Path(image).name.partition(".nii")[0]] = [mask, *(image + choice for choice in choices)]
    return cases


def _cases_from_files(metadata: dict[str, Any], folder: Path, channels: int, test: bool) -> dict[str, list[str]]:
    """Find cases by nnU-Net's file naming convention. A missing channel or mask becomes an empty cell."""
    ending, images = metadata.get("file_ending", ".nii.gz"), TEST_IMAGES if test else TRAIN_IMAGES
    matches = (re.fullmatch(rf"([^.].*)_\d{{4}}{re.escape(ending)}", file.name) for file in (folder / images).iterdir())
    cases = {}
    for case in sorted({match[1] for match in matches if match}):
        files = [f"{images.replace('images', 'labels')}/{case}{ending}"]
        files += [f"{images}/{case}_{number:04}{ending}" for number in range(channels)]
        cases[case] = [name if (folder / name).exists() else "" for name in files]
    return cases
