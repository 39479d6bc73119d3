"""Compares one predicted region with its reference. Both are boolean arrays of the same shape."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def connected_components(region: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbers the separate pieces. Voxels that touch at a corner are one piece."""
    return ndimage.label(region, np.ones((3,) * region.ndim))


def dice(shared: float, predicted: float, reference: float) -> float:
    """From counts of voxels. Rightly finding nothing scores 1."""
    return 2 * shared / (predicted + reference) if predicted + reference else 1.0


def compare_regions(
    predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float], tolerance: float, flat: Sequence[int] = ()
) -> dict[str, float]:
    """NaN where a metric needs a reference and it is empty. Regions have no surface across the `flat` axes."""
    diagonal = float(np.linalg.norm(np.multiply(reference.shape, spacing)))
    for box in ndimage.find_objects((predicted | reference).view(np.uint8)):
        predicted, reference = predicted[box], reference[box]
    shared, ours, theirs = (int(each.sum()) for each in (predicted & reference, predicted, reference))
    pieces, count = connected_components(predicted)
    if ours and theirs:
        there, back = _surface_distances(predicted, reference, spacing, flat)
        hd95 = float(max(np.percentile(there, 95), np.percentile(back, 95)))
        surface_dice = float(np.mean(np.concatenate([there, back]) <= tolerance + 1e-6))
    else:  # A miss, or a false alarm, must not drop out of the mean: it is as far off as can be.
        hd95, surface_dice = (diagonal, 0.0) if ours or theirs else (0.0, 1.0)
    return {
        "dice": dice(shared, ours, theirs),
        "sensitivity": shared / theirs if theirs else np.nan,
        "relative_area_difference": abs(ours - theirs) / theirs if theirs else np.nan,
        "hd95": hd95,
        "surface_dice": surface_dice,
        "false_positive_lesions": count - len(set(pieces[reference]) - {0}),
    }


def _surface_distances(
    one: np.ndarray, other: np.ndarray, spacing: Sequence[float], flat: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """From each voxel on one's surface to the nearest on the other's, and back."""
    faces = ndimage.generate_binary_structure(one.ndim, 1)
    faces = faces[tuple(slice(1, 2) if axis in flat else slice(None) for axis in range(one.ndim))]
    ours, theirs = (region & ~ndimage.binary_erosion(region, faces) for region in (one, other))
    to_theirs, to_ours = (ndimage.distance_transform_edt(~surface, spacing) for surface in (theirs, ours))
    return to_theirs[ours], to_ours[theirs]
