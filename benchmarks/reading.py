"""Times the reading of a DICOM series and a NIfTI file, beside SimpleITK and MONAI. Needs `pip install monai`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import SimpleITK
from monai.transforms import LoadImage
from pydicom import Dataset, uid
from pydicom.pixels import set_pixel_data
from scipy import ndimage

import locum
from locum.images.writing import write_volume

SHAPE = (256, 256, 160)
ROUNDS = 5


def write_series(folder: Path, volume: np.ndarray) -> None:
    folder.mkdir()
    for number in range(volume.shape[2]):
        image = Dataset()
        set_pixel_data(image, np.ascontiguousarray(volume[..., number].T), "MONOCHROME2", 16)
        image.SOPClassUID, image.Modality, image.InstanceNumber = uid.MRImageStorage, "MR", number + 1
        image.StudyInstanceUID, image.SeriesInstanceUID = "1.2", "1.2.3"
        image.ImagePositionPatient, image.ImageOrientationPatient = [0, 0, number], [1, 0, 0, 0, 1, 0]
        image.PixelSpacing, image.SliceThickness = [1, 1], 1
        image.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def read_with_itk(path: Path) -> np.ndarray:
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(files))


def seconds(reader: Callable[[Path], object], source: Path) -> float:
    """On a new copy each time, since Locum remembers headers. The first round, with its imports, is dropped."""
    times = []
    for _ in range(ROUNDS + 1):
        with TemporaryDirectory() as folder:
            copy = (shutil.copytree if source.is_dir() else shutil.copy)(source, Path(folder) / source.name)
            began = perf_counter()
            reader(copy)
            times.append(perf_counter() - began)
    return median(times[1:])


def main() -> None:
    volume = (ndimage.uniform_filter(np.random.default_rng(0).random(SHAPE), 3) * 2000).astype(np.uint16)
    with TemporaryDirectory() as folder:
        series, nifti = Path(folder) / "series", Path(folder) / "volume.nii.gz"
        write_series(series, volume)
        write_volume(nifti, volume, np.eye(4))
        for source, monai_reader in ((series, "PydicomReader"), (nifti, "NibabelReader")):
            ours = seconds(locum.read, source)
            print(f"{source.name}: Locum {ours:.3f} s")
            for name, reader in (("SimpleITK", read_with_itk), ("MONAI", LoadImage(reader=monai_reader))):
                theirs = seconds(reader, source)
                print(f"  {name} {theirs:.3f} s; Locum takes {ours / theirs:.2f} times that")


if __name__ == "__main__":
    main()
