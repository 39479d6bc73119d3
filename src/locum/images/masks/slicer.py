"""Reading and writing of 3D Slicer's segmentations: NRRD files with named segments, in layers where they overlap."""

import gzip
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from locum.errors import InputError
from locum.files import atomic_write
from locum.images.limits import MAX_COMPRESSION_RATIO, require_plausible
from locum.images.masks.placement import itk_default_affine
from locum.images.masks.selection import Selection
from locum.images.overlays import structure_colour
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.structures import Crop, Mask
from locum.images.volumes import checked_volume

MAX_LABEL_VALUE = 255  # In a layer that Locum writes.


def read_segments(selection: Selection, scan: Scan | None) -> Mask | None:
    """Read a segmentation where its header puts it, or give None if the file is not a NRRD that names segments."""
    if (path := selection.path).suffix.lower() not in (".nrrd", ".nhdr") or not path.is_file():
        return None
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("NrrdImageIO")
    reader.ReadImageInformation()
    segments = _segments({key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()})
    if not segments and not any(key.startswith("Segmentation_") for key in reader.GetMetaDataKeys()):
        return None
    selection.require_no_choice()
    chosen, notices = selection.among([name for name, *_ in segments])
    size = (*reader.GetSize(), reader.GetNumberOfComponents())
    require_plausible(path, size, (path.suffix.lower() == ".nrrd") * math.prod(size) / MAX_COMPRESSION_RATIO)
    try:
        image = reader.Execute()
    except RuntimeError as error:
        raise InputError(f"{path} is truncated, or its pixels are missing. Save it again.") from error
    if image.GetDimension() != 3 or (array := SimpleITK.GetArrayViewFromImage(image)).dtype.kind == "f":
        raise InputError(f"{path} is not a 3D binary label map. Save the segmentation as one, in 3D Slicer.")
    layers = array.reshape(*size[2::-1], -1).T
    to_lps = from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    grid = Scan("volume", checked_volume(path, layers[0], to_lps), LPS_TO_RAS @ to_lps, in_mm=True)
    if any(not 0 <= layer < len(layers) for _, layer, _ in segments) and layers.any():
        raise InputError(f"{path} names more layers than the {len(layers)} that it holds. Save it again.")
    if scan and layers[0].size == 1 and not layers.any():  # Slicer saves one voxel, anywhere, if nothing is drawn.
        grid = scan
    mask = Mask.of_crops(_crops(layers, [each for each in segments if each[0] in chosen]), grid)
    if scan and scan.kind != "volume" and mask.shape == (*scan.shape[:0:-1], 1):  # Slicer holds a picture as a slice.
        mask = replace(mask, kind="photograph", array=mask.array[..., 0].T)
    return replace(mask, notices=notices)


def _segments(fields: Mapping[str, str]) -> list[tuple[str, int, int | None]]:
    """List each segment's name, layer and value. Before Slicer 4.11, each had a layer of its own, and no value."""
    numbers = {int(found[1]) for key in fields if (found := re.fullmatch(r"Segment(\d+)_(ID|Name)", key))}
    segments = []
    for number in sorted(numbers):
        name, layer, value = (
            fields.get(f"Segment{number}_{key}", "").strip() for key in ("Name", "Layer", "LabelValue")
        )
        name = name.encode(errors="surrogateescape").decode(errors="replace") or f"Segment {number + 1}"
        segments.append((name, int(layer or (0 if value else number)), int(value) if value else None))
    return segments


def _crops(layers: np.ndarray, segments: Iterable[tuple[str, int, int | None]]) -> Iterator[tuple[str, Crop]]:
    boxes: dict[int, list[tuple[slice, ...] | None]] = {}
    for name, layer, value in segments:
        if layer >= len(layers):
            yield name, Crop()
        elif value is None:
            yield name, Crop.of(layers[layer] > 0)
        else:
            if layer not in boxes:
                boxes[layer] = ndimage.find_objects(layers[layer].T)
            box = (boxes[layer][value - 1] if 0 < value <= len(boxes[layer]) else None) or (slice(0, 0),) * 3
            yield name, Crop(tuple(side.start for side in box[::-1]), layers[layer][box[::-1]] == value)


def write_segments(path: Path, mask: Mask, like: Scan) -> None:
    """Write a named mask on the grid of the volume `like`, in as few layers as its overlaps allow.

    The header is written here, since ITK cannot mark an axis as Slicer's list, and pynrrd writes only ASCII.
    """
    layers, counts, fields = [np.zeros(like.shape, np.uint8, order="F")], [0], dict[str, object]()
    for index, (name, crop) in enumerate(mask.crops()):
        is_free = (
            count < MAX_LABEL_VALUE and not np.logical_and(each[crop.box], crop.inside).any()
            for each, count in zip(layers, counts, strict=True)
        )
        if (layer := next((at for at, free in enumerate(is_free) if free), len(layers))) == len(layers):
            layers.append(np.zeros(like.shape, np.uint8, order="F"))
            counts.append(0)
        counts[layer] += 1
        np.copyto(layers[layer][crop.box], counts[layer], where=crop.inside)
        segment = {
            "ID": f"Segment_{index + 1}",
            "Name": re.sub(r"[\x00-\x1f]", " ", name.replace("\\", "\\\\").replace("\n", "\\n")),
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{each / 255:.6g}" for each in structure_colour(index)),
            "ColorAutoGenerated": 0,
            "Layer": layer,
            "LabelValue": counts[layer],
            "Extent": " ".join(f"{side.start} {side.stop - 1}" for side in crop.box),
        }
        fields |= {f"Segment{index}_{key}": value for key, value in segment.items()}
    fields["Segmentation_MasterRepresentation"] = "Binary labelmap"
    fields["Segmentation_ContainedRepresentationNames"] = "Binary labelmap|"
    fields["Segmentation_ReferenceImageExtentOffset"] = "0 0 0"

    to_lps = LPS_TO_RAS @ (like.affine if like.has_position else itk_default_affine(like))  # Where Slicer shows it.
    *directions, origin = (f"({','.join(map(repr, column))})" for column in to_lps[:3].T.tolist())
    listed = int(len(layers) > 1)
    lines = [
        *("NRRD0004", "type: unsigned char", f"dimension: {3 + listed}", "space: left-posterior-superior"),
        "sizes: " + " ".join(map(str, [len(layers)] * listed + list(like.shape))),
        "space directions: " + " ".join(["none"] * listed + directions),
        "kinds: " + " ".join(["list"] * listed + ["domain"] * 3),
        *("encoding: gzip", f"space origin: {origin}"),
        *(f"{key}:={value}" for key, value in fields.items()),
    ]
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode(errors="replace"))
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
            for number in range(like.shape[2]):
                stream.write(np.stack([each[..., number].T for each in layers], axis=-1).tobytes())
