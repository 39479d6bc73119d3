"""Decides where a mask's voxels lie on its scan, and refuses the mask if that is in doubt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes

from locum.errors import InputError
from locum.images.geometry import contains, overlap
from locum.images.scan import LPS_TO_RAS, Scan
from locum.images.structures import Crop, Mask

Witnesses = Callable[[], Iterable[Scan]]  # Reads more scans of the case, which is only worth it for a doubtful mask.

SAME_VOXEL = 0.501  # In voxels. Within this, the nearest voxel is the same one.
ON_LATTICE = 0.05  # In voxels. Headers round their numbers.
NOTED_OUTSIDE, MAX_OUTSIDE = 0.01, 0.2  # The share of a mask that lies outside its scan.
SAMPLED_VOXELS = 20_000
REMEDY = "Check that it is this case's, and that it was saved with the scan's position and orientation."
OTHER_SCAN = "If it was drawn on another scan of this case, put that scan in the same row (in Python, `drawn_on`)."


def place(mask: Mask, scan: Scan, others: Sequence[Scan] = (), witnesses: Witnesses = tuple) -> Mask:
    """Give the mask with the affine that puts it on `scan`, and a notice for anything that was assumed.

    Args:
        mask: A mask where its header puts it.
        scan: The scan that it must fit.
        others: The case's other scans. The mask may have been drawn on one of them.
        witnesses: Gives further scans of the case. They can only confirm that the mask's header is right.
    """
    if scan.kind != "volume":
        require_picture_size(mask.shape[1:] if mask.kind == "photograph" else (), scan)
        return replace(mask, affine=scan.affine, in_mm=scan.in_mm)
    if mask.kind != "volume":
        raise InputError("a volume's mask must be a volume too.")
    volumes = [scan, *(other for other in others if other.kind == "volume")]
    if mask.has_position and any(_same_box(mask, each) for each in volumes):
        return _checked_for_overlap(mask, scan, lambda: True)
    for each in volumes:
        for affine, notice in _corrections(mask, each):
            notices = (*mask.notices, *filter(None, [notice]))
            corrected = replace(mask, affine=affine, in_mm=each.in_mm, has_position=each.has_position, notices=notices)
            return _checked_for_overlap(corrected, scan, lambda: True)

    def is_confirmed() -> bool:
        """Say whether another scan of the case has the mask's grid, or a grid that the mask was cropped from."""
        found = chain(volumes[1:], witnesses()) if mask.has_position and scan.has_position else ()
        return any(each.has_position and (_same_box(mask, each) or _is_crop(mask, each)) for each in found)

    if (doubt := _doubt(mask, scan)) and not is_confirmed():
        if not _is_only_shifted(mask, scan):
            raise InputError(doubt)
        notice = (
            f"it has the scan's size and voxels but lies {_distance(mask, scan)} from its grid, so it was laid on"
            " the scan voxel by voxel; if it was drawn on another scan, put that in the same row"
        )
        return replace(mask, affine=scan.affine, notices=(*mask.notices, notice))
    if not doubt and mask.array.any() and (oddity := _oddity(mask, scan)) and not is_confirmed():
        mask = replace(mask, notices=(*mask.notices, oddity))
    return _checked_for_overlap(mask, scan, lambda: bool(doubt) or _is_crop(scan, mask) or is_confirmed())


def require_picture_size(size: Sequence[int], scan: Scan) -> None:
    if tuple(size) != scan.shape[1:]:
        raise InputError(f"the mask must be a picture of the scan's size, {scan.shape[2]} × {scan.shape[1]} pixels.")


def shares_lattice(mask: Scan, affine: np.ndarray) -> bool:
    """Say whether a mask's voxels are voxels of the grid `affine`, as after cropping, padding or reorienting."""
    to_index = np.linalg.solve(affine, mask.affine)
    whole = to_index.round()
    error = apply_affine(to_index, _corners(mask)) - apply_affine(whole, _corners(mask))
    return bool(np.abs(whole[:3, :3]).sum() == 3 and np.abs(error).max() < ON_LATTICE)


