"""Segmentation metrics. The prediction and the reference are boolean arrays of the same shape."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage


def connected_components(region: np.ndarray) -> tuple[np.ndarray, int]:
    """Label the connected components, and count them. Voxels that touch at a corner are connected."""
    return ndimage.label(region, np.ones((3,) * region.ndim))


def dice(shared: float, predicted: float, reference: float) -> float:
    """Return the Dice score from voxel counts. It is 1 if the prediction and the reference are both empty."""
    return 2 * shared / (predicted + reference) if predicted + reference else 1.0


def compare_regions(
    predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float], tolerance: float, flat: Sequence[int] = ()
) -> dict[str, float]:
    """Return the overlap, surface distance and false-positive metrics of one structure.

    `spacing` is the voxel spacing, and `tolerance` is the surface Dice's, in the same units. No surface is counted
    across the `flat` axes. Metrics that divide by the reference's size are NaN if it is empty.
    """
    diagonal = float(np.linalg.norm(np.multiply(reference.shape, spacing)))
    for box in ndimage.find_objects((predicted | reference).view(np.uint8)):
        predicted, reference = predicted[box], reference[box]
    n_shared, n_predicted, n_reference = (int(each.sum()) for each in (predicted & reference, predicted, reference))
    components, count = connected_components(predicted)
    if n_predicted and n_reference:
        forward, backward = _surface_distances(predicted, reference, spacing, flat)
        hd95 = float(max(np.percentile(forward, 95), np.percentile(backward, 95)))
        surface_dice = float(np.mean(np.concatenate([forward, backward]) <= tolerance + 1e-6))
    else:  # A missed or spurious structure gets the worst possible distance, so that it stays in the mean.
        hd95, surface_dice = (diagonal, 0.0) if n_predicted or n_reference else (0.0, 1.0)
    return {
        "dice": dice(n_shared, n_predicted, n_reference),
        "sensitivity": n_shared / n_reference if n_reference else np.nan,
        "relative_area_difference": abs(n_predicted - n_reference) / n_reference if n_reference else np.nan,
        "hd95": hd95,
        "surface_dice": surface_dice,
        "false_positive_lesions": count - len(set(components[reference]) - {0}),
    }


def _surface_distances(
    one: np.ndarray, other: np.ndarray, spacing: Sequence[float], flat: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance from each surface voxel of `one` to the surface of `other`, and the reverse."""
    faces = ndimage.generate_binary_structure(one.ndim, 1)
    faces = faces[tuple(slice(1, 2) if axis in flat else slice(None) for axis in range(one.ndim))]
    one_edge, other_edge = (region & ~ndimage.binary_erosion(region, faces) for region in (one, other))
    to_other, to_one = (ndimage.distance_transform_edt(~edge, spacing) for edge in (other_edge, one_edge))
    return to_other[one_edge], to_one[other_edge]
