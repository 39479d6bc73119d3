"""Recognition of files by their first bytes, so that one that is not a scan is refused for what it is."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

HEAD_BYTES = 264
LFS_POINTER = b"version https://git-lfs"
TO_NIFTI = "Locum does not read that: convert it to NIfTI."
UNPACK = "Unpack it, and name the scan inside."
NAME_THE_SCAN = "That is not a scan: name the scan instead."
# The offset of a signature, the signature, what the file is, and the remedy.
SIGNATURES = (
    (0, b"%PDF", "a PDF document", NAME_THE_SCAN),
    (0, b"%!PS", "a PostScript drawing", "Save it as PNG."),
    (0, LFS_POINTER, "a Git LFS pointer", "Fetch the file with 'git lfs pull'."),
    (0, b"PK\x03\x04", "a ZIP archive or an Office document", "An archive's name must end in .zip."),
    (0, b"7z\xbc\xaf", "a 7-Zip archive", UNPACK),
    (0, b"Rar!", "a RAR archive", UNPACK),
    (257, b"ustar", "a tar archive", UNPACK),
    (0, b"\x1f\x8b", "a gzip archive", UNPACK),
    (0, b"BZh", "a bzip2 archive", UNPACK),
    (0, b"\x93NUMPY", "a NumPy array", TO_NIFTI),
    (0, b"MATLAB", "a MATLAB file", TO_NIFTI),
    (0, b"\x89HDF", "an HDF5 or MINC 2 file", TO_NIFTI),
    (0, b"CDF\x01", "a MINC 1 or NetCDF file", TO_NIFTI),
    (0, b"MATRIX", "an ECAT file", TO_NIFTI),
    (0, b"!INTERFILE", "an Interfile header", TO_NIFTI),
    (0, b"# vtk", "a VTK file", TO_NIFTI),
    (4, b"ftyphei", "a HEIC photograph", "Save it as JPEG or PNG."),
)
# These formats have no signature.
ENDINGS = {
    **dict.fromkeys([".par", ".rec"], ("a Philips PAR/REC file", "Convert it to NIfTI with dcm2niix.")),
    **dict.fromkeys([".head", ".brik"], ("an AFNI data set", TO_NIFTI)),
    **dict.fromkeys([".raw", ".zraw"], ("raw pixels with no header", "Name the .mhd or .nhdr file beside it.")),
    **dict.fromkeys([".stl", ".obj", ".ply", ".gii"], ("a surface mesh", NAME_THE_SCAN)),
    **dict.fromkeys([".csv", ".tsv", ".json", ".txt", ".xml", ".html"], ("text", NAME_THE_SCAN)),
}


def first_bytes(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(HEAD_BYTES)


def has_dicom_preamble(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def is_dicom(head: bytes) -> bool:
    """Say whether a file starts with DICOM's preamble or, as in old archives, with one of its first tags."""
    is_little_endian = head[:2] in (b"\x08\x00", b"\x02\x00") and head[3:4] == b"\x00"
    return has_dicom_preamble(head) or is_little_endian or head[:3] == b"\x00\x08\x00"


def describe_file(file: Path) -> tuple[str, str] | None:
    """Say what a file that is not a scan is, and give the remedy, if its format is known."""
    if not (head := first_bytes(file)):
        return "empty", "Export it again."
    known = ((what, remedy) for offset, signature, what, remedy in SIGNATURES if head.startswith(signature, offset))
    return next(known, ENDINGS.get(file.suffix.lower()))


def count_endings(files: Sequence[Path], endings: Collection[str]) -> str:
    """Count the files with each of these endings, as in "2 .nii.gz file(s)"."""
    counts = Counter(next(filter(file.name.lower().endswith, endings), "") for file in files)
    return " and ".join(f"{count} {ending} file(s)" for ending, count in counts.most_common() if ending)
