"""Reading of NIfTI, Analyze, MGZ, NRRD and MHA volumes."""

import math
import re
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.affines import voxel_sizes

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.limits import MAX_COMPRESSION_RATIO, require_plausible
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.units import mm_per_unit

NIFTI_UNITS = {1: "m", 2: "mm", 3: "um"}  # By the three lowest bits of `xyzt_units`.
QFORM_SFORM_TOLERANCE_MM = 0.1
MAX_VOLUMES = 32_767  # NIfTI-1's own limit.
MAX_TEXT_HEADER_BYTES = 65_536
# ITK fills in what a header lacks without saying so, and ignores units. These are NRRD's and MetaImage's fields.
POSITION_FIELDS = ("space origin", "space directions", "offset", "origin", "position", "transformmatrix", "rotation")
SPACING_FIELDS = ("space directions", "spacings", "elementspacing", "elementsize")
UNIT_FIELDS = ("space units", "units", "distanceunits")
ANALYZE_NOTICE = "it is Analyze, which does not say which side is left; the first axis was taken to run leftwards"


def read_nibabel(path: Path, choice: Choice) -> Scan:
    """Read NIfTI, as one file or as a pair, Analyze or MGZ."""
    image = _load(path)
    header, shape, pixel_file = image.header, tuple(map(int, image.shape)), Path(image.file_map["image"].filename)
    nbytes = math.prod(shape[:3]) * header.get_data_dtype().itemsize
    is_packed = pixel_file.suffix.lower() in (".gz", ".mgz")
    require_plausible(pixel_file, shape[:3], nbytes / MAX_COMPRESSION_RATIO if is_packed else nbytes)
    index = choose_volume(path, math.prod(shape[3:]), choice)
    array = image.dataobj.reshape((*shape[:3], -1))[..., index]

    is_nifti, is_mgh = isinstance(image, nibabel.Nifti1Pair), isinstance(image, nibabel.MGHImage)
    if is_nifti:
        unit = NIFTI_UNITS.get(int(header["xyzt_units"]) & 7, "")
    else:
        unit = "mm" if is_mgh else header["vox_units"].item().decode("latin-1")
    to_mm = np.diag([*[mm_per_unit(unit) or 1.0] * 3, 1])
    affine, notices = to_mm @ image.affine, [] if is_nifti or is_mgh else [ANALYZE_NOTICE]
    if is_nifti and header["qform_code"] and header["sform_code"]:
        corners = np.array([(0, 0, 0, 1), (*(*shape, 1)[:3], 1)]).T
        if np.abs((affine - to_mm @ header.get_qform()) @ corners).max() > QFORM_SFORM_TOLERANCE_MM:
            notices.append("its qform and sform disagree; the sform was used")
    array = checked_volume(path, array, affine)
    in_mm = bool(mm_per_unit(unit)) or not np.allclose(voxel_sizes(affine), 1)
    if not is_mgh and not (is_nifti and header["sform_code"]):
        in_mm = in_mm and _has_pixdim(image, array.shape)
    return Scan(
        "volume",
        array,
        affine,
        in_mm,
        header if is_nifti else None,
        notices=tuple(notices),
        has_position=bool(header["qform_code"] or header["sform_code"]) if is_nifti else is_mgh,
        has_thickness=_has_thickness(array, image.affine),
    )


def _load(path: Path) -> Any:
    if path.name.lower().removesuffix(".gz").endswith((".hdr", ".img")):
        for holder in nibabel.Nifti1Pair.filespec_to_file_map(path).values():
            if not (half := Path(str(holder.filename))).exists():
                raise InputError(f"{path} is half of an Analyze or NIfTI pair. Put {half.name} beside it.")
    image = nibabel.load(path, mmap=False)
    if isinstance(image, nibabel.Cifti2Image):
        raise InputError(f"{path} is CIFTI, which holds values on a surface, and not a volume. Name the scan instead.")
    return image


def _has_pixdim(image: Any, shape: tuple[int, ...]) -> bool:
    """Say whether the file's own header has a voxel size. On loading, nibabel replaces each 0 with 1."""
    with image.file_map.get("header", image.file_map["image"]).get_prepare_fileobj("rb") as stream:
        header = image.header_class(stream.read(image.header_class.template_dtype.itemsize), check=False)
    return bool(header["pixdim"][1:4][np.array(shape) > 1].all())


