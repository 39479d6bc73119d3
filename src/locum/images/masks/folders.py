"""Reading of a folder with one mask file for each structure, as TotalSegmentator writes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from locum.errors import InputError, error_location, quoted_list
from locum.images.geometry import regrid
from locum.images.masks.label_maps import read_label_map
from locum.images.masks.selection import Selection
from locum.images.scan import Scan
from locum.images.structures import Crop, Mask

VOLUME_ENDINGS = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".mgz", ".mgh")
PICTURE_ENDINGS = (".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg")


def structure_files(folder: Path) -> list[tuple[str, Path]]:
    """List a folder's images by name, with their structures' names. Pictures beside volumes are only previews."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    for endings in (VOLUME_ENDINGS, PICTURE_ENDINGS):
        found = [
            (file.name[: -len(ending)].removesuffix(".seg"), file)
            for file in files
            for ending in endings
            if file.name.lower().endswith(ending)
        ]
        if found:
            return found
    return []


def read_folder(selection: Selection, scan: Scan | None, place: Callable[[Mask], Mask]) -> Mask:
    """Read the chosen structures, and `place` them. Only one whole file is in memory at a time."""
    selection.require_no_choice()
    files = structure_files(selection.path)
    if repeated := [name for name, count in Counter(name for name, _ in files).items() if count > 1]:
        raise InputError(f"{selection.path} has several files for {quoted_list(repeated)}. Keep one of each.")
    chosen, notices = selection.among([name for name, _ in files])
    crops, grids = {}, {}
    for name, file in ((name, file) for name, file in files if name in chosen):
        mask = read_label_map(file, scan)
        crops[name] = crop = Crop.of(mask.channels[0])
        labels = mask.channels[0][crop.box]
        if np.count_nonzero(labels == labels.max(initial=1)) != np.count_nonzero(crop.inside):
            raise InputError(
                f"{file} has several labels, and each file of a folder must be one structure. Name the file itself"
                " as the mask, or move it out of the folder."
            )
        grids[name] = replace(mask, array=np.broadcast_to(np.uint8(0), mask.array.shape))
        notices += tuple(f"{file.name}: {notice}" for notice in mask.notices)
    first = grids[chosen[0]]
    if all(each.shape == first.shape and np.allclose(each.affine, first.affine, atol=1e-4) for each in grids.values()):
        mask = Mask.of_crops(crops.items(), first)
        return place(replace(mask, has_position=first.has_position, notices=notices))

    target = scan or first
    for name, grid in grids.items():
        with error_location(dict(files)[name].name):
            mask = place(replace(Mask.of_crops([(name, crops[name])], grid), has_position=grid.has_position))
        crops[name] = Crop.of(regrid(mask.channels[0], mask.affine, target.affine, target.shape, outside=0))
        notices += mask.notices
    return replace(Mask.of_crops(crops.items(), target), notices=tuple(dict.fromkeys(notices)))
