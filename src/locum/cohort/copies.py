"""Detection of duplicate images. It hashes the pixels, so that the time grows about linearly with the table."""

from collections.abc import Iterator, Sequence

import numpy as np

from locum.images.signature import Signature

MAX_DISTANCE = 0.03  # One minus the correlation of two thumbnails.
# Aligned scans and phantoms all look alike, so a duplicate must also be far closer than the other neighbours.
MAX_NEIGHBOUR_RATIO = 0.2
NEIGHBOURS = 5
# Locality-sensitive hashing: scans are sorted by each hash, and compared with `WINDOW` scans on either side.
HASHES, BITS, WINDOW = 24, 24, 8


def same_images(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of scans that are identical, or nearly so after rescaling, resampling or recompression."""
    first_index: dict[str, int] = {}
    for index, signature in enumerate(signatures):
        if first_index.setdefault(signature.digest, index) != index:
            yield first_index[signature.digest], index
    distinct = list(first_index.values())
    if len(distinct) > NEIGHBOURS:
        for one, other in _near_duplicates(np.array([signatures[index].thumbnail for index in distinct])):
            yield distinct[one], distinct[other]


def _near_duplicates(thumbnails: np.ndarray) -> set[tuple[int, int]]:
    hyperplanes = np.random.default_rng(0).standard_normal((HASHES, thumbnails.shape[1], BITS), np.float32)
    hashes = ((thumbnails - thumbnails.mean(axis=0)) @ hyperplanes > 0) @ (1 << np.arange(BITS))
    orders = np.argsort(hashes, axis=1, kind="stable")
    ranks = np.argsort(orders, axis=1)
    pairs = set()
    for scan, thumbnail in enumerate(thumbnails):
        nearby = (ranks[:, scan, None] + np.arange(-WINDOW, WINDOW + 1)).clip(0, len(thumbnails) - 1)
        others = np.setdiff1d(np.take_along_axis(orders, nearby, axis=1), scan)
        distance = 1 - thumbnails[others] @ thumbnail
        limit = min(MAX_DISTANCE, MAX_NEIGHBOUR_RATIO * np.sort(distance)[NEIGHBOURS - 1] - 1e-6)
        pairs |= {(min(scan, other), max(scan, other)) for other in others[distance < limit].tolist()}
    return pairs