def _has_thickness(array: np.ndarray, affine: np.ndarray) -> bool:
    """Say whether a volume has a real thickness. Programs give a 2D image one of exactly one unit."""
    return not np.isclose(voxel_sizes(affine), 1)[np.array(array.shape) == 1].any()


def read_itk(path: Path, choice: Choice) -> Scan:
    """Read NRRD or MetaImage."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImageIO")
    reader.ReadImageInformation()
    size, axes = reader.GetSize(), min(reader.GetDimension(), 3)
    includes_pixels = path.suffix.lower() in (".nrrd", ".mha")  # .nhdr and .mhd are only headers.
    min_bytes = includes_pixels * math.prod(size) / MAX_COMPRESSION_RATIO
    require_plausible(path, (*size, reader.GetNumberOfComponents()), min_bytes)
    index = choose_volume(path, math.prod(size[3:]) * reader.GetNumberOfComponents(), choice)
    try:
        image = reader.Execute()
    except RuntimeError as error:  # ITK's message is misleading: it quotes the last system error, related or not.
        raise InputError(f"{path} is truncated, or its pixels are missing. Export it again.") from error
    array = SimpleITK.GetArrayFromImage(image).reshape(*size[::-1], -1).T
    array = np.moveaxis(array, 0, -1).reshape(*size[:axes], -1)[..., index]

    to_lps = np.eye(4)
    to_lps[:axes, :axes] = (np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing())[:axes, :axes]
    to_lps[:axes, 3] = image.GetOrigin()[:axes]
    array, fields = checked_volume(path, array, to_lps), _text_header(path)
    scale, in_mm = _units(fields, axes, is_identity=np.allclose(to_lps, np.eye(4)))
    # Per-axis units belong to the voxel's sides, and all others to world space.
    in_world = np.diag(scale) @ to_lps if "units" not in fields else to_lps @ np.diag(scale)
    return Scan(
        "volume",
        array,
        LPS_TO_RAS @ in_world,
        in_mm,
        has_position=any(name in fields for name in POSITION_FIELDS),
        has_thickness=_has_thickness(array, to_lps),
    )


def _text_header(path: Path) -> dict[str, str]:
    """Give the fields of a NRRD or MetaImage header, by their names in lower case."""
    with path.open("rb") as stream:
        text = stream.read(MAX_TEXT_HEADER_BYTES).decode(errors="replace").replace("\ufffdm", "um")  # Latin-1's µ.
    header = re.split(r"\n\r?\n|\nElementDataFile", text, maxsplit=1)[0]
    return {name.lower(): value for name, value in re.findall(r"^([A-Za-z ]+?) *(?:: |=)(.*)$", header, re.MULTILINE)}


def _units(fields: dict[str, str], axes: int, *, is_identity: bool) -> tuple[list[float], bool]:
    """Give the diagonal that converts a NRRD or MetaImage to mm, and whether its spacing is real."""
    spacing = next((fields[name] for name in SPACING_FIELDS if name in fields), "")
    has_spacing = len(re.findall(r"\(.*?\)|\S*\d\S*", spacing)) >= axes  # A missing one is "nan" or "none".
    units = re.findall(r'[^\s"?]+', next((fields[name] for name in UNIT_FIELDS if name in fields), ""))
    if not units:  # The convention is mm, but ITK writes the identity for a bare array.
        return [1.0] * 4, has_spacing and not is_identity
    factors = [factor for unit in units if (factor := mm_per_unit(unit))]
    factors = factors * axes if len(units) == 1 else factors[:axes]
    return (factors + [1.0] * (4 - axes), has_spacing) if len(factors) == axes else ([1.0] * 4, False)


def checked_volume(path: Path, array: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Check a volume's data type and affine, and return its array with three axes in native byte order."""
    if array.ndim < 2 or array.dtype.kind not in "biuf":
        raise InputError(f"{path} is not a grey volume: it holds {array.shape} of {array.dtype}. Save it as one.")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"{path} has no valid voxel size and orientation in its header. Export it again.")
    return array.reshape((*array.shape, 1)[:3]).astype(array.dtype.newbyteorder("="), copy=False)


def choose_volume(path: Path, count: int, choice: Choice) -> int:
    if not 0 < count <= MAX_VOLUMES:
        raise InputError(f"{path} claims {count:,} volumes, and the limit is {MAX_VOLUMES:,}. Export it again.")
    return choose(path, [{"volume": str(number)} for number in range(count)], choice)
