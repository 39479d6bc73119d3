"""An nnU-Net or Medical Segmentation Decathlon data set, as the lines of a table."""

import json
import re
from pathlib import Path
from typing import Any

from locum.errors import InputError

DESCRIPTION = "dataset.json"
TRAINING, TEST = "imagesTr", "imagesTs"


def find_description(path: Path) -> Path | None:
    """A data set is named by its folder or its dataset.json, and its test cases by their own folder."""
    file = (
        path
        if path.suffix.lower() == ".json"
        else (path.parent if path.name in (TRAINING, TEST) else path) / DESCRIPTION
    )
    return file if file.is_file() else None


def dataset_lines(file: Path, *, test: bool) -> list[list[str]]:
    """A header and a line for each case, with paths relative to `file`."""
    try:
        described = json.loads(file.read_text(encoding="utf-8-sig"))
        names = described.get("channel_names") or described["modality"]
        channels = [str(names[number]) for number in sorted(names, key=int)]
        if "ignore" in described.get("labels", {}):
            raise InputError(
                f"{file} has an 'ignore' label, which would be learned as a class. See --mask-slices drawn."
            )
        cases = _listed(described, file.parent, len(channels), test) or _found(
            described, file.parent, len(channels), test
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} does not describe an nnU-Net or Decathlon data set ({error!r}). Mend it, or write a table."
        ) from error
    columns = [name if channels.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(channels)]
    return [["case", "mask", *columns], *([case, *cells] for case, cells in cases.items())]


def _listed(described: dict[str, Any], folder: Path, channels: int, test: bool) -> dict[str, list[str]]:
    """Cases that the description names itself. A Decathlon image holds all its channels in one file."""
    if "dataset" in described and not test:
        return {case: [files["label"], *files["images"]] for case, files in described["dataset"].items()}
    cases = {}
    for entry in described.get("test" if test else "training", []):
        image, mask = (entry, "") if isinstance(entry, str) else (entry["image"], entry.get("label", ""))
        if (folder / image).exists() or not (folder / image.replace(".nii", "_0000.nii")).exists():
            choices = [f"#volume={number}" for number in range(channels)] if channels > 1 else [""]
            cases[Path(image).name.partition(".nii")[0]] = [mask, *(image + choice for choice in choices)]
    return cases


def _found(described: dict[str, Any], folder: Path, channels: int, test: bool) -> dict[str, list[str]]:
    """Cases by nnU-Net's file names. A channel or a mask with no file is an empty cell."""
    ending, images = described.get("file_ending", ".nii.gz"), TEST if test else TRAINING
    matches = (re.fullmatch(rf"([^.].*)_\d{{4}}{re.escape(ending)}", file.name) for file in (folder / images).iterdir())
    cases = {}
    for case in sorted({match[1] for match in matches if match}):
        files = [f"{images.replace('images', 'labels')}/{case}{ending}"]
        files += [f"{images}/{case}_{number:04}{ending}" for number in range(channels)]
        cases[case] = [name if (folder / name).exists() else "" for name in files]
    return cases
