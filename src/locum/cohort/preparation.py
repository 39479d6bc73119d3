"""Puts a case's sequences on one grid. Training and prediction both come through `Preparation.prepare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from locum.cohort.alignment import Aligned, read_aligned
from locum.cohort.table import Row, normalised_name
from locum.errors import InputError, error_location
from locum.images.geometry import full_region, resample
from locum.images.intensity import from_hounsfield, relative_to_tissue, with_channels
from locum.images.scan import Scan
from locum.images.sector import without_surround

SLICES_KEPT_WITHIN = 2  # A factor of the usual thickness. Interpolating thick slices only blurs them.


@dataclass(frozen=True, eq=False)
class Grid:
    affine: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, scan: Scan) -> "Grid":
        return cls(scan.affine, scan.shape)


def pack_grids(prepared: Grid, own: Grid, in_mm: bool) -> np.ndarray:
    """As one array, for the cache."""
    return np.array([[*grid.affine.ravel(), *grid.shape, in_mm] for grid in (prepared, own)])


def unpack_grids(packed: np.ndarray) -> tuple[Grid, Grid, bool]:
    prepared, own = (Grid(row[:16].reshape(4, 4), tuple(map(int, row[16:19]))) for row in np.array(packed))
    return prepared, own, bool(packed[0, -1])


class Input(BaseModel):
    column: str
    channels: int
    is_ct: bool


class Preparation(BaseModel):
    inputs: list[Input]
    kind: Literal["volume", "photograph"]
    plane: int | None  # The RAS axis that slices are stacked along. None for 2D images.
    spacing: tuple[float, float] | None  # Between slices and between pixels, in mm, if it is known.
    side: int  # Pixels along a slice's longer side, for scans whose spacing is unknown.
    slices: Literal["kept", "kept if near", "resampled"]
    registers: bool
    sector: bool  # Whether to blank what surrounds an ultrasound's sector.

    @property
    def columns(self) -> list[str]:
        return [each.column for each in self.inputs]

    def only(self, columns: Sequence[str]) -> "Preparation":
        by_name = {normalised_name(each.column): each for each in self.inputs}
        return self.model_copy(update={"inputs": [by_name[normalised_name(column)] for column in columns]})

    def channels_of(self, columns: Sequence[str]) -> list[int]:
        owners = [normalised_name(each.column) for each in self.inputs for _ in range(each.channels)]
        return [number for column in columns for number, owner in enumerate(owners) if owner == normalised_name(column)]

    def read(self, row: Row, mask_column: str | None = None, roi_column: str | None = None) -> Aligned:
        aligned = read_aligned(row, self.columns, mask_column, roi_column, register=self.registers)
        if aligned.lead.kind != self.kind:
            raise InputError(f"{row.place(self.columns[0])}: this is a {aligned.lead.kind}. Give a {self.kind}.")
        return aligned

    def grid(self, lead: Scan) -> Grid:
        region = full_region(lead, self.plane)
        slices, pixel = round(region.extent[0] / region.voxel[0]), max(region.extent[1:]) / self.side
        if self.spacing and lead.in_mm:
            thickness, pixel = self.spacing
            is_near = 1 / SLICES_KEPT_WITHIN <= region.voxel[0] / thickness <= SLICES_KEPT_WITHIN
            if self.slices == "resampled" or (self.slices == "kept if near" and not is_near):
                slices = max(1, round(region.extent[0] / thickness))
        shape = (slices, *np.ceil(region.extent[1:] / pixel - 1e-3).astype(int).tolist())
        return Grid(region.grid(shape, pixel), shape)

    def prepare(self, row: Row, aligned: Aligned) -> np.ndarray:
        """Channels × slices × rows × columns. A scan that the row lacks is all zeros."""
        grid, channels = self.grid(aligned.lead), []
        for each in self.inputs:
            if each.column not in aligned.scans:
                channels.append(np.zeros((each.channels, *grid.shape), np.float16))
                continue
            scan = without_surround(aligned.scans[each.column]) if self.sector else aligned.scans[each.column]
            resampled = with_channels(resample(scan, grid.affine, grid.shape), each.channels)
            with error_location(row.place(each.column)):
                channels.append((from_hounsfield if each.is_ct else relative_to_tissue)(resampled).astype(np.float16))
        return np.concatenate(channels)
