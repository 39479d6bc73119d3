"""Corrects a patient's movement between two sequences by rigid registration."""

from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from scipy import ndimage

from locum.errors import InputError
from locum.images.geometry import full_region, resample
from locum.images.scan import Scan
from locum.images.signature import content_digest
from locum.preprocessing.plan import Registration

MIN_SIDE = 4  # ITK cannot smooth fewer voxels.
_KNOWN: dict[tuple[str, str, Registration], np.ndarray] = {}  # A study reads a case again for each arm that it scores.


def rigid_correction(moving: Scan, fixed: Scan, plan: Registration) -> np.ndarray:
    """Give the world-to-world matrix that puts `moving` on `fixed`, starting from where their headers put them."""
    if (key := (content_digest(moving), content_digest(fixed), plan)) not in _KNOWN:
        _KNOWN[key] = _register(moving, fixed, plan)
    return _KNOWN[key]


def _register(moving: Scan, fixed: Scan, plan: Registration) -> np.ndarray:
    import SimpleITK

    if moving.kind != "volume" or min(*moving.shape, *fixed.shape) < MIN_SIDE:
        raise InputError(f"only volumes of {MIN_SIDE} slices or more can be registered. Leave out --register.")
    (small, small_mask), (other, other_mask) = (_as_itk(scan, plan.max_side) for scan in (fixed, moving))
    region, pixel = full_region(fixed), min(small.GetSpacing())
    transform = SimpleITK.Euler3DTransform(region.centre.tolist())
    method = SimpleITK.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(plan.bins)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1, plan.samples / small.GetNumberOfPixels()), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    if small_mask is not None:
        method.SetMetricFixedMask(small_mask)
    if other_mask is not None:
        method.SetMetricMovingMask(other_mask)
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(pixel, plan.min_step * pixel, plan.iterations, 0.6, 1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([1, 1])
    method.SetSmoothingSigmasPerLevel([2 * pixel, 0])
    method.SetInitialTransform(transform, inPlace=True)
    method.SetNumberOfWorkUnits(1)  # Threads would sum in a varying order.
    try:
        method.Execute(small, other)
    except RuntimeError as error:
        raise InputError("registration to the first scan failed. Check that both are this case's.") from error

    rotation, shift = np.reshape(transform.GetMatrix(), (3, 3)), np.array(transform.GetTranslation())
    degrees = np.degrees(np.arccos(min(1, (np.trace(rotation) - 1) / 2)))
    if degrees > plan.max_degrees or np.linalg.norm(shift) > plan.max_shift * region.extent.max():
        raise InputError(
            f"registration moved it {np.linalg.norm(shift):.0f} mm and {degrees:.0f}° from the first scan, which is"
            " more than a patient moves. Check that both are this case's."
        )
    return np.linalg.inv(from_matvec(rotation, region.centre + shift - rotation @ region.centre))


def moved(scan: Scan, correction: np.ndarray) -> Scan:
    return replace(scan, affine=correction @ scan.affine)


def _as_itk(scan: Scan, max_side: int) -> tuple[Any, Any]:
    """Give a small copy in a fixed axis order, and a mask that leaves out its blank slices."""
    import SimpleITK

    region = full_region(scan)
    voxel = np.maximum(region.voxel, region.extent.max() / max_side)
    shape = tuple(np.rint(region.extent / voxel).astype(int).clip(MIN_SIDE))
    grid = region.grid(shape)
    [pixels] = resample(scan, grid, shape)
    pixels = np.nan_to_num(pixels, nan=np.nanmin(pixels)).astype(np.float32)
    is_blank = np.ptp(pixels, axis=(1, 2)) == 0
    # Smoothing would carry a blank slice into its neighbours, past the mask, so each takes its nearest one's pixels.
    pixels = pixels[ndimage.distance_transform_edt(is_blank, return_indices=True)[1][0]]
    filled = np.broadcast_to(~is_blank[:, None, None], shape)
    image, mask = (SimpleITK.GetImageFromArray(each.T) for each in (pixels, filled.astype(np.uint8)))
    image.SetSpacing(voxel_sizes(grid).tolist())
    image.SetDirection(region.directions.ravel().tolist())
    image.SetOrigin(grid[:3, 3].tolist())
    mask.CopyInformation(image)
    return image, mask if is_blank.any() else None  # A mask doubles the time.
