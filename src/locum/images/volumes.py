"""Reading of NIfTI, NRRD and MHA volumes."""

import math
import re
from pathlib import Path

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.limits import MAX_COMPRESSION_RATIO, require_plausible
from locum.images.scan import LPS_TO_RAS, Scan

MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
QFORM_SFORM_TOLERANCE_MM = 0.1
MAX_VOLUMES = 32_767  # NIfTI-1's own limit.
MAX_TEXT_HEADER_BYTES = 65_536
# ITK fills in a position that the header lacks, and does not say so. These are NRRD's and MetaImage's fields for one.
POSITION_FIELD = re.compile(
    rb"^(space (origin|directions):|(Offset|Origin|Position|TransformMatrix|Rotation|Orientation) *=)", re.MULTILINE
)


def read_nifti(path: Path, choice: Choice) -> Scan:
    image = nibabel.load(path, mmap=False)
    assert isinstance(image, nibabel.Nifti1Image)
    header, shape = image.header, image.shape
    nbytes = math.prod(shape[:3]) * header.get_data_dtype().itemsize
    require_plausible(path, shape[:3], nbytes / MAX_COMPRESSION_RATIO if path.suffix.lower() == ".gz" else nbytes)
    index = _choose_volume(path, math.prod(shape[3:]), choice)
    assert isinstance(image.dataobj, ArrayProxy)
    array = image.dataobj.reshape((*shape[:3], -1))[..., index]

    unit = header.get_xyzt_units()[0]
    to_mm = np.diag([*[MM_PER_UNIT.get(unit, 1.0)] * 3, 1])
    affine, notices = to_mm @ image.affine, []
    if header["qform_code"] and header["sform_code"]:
        corners = np.array([(0, 0, 0, 1), (*(*shape, 1)[:3], 1)]).T
        if np.abs((affine - to_mm @ header.get_qform()) @ corners).max() > QFORM_SFORM_TOLERANCE_MM:
            notices.append("its qform and sform disagree; the sform was used")
    in_mm = unit != "unknown" or not np.allclose(nibabel.affines.voxel_sizes(affine), 1)
    has_position = bool(header["qform_code"] or header["sform_code"])
    array = checked_volume(path, array, affine)
    return Scan("volume", array, affine, in_mm, header, notices=tuple(notices), has_position=has_position)


def read_itk(path: Path, choice: Choice) -> Scan:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO")
    reader.ReadImageInformation()
    size, axes = reader.GetSize(), min(reader.GetDimension(), 3)
    includes_pixels = path.suffix.lower() in (".nrrd", ".mha")  # .nhdr and .mhd are only headers.
    min_bytes = includes_pixels * math.prod(size) / MAX_COMPRESSION_RATIO
    require_plausible(path, (*size, reader.GetNumberOfComponents()), min_bytes)
    index = _choose_volume(path, math.prod(size[3:]) * reader.GetNumberOfComponents(), choice)
    try:
        image = reader.Execute()
    except RuntimeError as error:  # ITK's message is misleading: it quotes the last system error, related or not.
        raise InputError(f"{path} is truncated, or its pixels are missing. Export it again.") from error
    array = SimpleITK.GetArrayFromImage(image).reshape(*size[::-1], -1).T
    array = np.moveaxis(array, 0, -1).reshape(*size[:axes], -1)[..., index]

    to_lps = np.eye(4)
    to_lps[:axes, :axes] = (np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing())[:axes, :axes]
    to_lps[:axes, 3] = image.GetOrigin()[:axes]
    with path.open("rb") as stream:
        has_position = bool(POSITION_FIELD.search(stream.read(MAX_TEXT_HEADER_BYTES)))
    array = checked_volume(path, array, to_lps)
    return Scan("volume", array, LPS_TO_RAS @ to_lps, in_mm=True, has_position=has_position)


def checked_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Check a volume's data type and affine, and return its array with three axes in native byte order."""
    if array.ndim < 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{path} is not a grey volume: it holds {array.shape} of {array.dtype}. Save it as one.")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{path} has no valid voxel size and orientation in its header. Export it again.")
    return array.reshape((*array.shape, 1)[:3]).astype(array.dtype.newbyteorder("="), copy=False)


def _choose_volume(path: Path, count: int, choice: Choice) -> int:
    if not 0 < count <= MAX_VOLUMES:
        raise InputError(f"{path} claims {count:,} volumes, and the limit is {MAX_VOLUMES:,}. Export it again.")
    return choose(path, [{"volume": str(number)} for number in range(count)], choice)
