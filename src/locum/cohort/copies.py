"""Detection of duplicate images. Each scan is compared with a few others, so the time grows about linearly."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from locum.images.signature import Signature
from locum.images.texture import MIN_SIDE, compare

MAX_DISTANCE = 0.03  # One minus the correlation of two thumbnails.
# Aligned scans and phantoms all look alike, so a duplicate must also be far closer than the other neighbours.
MAX_NEIGHBOUR_RATIO = 0.2
NEIGHBOURS = 5
# Locality-sensitive hashing: scans are sorted by each hash, and compared with `WINDOW` scans on either side.
HASHES, BITS, WINDOW = 24, 24, 8
CANDIDATES = 4  # The scans that each is aligned with: those that share most of its keypoints.
DESCRIPTOR_COMPONENTS = 32
MIN_CORRELATION = 0.6  # Of the texture. Different patients' aligned scans reach 0.5.
MAX_SHARE = 0.3  # A texture that more of the scans have is a phantom's or a scanner's, and not a patient's.

Pairs = set[tuple[int, int]]


def same_images(signatures: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of scans that are identical, or were rescaled, resampled, recompressed or cropped."""
    first_index: dict[str, int] = {}
    for index, signature in enumerate(signatures):
        if first_index.setdefault(signature.digest, index) != index:
            yield first_index[signature.digest], index
    distinct = list(first_index.values())
    if len(scans := [signatures[index] for index in distinct]) > 1:
        for one, other in sorted(_near_duplicates(scans) | _cropped_duplicates(scans)):
            yield distinct[one], distinct[other]


def _near_duplicates(scans: Sequence[Signature]) -> Pairs:
    """Find the copies that show the whole image, by their thumbnails."""
    thumbnails = np.array([scan.thumbnail for scan in scans])
    hyperplanes = np.random.default_rng(0).standard_normal((HASHES, thumbnails.shape[1], BITS), np.float32)
    hashes = ((thumbnails - thumbnails.mean(axis=0)) @ hyperplanes > 0) @ (1 << np.arange(BITS))
    orders = np.argsort(hashes, axis=1, kind="stable")
    ranks = np.argsort(orders, axis=1)
    pairs, crowded = Pairs(), dict[tuple[int, int], int]()
    for scan, thumbnail in enumerate(thumbnails):
        nearby = (ranks[:, scan, None] + np.arange(-WINDOW, WINDOW + 1)).clip(0, len(thumbnails) - 1)
        others = np.setdiff1d(np.take_along_axis(orders, nearby, axis=1), scan)
        distance = 1 - thumbnails[others] @ thumbnail
        others, distance = others[np.argsort(distance, kind="stable")], np.sort(distance)
        if len(others) >= NEIGHBOURS:
            limit = min(MAX_DISTANCE, MAX_NEIGHBOUR_RATIO * distance[NEIGHBOURS - 1] - 1e-6)
            pairs |= _pairs(scan, others[distance < limit].tolist())
        # Among many copies the nearest neighbours are all copies, and the gap comes later.
        gaps = np.flatnonzero(distance < MAX_NEIGHBOUR_RATIO * np.append(distance[1:], 1))
        if len(gaps):
            group = others[: gaps[-1] + 1].tolist()
            # Its first and last member tie the group together.
            crowded |= dict.fromkeys(_pairs(scan, [*group[:2], min(group), max(group)]), len(group) + 1)
    for one, other in crowded.keys() - pairs:
        if _is_recompressed(scans[one], scans[other], crowded[one, other] / len(scans)):
            pairs.add((one, other))
    return pairs


def _is_recompressed(one: Signature, other: Signature, share: float) -> bool:
    """Tell two copies from two phantoms of one class, in a tight group that holds this share of all scans."""
    correlation, differs_locally = compare(one.preview, other.preview)
    # A drawing has no texture but that of its compression. A volume may seem one, as its projection hides its noise.
    may_be_drawing = one.stats.kind == "photograph" and min(one.preview.shape) >= MIN_SIDE and share <= MAX_SHARE
    if may_be_drawing and 1 - one.thumbnail @ other.thumbnail < MAX_DISTANCE:
        return not differs_locally and (math.isnan(correlation) or correlation > MIN_CORRELATION / 2)
    return not differs_locally and correlation > MIN_CORRELATION


def _cropped_duplicates(scans: Sequence[Signature]) -> Pairs:
    """Find the copies that have the same texture once they are aligned, whatever was cut off or drawn on them."""
    pairs, groups = Pairs(), DisjointSet(range(len(scans)))
    for one, other in _sharing_keypoints(scans):
        transform = scans[one].keypoints.transform_to(scans[other].keypoints)
        if transform is None:
            continue
        if compare(scans[one].preview, scans[other].preview, transform).correlation > MIN_CORRELATION:
            pairs.add((one, other))
            groups.merge(one, other)
    return {pair for pair in pairs if groups.subset_size(pair[0]) <= max(3, MAX_SHARE * len(scans))}


def _sharing_keypoints(scans: Sequence[Signature]) -> Pairs:
    """Pair each scan with those that hold the nearest neighbours of most of its keypoints."""
    descriptors = [scan.keypoints.descriptors for scan in scans]
    counts = list(map(len, descriptors))
    if sum(counts) <= DESCRIPTOR_COMPONENTS:
        return set()
    sample = np.unpackbits(np.concatenate(descriptors)[:: sum(counts) // 10_000 + 1], axis=1).astype(np.float32)
    axes = np.linalg.eigh(np.cov(sample.T))[1][:, -DESCRIPTOR_COMPONENTS:].astype(np.float32)
    points = np.concatenate([np.unpackbits(each, axis=1) @ axes for each in descriptors])
    cv2.setRNGSeed(0)  # FLANN's k-d trees are random.
    nearest, _ = cv2.flann.Index(points, {"algorithm": 1, "trees": 2}).knnSearch(points, 4, params={"checks": 16})
    owners, pairs = np.repeat(np.arange(len(scans)), counts), Pairs()
    for scan, found in enumerate(np.split(owners[np.asarray(nearest, int)], np.cumsum(counts)[:-1])):
        pairs |= _pairs(scan, [other for other, _ in Counter(found[found != scan].tolist()).most_common(CANDIDATES)])
    return pairs


def _pairs(scan: int, others: Sequence[int]) -> Pairs:
    return {(min(scan, other), max(scan, other)) for other in others}
