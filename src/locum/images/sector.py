"""Finds an ultrasound sector, so that what is burned in around it can be removed: names, and often the diagnosis."""

from dataclasses import replace

import cv2
import numpy as np

from locum.images.scan import Scan

WORKING_SIDE = 256
FRAMES_LOOKED_AT = 16
# Shares of the range:
ABOVE_BACKGROUND = (0.02, 0)  # Clear of compression noise or, for a sector with few echoes, at all.
DARK = 0.05
MARK = 0.2

TALLEST_TEXT = 0.06  # Of the longer side. Anything thinner is writing, a scale or a trace.
LARGE_PIECE = 0.25  # Of the largest, as in a view of two panes.
LEAST_AREA = 0.1  # Of the frame. With less, this is some other kind of picture.
PLAIN_SURROUND = 0.4  # The share of the surround that must be bare background.
FILLS_FRAME = 0.85  # Of each side.


def find_sector(scan: Scan) -> np.ndarray | None:
    """The convex outline of the speckled picture, as rows × columns. None unless one stands on a plain, dark ground."""
    if scan.kind == "volume" or scan.modality not in ("", "US"):
        return None
    frames = scan.channels[:, :: -(-scan.shape[0] // FRAMES_LOOKED_AT)].max(axis=0)
    shrink = min(1, WORKING_SIDE / max(scan.shape[1:]))
    greys = (  # The brightest of all frames fills in dark places, but one flash or title card would spoil it.
        cv2.resize(grey.astype(np.float32), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_NEAREST)
        for grey in (frames.max(axis=0), frames[0])
    )
    levels = ((grey - np.percentile(grey, 5)) / max(np.ptp(grey), 1e-12) for grey in greys)
    outlines = (_outline(level, level > least) for level in levels for least in ABOVE_BACKGROUND)
    outline = next((each for each in outlines if each is not None), None)
    return None if outline is None else cv2.resize(outline, scan.shape[:0:-1], interpolation=cv2.INTER_NEAREST) > 0


def _outline(level: np.ndarray, lit: np.ndarray) -> np.ndarray | None:
    is_banner = (cv2.morphologyEx(level, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0) & (level > DARK)
    # Writing has bare ground between its strokes, so little of it survives; the gaps in speckle are single pixels.
    body = cv2.medianBlur((lit & ~is_banner).astype(np.uint8), 3)
    reach = max(1, round(TALLEST_TEXT * max(level.shape) / 2))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * reach + 1,) * 2)
    count, pieces, sizes, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(body, cv2.MORPH_OPEN, disc))
    if count < 2:
        return None
    areas = sizes[1:, cv2.CC_STAT_AREA]
    kept = np.isin(pieces, 1 + np.flatnonzero(areas >= LARGE_PIECE * areas.max())).astype(np.uint8)
    for _ in range(reach):  # Gives back the corners that the opening took, but reaches no separate text.
        kept = cv2.dilate(kept, np.ones((3, 3), np.uint8)) & body
    outline = cv2.fillConvexPoly(np.zeros_like(kept), cv2.convexHull(cv2.findNonZero(kept)), (1,))
    outline = cv2.dilate(outline, np.ones((3, 3), np.uint8))
    if outline.mean() < LEAST_AREA or outline.all() or (~lit)[outline == 0].mean() < PLAIN_SURROUND:
        return None
    return outline


def without_surround(scan: Scan) -> Scan:
    """Blanks all outside the sector, and notes the sector if there is room to crop. A clean picture is left alone."""
    sector = find_sector(scan)
    if sector is None:
        return scan
    low, high = scan.array.min(), scan.array.max()
    fills = min(sector.any(axis=0).mean(), sector.any(axis=1).mean()) >= FILLS_FRAME
    if fills and scan.channels[:, :, ~sector].max(initial=low) <= low + MARK * (float(high) - float(low)):
        return scan
    pixels = np.where(sector[..., None] if len(scan.channels) == 3 else sector, scan.array, low)
    return replace(scan, array=pixels, sector=None if fills else sector)
