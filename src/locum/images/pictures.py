"""Reading of video clips and photographs, in their display orientation and at their full bit depth."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.limits import require_plausible
from locum.images.scan import Scan
from locum.images.units import picture_affine

MIN_DECODED_FRACTION = 0.9  # A clip trimmed in an editor has slightly fewer frames than its header says.
DECODED_BY_OPENCV = ("PNG", "JPEG", "MPO", "BMP", "TIFF", "PPM", "JPEG2000")
ANIMATIONS = ("GIF", "WEBP", "PNG", "AVIF")
NOT_PICTURES = ("EPS", "WMF", "HDF5", "BUFR", "GRIB", "MPEG")  # Pillow recognises these, but can't decode them itself.
SWAPS_AXES = (5, 6, 7, 8)  # The values of the Orientation tag that turn a picture on its side.


def read_clip(path: Path, choice: Choice) -> Scan:
    choose(path, [{}], choice)
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        if not video.isOpened():
            raise ValueError("it is not a whole video")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        claimed = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        sides = [int(video.get(side)) for side in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH)]
        require_plausible(path, (max(claimed, 1), *sides))
        aspect = [video.get(side) for side in (cv2.CAP_PROP_SAR_DEN, cv2.CAP_PROP_SAR_NUM)]
        aspect = aspect[::-1] if video.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else aspect
        frames = []
        while (frame := video.read()[1]) is not None:
            frames.append(frame)
    finally:
        video.release()
    shortfall = f"only {len(frames)} of its {claimed} frames could be decoded"
    if len(frames) < max(1, MIN_DECODED_FRACTION * claimed):
        raise InputError(f"{path} is truncated: {shortfall}. Export it again.")
    pixels, notices = grey_or_rgb(np.stack(frames)[..., ::-1]), (shortfall,) * (len(frames) < claimed)
    return Scan("clip", pixels, picture_affine(aspect, in_mm=False), notices=notices)


def is_picture(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.format not in NOT_PICTURES
    except UnidentifiedImageError:
        return False


def read_picture(path: Path, choice: Choice) -> Scan:
    """Read any picture that Pillow opens. An animation is a clip."""
    choose(path, [{"page": "0"}], choice)
    with Image.open(path) as image:
        if image.format in NOT_PICTURES:
            raise InputError(f"{path} is {image.format}, not a picture. Save it as PNG.")
        count = getattr(image, "n_frames", 1) if image.format in ANIMATIONS else 1
        require_plausible(path, (count, *image.size))
        # Dots per inch are for printing, so only their ratio is used. More dots along a row make each one taller.
        sides = image.info.get("aspect") or image.info.get("jfif_density") or image.info.get("dpi") or (1, 1)
        if count > 1:
            frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
            return Scan("clip", grey_or_rgb(np.stack(frames)), picture_affine(sides, in_mm=False))
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in SWAPS_AXES
    return Scan("photograph", decode_picture(path), picture_affine(sides[::-1] if is_turned else sides, in_mm=False))


def decode_picture(path: Path, page: int = 0) -> np.ndarray:
    """Decode one page, upright. OpenCV keeps 16-bit colour, and Pillow knows more formats and pixel types."""
    keeps_depth = True
    with suppress(UnidentifiedImageError), Image.open(path) as image:  # Pillow can't open float colour TIFFs.
        keeps_depth = image.format in DECODED_BY_OPENCV
        if image.format in ("JPEG", "MPO"):  # OpenCV fills in a truncated one.
            image.load()
    if keeps_depth:
        data, flags = np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        pages = cv2.imdecodemulti(data, flags, range=(page, page + 1))[1] if page else [cv2.imdecode(data, flags)]
        if len(pages) and pages[0] is not None:
            return grey_or_rgb(pages[0][..., ::-1])
    with Image.open(path) as image:
        if page:
            image.seek(page)
        upright = ImageOps.exif_transpose(image)
    if upright.mode in ("L", "I", "F") or upright.mode.startswith("I;"):
        pixels = np.asarray(upright)
        return pixels.astype(pixels.dtype.newbyteorder("="))
    return grey_or_rgb(np.asarray(upright.convert("RGB")))


def grey_or_rgb(rgb: np.ndarray) -> np.ndarray:
    """Drop the last (RGB) axis if all three channels are equal."""
    return np.ascontiguousarray(rgb[..., 0] if (rgb == rgb[..., :1]).all() else rgb)
