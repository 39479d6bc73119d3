"""Reading of video clips and photographs, in their display orientation and at their full bit depth."""

from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from locum.errors import InputError
from locum.images.choices import Choice, choose
from locum.images.limits import require_plausible
from locum.images.scan import Scan

MIN_DECODED_FRACTION = 0.9  # A clip trimmed in an editor has slightly fewer frames than its header says.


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
        frames = []
        while (frame := video.read()[1]) is not None:
            frames.append(frame)
    finally:
        video.release()
    shortfall = f"only {len(frames)} of its {claimed} frames could be decoded"
    if len(frames) < max(1, MIN_DECODED_FRACTION * claimed):
        raise InputError(f"{path} is truncated: {shortfall}. Export it again.")
    return Scan("clip", grey_or_rgb(np.stack(frames)[..., ::-1]), notices=(shortfall,) * (len(frames) < claimed))


def read_photograph(path: Path, choice: Choice) -> Scan:
    """Read a 2D image. Pillow checks the header and finds truncated JPEGs; OpenCV decodes, keeping 16-bit colour."""
    data = np.fromfile(path, np.uint8)
    pages = cv2.imcount(str(path)) if path.suffix.lower() in (".tif", ".tiff") else 1
    page = choose(path, [{"page": str(number)} for number in range(max(pages, 1))], choice)
    with suppress(UnidentifiedImageError), Image.open(path) as image:  # Pillow can't open float colour TIFFs.
        require_plausible(path, image.size)
        if image.format == "JPEG":
            image.load()
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    pixels = cv2.imdecodemulti(data, flags, range=(page, page + 1))[1][0] if page else cv2.imdecode(data, flags)
    if pixels is None:
        raise ValueError("it is not a whole image")
    return Scan("photograph", grey_or_rgb(pixels[..., ::-1]))


def grey_or_rgb(rgb: np.ndarray) -> np.ndarray:
    """Drop the last (RGB) axis if all three channels are equal."""
    return np.ascontiguousarray(rgb[..., 0] if (rgb == rgb[..., :1]).all() else rgb)
