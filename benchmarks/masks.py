"""Times the writing and reading of 100 structures on a large CT, beside SimpleITK's reading of that CT."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import SimpleITK

import locum
from locum.images.structures import Crop, Mask
from locum.tasks.masks import structure_cells

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dicom_files import export, slices

SHAPE = (512, 512, 300)


def ellipsoid(radii: np.ndarray) -> np.ndarray:
    x, y, z = (axis / radius for axis, radius in zip(np.ogrid[tuple(map(slice, -radii, radii))], radii, strict=True))
    return np.asfortranarray(x**2 + y**2 < 1 - z**2)


def seconds(work: Callable[[], object]) -> float:
    start = process_time()
    work()
    return process_time() - start


def main(folder: Path) -> None:
    series = export(folder / "ct", slices(np.zeros(SHAPE, np.int16, order="F"), np.diag([-0.9, -0.9, 2, 1])))
    peer = seconds(lambda: SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series))))
    scan, random, labels = locum.read(series), np.random.default_rng(0), np.zeros(SHAPE, np.uint8, order="F")
    body = Crop((30, 80, 0), ellipsoid(np.array([220, 170, 150])))
    corners = random.integers((60, 100, 0), (340, 300, 220), (99, 3)).tolist()
    organs = [Crop(tuple(corner), ellipsoid(random.integers(8, 40, 3))) for corner in corners]
    for value, crop in enumerate([body, *organs], 1):
        labels[crop.box][crop.inside] = value
    hundred = Mask.of_classes(labels, [f"s{number}" for number in range(100)], [[at] for at in range(100)], scan)
    work = {
        "write one lesion in all three formats": partial(
            structure_cells, Mask.of_crops([("a", organs[0])], scan), scan, folder / "one"
        ),
        "write 100 structures in all three": partial(structure_cells, hundred, scan, folder / "all"),
    }
    for ending in ("rtstruct.dcm", "seg.dcm", "seg.nrrd"):
        work[f"read 100 from the {ending}"] = partial(locum.read_mask, folder / f"all.{ending}", scan)
    print(f"SimpleITK reads the CT: {peer:.1f} CPU s")
    for title, each in work.items():
        print(f"{title}: {(taken := seconds(each)):.1f} CPU s, {taken / peer:.1f} times that")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        main(Path(name))