def outside_notices(shares: Mapping[str, float]) -> tuple[str, ...]:
    """Describe the structures that reach past the scan, given the share of each that does."""
    named = {f"'{name}'" if name else "it": share for name, share in shares.items()}
    listed = [f"{share:.0%} of {name}" for name, share in named.items() if share >= NOTED_OUTSIDE]
    more = f" and parts of {len(listed) - 5} more" if len(listed) > 5 else ""
    return (f"{', '.join(listed[:5])}{more} lies outside the scan, and is left out",) * bool(listed)


def outside_problem(share: float) -> str:
    extent = "" if share > 0.995 else f" ({share:.0%} of it)"
    return f"the mask lies outside the scan in world space{extent}. {REMEDY}"


def _corrections(mask: Mask, scan: Scan) -> Iterator[tuple[np.ndarray, str]]:
    """Yield the right affine, with a notice, if the mask's header is wrong in a way whose cause is known."""
    placed = "so it was laid on the scan voxel by voxel"
    if mask.shape == scan.shape:
        to_index = np.linalg.solve(scan.affine, mask.affine)
        if not scan.has_position:
            is_alike = not mask.has_position and np.allclose(mask.affine, scan.affine)
            yield scan.affine, "" if is_alike else f"its scan's file states no position, {placed}"
        if not mask.has_position or _is_at_origin(mask):
            yield scan.affine, f"its file states no position, {placed}"
        starts_alike = np.abs(to_index[:3, 3]).max() < SAME_VOXEL and np.abs(np.diag(to_index) - 1).max() < 0.25
        if starts_alike and _is_sheared(scan) and not _is_sheared(mask):
            yield scan.affine, f"it was saved without the tilt of its scan's slices, {placed}"
    if not mask.has_position or (mask.shape != scan.shape and shares_lattice(mask, scan.affine) and scan.has_position):
        return
    # ITK, and so 3D Slicer and ITK-SNAP, put some scans elsewhere than Locum does, and save their masks there.
    if not scan.has_position:
        seen, cause = itk_default_affine(scan), "its scan's file states no position"
    elif scan.header is not None and "qform_code" in scan.header and scan.header["qform_code"]:
        seen, cause = scan.header.get_qform(), "it follows its scan's qform, and not the sform"
    else:
        return
    if _is_crop(mask, replace(scan, affine=seen)):
        yield scan.affine @ np.linalg.solve(seen, mask.affine).round(), f"{cause}, {placed}"


def itk_default_affine(scan: Scan) -> np.ndarray:
    """Give the affine that ITK assumes for a file that states no position."""
    return LPS_TO_RAS @ np.diag([*voxel_sizes(scan.affine), 1])


def _doubt(mask: Mask, scan: Scan) -> str | None:
    """Say why the header of a mask on another grid than its scan's cannot be trusted, if it cannot."""
    sizes = f"its size ({' × '.join(map(str, mask.shape))}) is not the scan's ({' × '.join(map(str, scan.shape))})"
    has_unit_voxels, is_crop = np.allclose(voxel_sizes(mask.affine), 1), _is_crop(mask, scan)
    if not scan.has_position and not (mask.has_position and is_crop):
        return f"the scan's file states no position, so the mask cannot be placed: {sizes}. Save it on the scan's grid."
    is_identity = has_unit_voxels and _is_at_origin(mask) and not (is_crop and _is_at_origin(scan))
    if not mask.has_position or (is_identity and not _same_box(mask, scan, tolerance=1.5, any_voxels=True)):
        return f"the mask's file states no position, and {sizes}, so it cannot be placed. Save it on the scan's grid."
    same_voxels = np.allclose(np.sort(voxel_sizes(mask.affine)), np.sort(voxel_sizes(scan.affine)), rtol=0.01)
    is_suspect = same_voxels or has_unit_voxels or np.allclose(voxel_sizes(scan.affine), 1)  # 1 mm is a placeholder.
    if sorted(mask.shape) != sorted(scan.shape) or not is_suspect or not mask.array.any():
        return None
    if _outside(mask, scan)[0] > 0.995:
        return outside_problem(1)
    if mask.shape != scan.shape:
        return f"the mask's axes seem to be in another order than its header says: {sizes}. {REMEDY} {OTHER_SCAN}"
    return (
        f"the mask has the scan's size, but its header puts it up to {_distance(mask, scan)} away, so one of the"
        f" two headers is probably wrong. {REMEDY} {OTHER_SCAN}"
    )


