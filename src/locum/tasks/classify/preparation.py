"""Crops, resamples and normalises a case. Training and prediction both come through `Preparation.prepare`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from locum.cohort.scans import read_scans
from locum.cohort.table import Row
from locum.errors import InputError, error_location
from locum.images.geometry import Region, contains, full_region, resample
from locum.images.intensity import normalise, with_channels
from locum.images.masks import read_mask
from locum.images.scan import Kind, Scan
from locum.images.sector import without_surround


def leading(kinds: Sequence[Kind]) -> int:
    """The column that sets the grid: the first volume or, with none, the first clip."""
    return min(range(len(kinds)), key=lambda index: ("volume", "clip", "photograph").index(kinds[index]))


def parse_point(text: str) -> np.ndarray | None:
    text = text.strip("()[] ")
    # With another separator between the numbers, a comma can only be a decimal one.
    for parts in (text.split(","), re.split(r"[;\s]+", re.sub(r"(?<=\d),(?=\d)", ".", text))):
        if len(parts) == 3 and all(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*", part) for part in parts):
            return np.array(parts, float)
    return None


class Crop(BaseModel):
    """The region that matters: around a mask, a box in mm, or all of the scan."""

    roi: str | None = None
    box: list[float] | None = None
    centre: str | None = None  # A column, or one point for all cases.
    sector: bool = False  # Whether to keep only an ultrasound's sector.

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.roi, self.centre) if name and parse_point(name) is None]

    def cleaned(self, scans: Mapping[str, Scan]) -> list[Scan]:
        return [without_surround(scan) if self.sector else scan for scan in scans.values()]

    def region(self, row: Row, scan: Scan) -> Region:
        """A row without a mask or a point, as in a table for pre-training, is cropped around the scan's centre."""
        region = _picture(scan)
        if self.roi and row[self.roi]:
            with error_location(row.place(self.roi)):
                region = region.around(read_mask(row.path(self.roi), scan))
        if self.centre and (text := row[self.centre] if self.centre in self.columns else self.centre):
            point = parse_point(text)
            if point is None or not contains(scan, point):
                middle = " ".join(f"{value:.0f}" for value in region.centre)
                raise InputError(
                    f"{row.place(self.centre)}: '{text}' is not a point in the scan. Give x, y and z in RAS mm; the"
                    f" scan's middle is {middle}."
                )
            region = replace(region, centre=point)
        return region.with_box(tuple(self.box)) if self.box else region


def _picture(scan: Scan) -> Region:
    return (
        full_region(scan)
        if scan.sector is None
        else full_region(scan).around(Scan("photograph", scan.sector), margin=1)
    )


class Input(BaseModel):
    column: str
    kind: Kind
    channels: int


class Preparation(BaseModel):
    """Puts each case's columns on one grid, as channels."""

    inputs: list[Input]
    crop: Crop
    shape: tuple[int, int, int]
    finest: float  # The usual pixel's side in mm. Smaller regions are padded, not enlarged, since size is a sign.
    clahe: bool

    @property
    def columns(self) -> list[str]:
        return [each.column for each in self.inputs]

    @property
    def channels(self) -> int:
        return sum(each.channels for each in self.inputs)

    @property
    def lead(self) -> int:
        return leading([each.kind for each in self.inputs])

    def read(self, row: Row) -> dict[str, Scan]:
        scans = read_scans(row, self.columns)
        for expected, scan in zip(self.inputs, scans.values(), strict=True):
            if scan.kind != expected.kind:
                raise InputError(f"{row.place(expected.column)}: this is a {scan.kind}. Give a {expected.kind}.")
        return scans

    def grid(self, row: Row, scans: Sequence[Scan]) -> np.ndarray:
        return self.crop.region(row, scans[self.lead]).grid(self.shape, self.finest)

    def prepare(self, row: Row, scans: Sequence[Scan]) -> np.ndarray:
        """Channels × slices × rows × columns. Volumes are aligned in world space, other scans each fill the grid."""
        lead, shared = scans[self.lead], self.grid(row, scans)
        channels = []
        for expected, scan in zip(self.inputs, scans, strict=True):
            is_alike = scan.shape == lead.shape and (scan is lead or scan.sector is None or bool(self.crop.roi))
            aligned = scan.kind == lead.kind and (scan.kind == "volume" or is_alike)
            resampled = resample(scan, shared if aligned else _picture(scan).grid(self.shape), self.shape)
            resampled = with_channels(resampled, expected.channels)
            with error_location(row.place(expected.column)):
                if np.isnan(resampled).all():
                    raise InputError("this volume does not overlap the first in world space. Register it first.")
                channels.append(normalise(resampled, clahe=self.clahe and scan.kind == "volume"))
        return np.concatenate(channels).astype(np.float16)

    def uncropped(self, row: Row, scans: Sequence[Scan], spacing: float) -> np.ndarray:
        """The whole volume in cubes of `spacing` mm, without CLAHE: how the paper prepares for pre-training."""
        shape = np.rint(full_region(scans[self.lead]).extent / spacing).astype(int).tolist()
        plain = {"crop": Crop(), "shape": tuple(shape), "finest": spacing, "clahe": False}
        return self.model_copy(update=plain).prepare(row, scans)
