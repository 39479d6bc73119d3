"""Finds an ultrasound sector, so that the text around it can be blanked. It holds names, and often the diagnosis."""

from dataclasses import replace

import cv2
import numpy as np

from locum.images.scan import Scan
from locum.preprocessing.plan import Sector

MIN_STRAIGHTNESS = 0.995  # The correlation of width with depth. An ellipse has 0.98.
MIN_SPECKLE = 0.06  # Relative to the mean brightness.


def find_sector(scan: Scan, plan: Sector) -> np.ndarray | None:
    """Give the convex hull of the speckled picture as rows × columns, or None if it has no plain, dark surround."""
    if scan.kind == "volume" or scan.modality not in plan.headers:
        return None
    frames = scan.channels[:, :: -(-scan.shape[0] // plan.frames)].max(axis=0)
    shrink = min(1, plan.working_side / max(scan.shape[1:]))
    greys = (  # The brightest of all frames fills in dark places, but one flash or title card would spoil it.
        cv2.resize(grey.astype(np.float32), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_NEAREST)
        for grey in (frames.max(axis=0), frames[0])
    )
    levels = ((grey - np.percentile(grey, 5)) / max(np.ptp(grey), 1e-12) for grey in greys)
    hulls = (_hull(level, level > faintest, plan) for level in levels for faintest in plan.echo_levels)
    hull = next((each for each in hulls if each is not None), None)
    return None if hull is None else cv2.resize(hull, scan.shape[:0:-1], interpolation=cv2.INTER_NEAREST) > 0


def _hull(level: np.ndarray, has_echo: np.ndarray, plan: Sector) -> np.ndarray | None:
    is_flat = cv2.morphologyEx(level, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    # Text has background between its strokes, so little of it survives a median. Gaps in speckle are single pixels.
    body = cv2.medianBlur((has_echo & ~(is_flat & (level > plan.banner_level))).astype(np.uint8), 3)
    radius = max(1, round(plan.max_text_height * max(level.shape) / 2))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    count, components, sizes, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(body, cv2.MORPH_OPEN, disc))
    if count < 2:
        return None
    areas = sizes[1:, cv2.CC_STAT_AREA]
    kept = np.isin(components, 1 + np.flatnonzero(areas >= plan.min_pane * areas.max())).astype(np.uint8)
    for _ in range(radius):  # This restores the corners that the opening removed, but reaches no separate text.
        kept = cv2.dilate(kept, np.ones((3, 3), np.uint8)) & body
    hull = cv2.fillConvexPoly(np.zeros_like(kept), cv2.convexHull(cv2.findNonZero(kept)), (1,))
    hull = cv2.dilate(hull, np.ones((3, 3), np.uint8))
    if hull.mean() < plan.min_area or hull.all() or (~has_echo)[hull == 0].mean() < plan.min_background:
        return None
    return hull


def is_speckled_fan(scan: Scan, plan: Sector) -> bool:
    """Say whether a picture has the two marks of ultrasound: straight sides that widen downwards, and speckle."""
    if (sector := find_sector(scan, plan)) is None:
        return False
    widths = np.trim_zeros(sector.sum(axis=1))
    widest = int(np.argmax(widths >= 0.97 * widths.max()))
    sides = widths[widest // 5 : widest]  # A convex probe's top is curved.
    if widest < len(widths) / 3 or len(sides) < 8 or sides[0] > 0.8 * widths.max():
        return False
    grey = scan.channels[:, 0].mean(axis=0, dtype=np.float32)
    grain = np.abs(grey - cv2.GaussianBlur(grey, (0, 0), max(grey.shape) / 64))[sector].mean()
    is_straight = np.corrcoef(sides, np.arange(len(sides)))[0, 1] > MIN_STRAIGHTNESS
    return bool(is_straight and grain > MIN_SPECKLE * (grey[sector].mean() - grey.min()))


def blank_surround(scan: Scan, sector: np.ndarray | None, plan: Sector) -> Scan:
    """Blank everything outside the sector, and record it if there is room to crop. A clean picture is left alone."""
    if sector is None:
        return scan
    low, high = scan.array.min(), scan.array.max()
    fills = min(sector.any(axis=0).mean(), sector.any(axis=1).mean()) >= plan.full_frame
    if fills and scan.channels[:, :, ~sector].max(initial=low) <= low + plan.text_level * (float(high) - float(low)):
        return scan
    pixels = np.where(sector[..., None] if len(scan.channels) == 3 else sector, scan.array, low)
    return replace(scan, array=pixels, sector=None if fills else sector)


def without_surround(scan: Scan, plan: Sector) -> Scan:
    """Find the sector and blank its surround, if the plan says so."""
    return blank_surround(scan, find_sector(scan, plan), plan) if plan.enabled else scan
