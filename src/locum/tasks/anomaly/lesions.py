"""The table of a scan's lesions."""

import numpy as np
from nibabel.affines import apply_affine

from locum.evidence.segmentation import connected_components
from locum.images.scan import Scan
from locum.tasks.contract import Json
from locum.tasks.masks import volume_ml

COLUMNS = ("lesion", "voxels", "volume_ml", "x", "y", "z", "confidence")


def list_lesions(mask: np.ndarray, score: np.ndarray, target: Scan) -> list[Json]:
    """Most confident first. A centre is in RAS mm in a volume, and is a column and a row in a picture."""
    pieces, count = connected_components(mask)
    piece, places, scores = pieces[mask], np.argwhere(mask), score[mask]
    rows = []
    for inside in (piece == number for number in range(1, count + 1)):
        centre, voxels = places[inside].mean(axis=0), int(inside.sum())
        place = apply_affine(target.affine, centre) if target.kind == "volume" else centre[:0:-1]
        rows.append(
            {"voxels": voxels, "volume_ml": volume_ml(voxels, target)}
            | dict(zip("xyz", place.round(2).tolist(), strict=False))
            | {"confidence": round(float(scores[inside].max()), 4)}
        )
    rows.sort(key=lambda row: row["confidence"] or 0, reverse=True)
    return [{"lesion": number} | row for number, row in enumerate(rows, 1)]
