"""Draws training patches from healthy slices."""

from collections.abc import Mapping

import numpy as np

from locum.cohort.cache import Cache
from locum.cohort.patients import Case
from locum.images.geometry import crop_or_pad
from locum.images.patches import with_margin


class HealthyPatches:
    """`areas` has, for each slice of each case, the pixels of its region if it is healthy, and otherwise 0."""

    def __init__(self, scans: Cache, regions: Cache, areas: Mapping[Case, np.ndarray], side: int, context: int) -> None:
        self._scans, self._regions, self._areas, self._context = scans, regions, areas, context
        self.side, self._cut = side, with_margin(side)
        self._slices = [(case, index) for case, area in areas.items() for index in np.flatnonzero(area)]
        # By area, since an organ's small ends are healthy far more often than its middle, and would crowd it out.
        chance = np.array([areas[case][index] / len(areas[case]) for case, index in self._slices])
        self._chance = chance / chance.sum()

    def draw(self, random: np.random.Generator, batch: int) -> dict[str, np.ndarray]:
        scans, regions = [], []
        for number in random.choice(len(self._slices), batch, p=self._chance):
            case, index = self._slices[number]
            region, area = self._regions[case][index : index + 1], self._areas[case]
            near = (index + np.arange(-self._context, self._context + 1)).clip(0, len(area) - 1)
            near = np.where(area[near] > 0, near, index)  # A neighbour with a lesion is not shown either.
            spare = np.array(region.shape[1:]) - self.side
            corner = np.where(spare < 0, spare // 2, random.integers(spare.clip(0) + 1)) - (self._cut - self.side) // 2
            corner, shape = np.array([0, *corner]), np.array([1, self._cut, self._cut])
            scans.append(crop_or_pad(self._scans[case][:, near], corner, shape * (len(near), 1, 1)))
            regions.append(crop_or_pad(region, corner, shape, outside=0))
        return {"scans": np.stack(scans), "region": np.stack(regions)}
