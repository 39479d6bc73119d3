"""Hashes and thumbnails that identify a scan by its pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import cv2
import numpy as np
from nibabel.orientations import apply_orientation, io_orientation
from scipy import ndimage

from locum.images.scan import Scan
from locum.images.stats import ImageStats, image_stats
from locum.images.texture import Keypoints

THUMBNAIL_SIDE = 32
PREVIEW_SIDE = 128
PATIENT_TAGS = ("PatientID", "PatientBirthDate", "PatientSex")


@dataclass(frozen=True, eq=False)
class Signature:
    digest: str  # A hash of the pixels that ignores the file's name, format, data type and axis order.
    thumbnail: np.ndarray  # High-pass filtered, as a unit vector. Rescaling or recompression hardly changes it.
    stats: ImageStats
    content: str  # A stricter hash, which also covers the geometry, data type and modality.
    preview: np.ndarray  # In 8 bits and the scan's proportions, with at most `PREVIEW_SIDE` pixels a side.
    patient: tuple[str, ...] = field(repr=False)  # DICOM's `PATIENT_TAGS`, each empty if the scan lacks it.

    @cached_property
    def keypoints(self) -> Keypoints:
        """Find the preview's keypoints when first asked, since only the search for duplicates needs them."""
        return Keypoints.of(self.preview)


def signatures(scans: Mapping[str, Scan]) -> dict[str, Signature]:
    return {column: signature(scan) for column, scan in scans.items()}


def stats_and_digests(found: Mapping[str, Signature]) -> tuple[dict[str, ImageStats], dict[str, str]]:
    """Give the parts of a case's signatures from which its warnings follow, by column."""
    return {name: each.stats for name, each in found.items()}, {name: each.digest for name, each in found.items()}


def pixel_digest(scan: Scan) -> str:
    """Give a signature's `digest` alone, which is all that prediction needs."""
    return _digest(_canonical_pixels(scan))


def _canonical_pixels(scan: Scan) -> np.ndarray:
    if scan.kind == "volume":
        pixels = apply_orientation(scan.array, io_orientation(scan.affine)).T[None]
    else:
        pixels = scan.channels
    return np.ascontiguousarray(pixels, np.float32)


def _digest(pixels: np.ndarray) -> str:
    digest = sha256(str(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.hexdigest()


def signature(scan: Scan) -> Signature:
    pixels = _canonical_pixels(scan)
    grey = pixels.mean(axis=0)
    projection = grey.mean(axis=int(np.argmin(grey.shape)) if scan.kind == "volume" else 0)
    small = cv2.resize(projection, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    detail = (small - ndimage.gaussian_filter(small, 1)).ravel()  # Every head has the same outline; detail differs.
    size = [max(1, round(side * min(1, PREVIEW_SIDE / max(projection.shape)))) for side in projection.shape[::-1]]
    preview = cv2.resize(projection, size, interpolation=cv2.INTER_AREA)
    return Signature(
        digest=_digest(pixels),
        thumbnail=detail / max(float(np.linalg.norm(detail)), 1e-12),
        stats=image_stats(scan),
        content=content_digest(scan),
        preview=np.rint((preview - preview.min()) / max(np.ptp(preview), 1e-30) * 255).astype(np.uint8),
        patient=tuple(scan.tag(tag) for tag in PATIENT_TAGS),
    )


def content_digest(scan: Scan) -> str:
    metadata = (scan.kind, scan.array.shape, scan.array.dtype.str, scan.affine.tolist(), scan.in_mm, scan.modality)
    digest = sha256(repr((*metadata, scan.suv_factor)).encode())
    for array in (scan.array, *([] if scan.sector is None else [scan.sector])):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