def _is_only_shifted(mask: Mask, scan: Scan) -> bool:
    """Say whether a mask differs from its scan's grid in its origin alone, and still lies near the scan."""
    unshifted = replace(mask, affine=from_matvec(mask.affine[:3, :3], scan.affine[:3, 3]))
    is_alike = mask.shape == scan.shape and np.allclose(mask.affine[:3, :3], scan.affine[:3, :3], atol=1e-2)
    return is_alike and _same_box(unshifted, scan) and _outside(mask, scan)[0] < 1


def _distance(mask: Mask, scan: Scan) -> str:
    mm = np.linalg.norm(apply_affine(mask.affine - scan.affine, _corners(mask)), axis=1).max()
    return f"{mm:.0f} mm" if mm >= 10 else f"{mm:.2g} mm"


def _oddity(mask: Mask, scan: Scan) -> str | None:
    """Give a notice for a header that is unusual, but may well be right."""
    if mask.shape == scan.shape:
        return "it has the scan's size but another voxel size, and was placed by its own header"
    if _is_at_origin(mask) and not _is_at_origin(scan):
        return "its origin is exactly 0, as if its position had been lost, and it was placed by that"
    return None


def _checked_for_overlap(mask: Mask, scan: Scan, is_trusted: Callable[[], bool]) -> Mask:
    """Note what lies outside the scan. Much may only do so if something else shows that the mask's header is right."""
    if _same_box(mask, scan) or _is_crop(mask, scan):
        return mask
    share, by_structure = _outside(mask, scan)
    if not by_structure and overlap(mask, scan) < 0.5 and not is_trusted():
        raise InputError(outside_problem(1))
    if share == 1 or (share > MAX_OUTSIDE and not is_trusted()):
        raise InputError(outside_problem(share) + f" {OTHER_SCAN}" * (share < 1))
    return replace(mask, notices=(*mask.notices, *outside_notices(by_structure)))


def _outside(mask: Mask, scan: Scan) -> tuple[float, dict[str, float]]:
    """Estimate the share of the mask that lies outside the scan, and that of each structure that is not empty."""
    shares, sizes = {}, []
    for name, crop in [("", Crop.of(mask.array))] if mask.names is None else mask.crops():
        if size := np.count_nonzero(inside := crop.inside):
            step = max(1, int((size / SAMPLED_VOXELS) ** (1 / 3)))
            points = np.argwhere(inside[::step, ::step, ::step]) * step
            points = (points if len(points) else np.argwhere(inside)) + crop.corner
            shares[name] = 1 - float(contains(scan, apply_affine(mask.affine, points)).mean())
            sizes.append(size)
    return float(np.average(list(shares.values()), weights=sizes)) if sizes else 0.0, shares


def _corners(scan: Scan) -> np.ndarray:
    return np.array(list(product(*((0, side - 1) for side in scan.shape))), float)


def _same_box(mask: Scan, scan: Scan, tolerance: float = SAME_VOXEL, *, any_voxels: bool = False) -> bool:
    """Say whether two volumes have the same voxels, in whatever order of axes, or just cover the same space."""
    if not any_voxels and sorted(mask.shape) != sorted(scan.shape):
        return False
    corners = apply_affine(np.linalg.solve(scan.affine, mask.affine), _corners(mask))
    distances = np.abs(corners[:, None] - _corners(scan)).max(axis=2)
    return bool(max(distances.min(axis=0).max(), distances.min(axis=1).max()) <= tolerance)


def _is_crop(part: Scan, whole: Scan) -> bool:
    return shares_lattice(part, whole.affine) and bool(contains(whole, apply_affine(part.affine, _corners(part))).all())


def _is_at_origin(scan: Scan) -> bool:
    """Say whether the affine is what a program writes when it is given none, or only a voxel size."""
    return bool(np.allclose(scan.affine, np.diag(np.diag(scan.affine)), atol=1e-6))


def _is_sheared(scan: Scan) -> bool:
    directions = scan.affine[:3, :3] / voxel_sizes(scan.affine)
    return not np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)
