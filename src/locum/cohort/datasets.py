"""Conversion of an nnU-Net or Medical Segmentation Decathlon data set to table rows."""

import json
import re
from pathlib import Path
from typing import Any

from locum.errors import InputError

DATASET_JSON, SPLITS_JSON = "dataset.json", "splits_final.json"
TRAIN_IMAGES, TEST_IMAGES = "imagesTr", "imagesTs"


def find_dataset_json(path: Path) -> Path | None:
    """Find dataset.json, given that file, the data set's folder, or its imagesTr or imagesTs folder."""
    folder = path.parent if path.name in (TRAIN_IMAGES, TEST_IMAGES) else path
    file = path if path.suffix.lower() == ".json" else folder / DATASET_JSON
    return file if file.is_file() else None


def dataset_lines(file: Path, *, test: bool) -> list[list[str]]:
    """Return a header row and a row for each case, with paths relative to `file`."""
    try:
        metadata = json.loads(file.read_text(encoding="utf-8-sig"))
        names = metadata.get("channel_names") or metadata["modality"]
        channels = [str(names[number]) for number in sorted(names, key=int)]
        if "ignore" in metadata.get("labels", {}):
            raise InputError(
                f"{file} has an 'ignore' label, which would be learned as a class. See --mask-slices drawn."
            )
        arguments = (metadata, file.parent, len(channels), test)
        cases = _cases_from_json(*arguments) or _cases_from_files(*arguments)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} does not describe an nnU-Net or Decathlon data set ({error!r}). Fix it, or write a table."
        ) from error
    columns = [name if channels.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(channels)]
    return [["case", "mask", *columns], *([case, *cells] for case, cells in cases.items())]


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
