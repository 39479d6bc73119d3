"""Decoding of DICOM pixel data, with each conversion (rescale, palette, colour space) applied exactly once."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, convert_color_space, get_decoder

from locum.errors import InputError
from locum.images.dicom.frames import Frame
from locum.images.dicom.values import to_real

# ITK decodes these transfer syntaxes, because pydicom's own plug-in for them is under the GPL.
DECODED_BY_ITK = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)
PIXEL_TAGS = (
    *("Rows", "Columns", "SamplesPerPixel", "PlanarConfiguration", "NumberOfFrames"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def decode(frames: Sequence[Frame]) -> list[np.ndarray]:
    """Decode frames to real units, such as HU. Higher values are brighter, and colour is RGB."""
    files = {file: _decode_file(file) for file in dict.fromkeys(frame.file for frame in frames)}
    stored = [files[frame.file][frame.number] for frame in frames]
    if any(each.ndim > 2 for each in stored):
        return stored
    return to_real(stored, [frame.transform for frame in frames])


def _decode_file(file: Path) -> np.ndarray:
    try:
        dataset = pydicom.dcmread(file, force=True)
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", _infer_transfer_syntax(dataset)).value
        _require_decoder(file, syntax)
        needs_itk = syntax in DECODED_BY_ITK and (syntax != uid.JPEGExtended12Bit or dataset.BitsStored > 8)
        pixels = _decode_with_itk(dataset) if needs_itk else dataset.pixel_array  # Both convert YBR to RGB.
    except InputError:
        raise
    except Exception as error:  # Each codec has its own exceptions.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} is truncated, or its pixels cannot be decoded ({cause}). Export it again.") from error
    if int(dataset.get("NumberOfFrames") or 1) == 1:
        pixels = pixels[None]
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        rgb = apply_color_lut(pixels, dataset)[..., :3]
        return (rgb >> 8 if rgb.max() > 255 else rgb).astype(np.uint8)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _require_decoder(file: Path, syntax: uid.UID) -> None:
    if syntax in uid.MPEGTransferSyntaxes:
        raise InputError(f"{file} is a video inside DICOM ({syntax.name}). Export it as MP4, or as a DICOM cine.")
    try:
        get_decoder(syntax)
    except NotImplementedError as error:
        raise InputError(
            f"{file} has a transfer syntax that Locum cannot decode ({syntax.name}). Export it uncompressed."
        ) from error


def _decode_with_itk(dataset: pydicom.Dataset) -> np.ndarray:
    """Decode with ITK from a copy with only the pixel tags, as ITK would apply some conversions but not others."""
    import SimpleITK

    copy = pydicom.Dataset({dataset[name].tag: dataset[name] for name in PIXEL_TAGS if name in dataset})
    copy.PhotometricInterpretation = "RGB" if dataset.SamplesPerPixel == 3 else "MONOCHROME2"
    copy.SOPClassUID, copy.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, uid.generate_uid()
    copy.file_meta = pydicom.FileMetaDataset()
    copy.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with TemporaryDirectory() as folder:
        copy.save_as(path := Path(folder) / "pixels.dcm", enforce_file_format=True)
        pixels = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO="GDCMImageIO"))
    if dataset.PhotometricInterpretation.startswith("YBR"):
        pixels = convert_color_space(pixels, "YBR_FULL", "RGB")
    return pixels[0] if len(pixels) == 1 else pixels


def _infer_transfer_syntax(dataset: pydicom.Dataset) -> str:
    """Infer the transfer syntax of a data set with no file meta header, as old archives store them."""
    is_implicit, is_little_endian = dataset.original_encoding
    if is_implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
