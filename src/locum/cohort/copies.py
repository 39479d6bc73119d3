"""Finds scans that show the same image, by hashes of their pixels, so that the time grows with the table."""

from collections.abc import Iterator, Sequence

import numpy as np

from locum.images.signature import Signature

NEAR_COPY_DISTANCE = 0.03  # One minus the correlation of two sketches.
# Aligned scans and phantoms all look alike, so a copy must also be far nearer than the scan's other neighbours.
NEAR_COPY_RATIO = 0.2
NEIGHBOURS = 5
# Scans are sorted by each of several hashes that keep like ones together, and compared with the next few.
HASHES, BITS, WINDOW = 24, 24, 8


def same_images(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Pairs whose pixels are equal, or nearly so, as after rescaling, resampling or compressing again."""
    firsts: dict[str, int] = {}
    for index, signature in enumerate(signatures):
        if firsts.setdefault(signature.digest, index) != index:
            yield firsts[signature.digest], index
    distinct = list(firsts.values())
    if len(distinct) > NEIGHBOURS:
        for one, other in _near_copies(np.array([signatures[index].sketch for index in distinct])):
            yield distinct[one], distinct[other]


def _near_copies(sketches: np.ndarray) -> set[tuple[int, int]]:
    planes = np.random.default_rng(0).standard_normal((HASHES, sketches.shape[1], BITS), np.float32)
    hashes = ((sketches - sketches.mean(axis=0)) @ planes > 0) @ (1 << np.arange(BITS))
    orders = np.argsort(hashes, axis=1, kind="stable")
    places = np.argsort(orders, axis=1)
    pairs = set()
    for scan, sketch in enumerate(sketches):
        nearby = (places[:, scan, None] + np.arange(-WINDOW, WINDOW + 1)).clip(0, len(sketches) - 1)
        others = np.setdiff1d(np.take_along_axis(orders, nearby, axis=1), scan)
        distance = 1 - sketches[others] @ sketch
        limit = min(NEAR_COPY_DISTANCE, NEAR_COPY_RATIO * np.sort(distance)[NEIGHBOURS - 1] - 1e-6)
        pairs |= {(min(scan, other), max(scan, other)) for other in others[distance < limit].tolist()}
    return pairs
