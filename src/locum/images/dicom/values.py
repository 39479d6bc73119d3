"""Conversion of stored DICOM values in the standard's order: to real units first, and then to bright for high."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut
from scipy import ndimage

from locum.images.dicom.tags import FrameTags, as_list

AIR_HU, PADDING_HU = -1000, -1024


@dataclass(frozen=True, eq=False)
class ValueTransform:
    """How one frame's stored values become real ones."""

    slope: float
    intercept: float
    maps: tuple[Dataset, ...]  # The pieces of a real-world value map. They replace the slope and the intercept.
    modality_lut: Dataset | None  # It replaces them too.
    stored_range: tuple[int, int]
    padding: tuple[int, int] | None  # The range of stored values that lie outside the image.
    is_hounsfield: bool
    is_inverted: bool

    @classmethod
    def of(cls, tag: FrameTags, *, is_placed: bool, uses_map: bool) -> "ValueTransform":
        header, group = tag.header, "PixelValueTransformationSequence"
        maps = _value_map(tag) if uses_map else ()
        bits, is_signed = header.get("BitsStored") or header.BitsAllocated, bool(header.get("PixelRepresentation"))
        low = -(2 ** (bits - 1)) if is_signed else 0
        intercept, modality = tag.number("RescaleIntercept", group), header.get("Modality")
        unit = map_unit(maps) or str(tag("RescaleType", group) or "").strip().lower()
        # CT is in HU unless it names another unit. "US" is "unspecified", and a screenshot has no position or rescale.
        is_ct = modality == "CT" and (is_placed or intercept is not None)
        is_hounsfield = unit in ("hu", "[hnsf'u]") or (is_ct and unit in ("", "us"))
        is_measured = is_hounsfield or bool(maps) or modality == "PT" or (modality == "NM" and not _is_screenshot(tag))
        # Writers mix up the signed and the unsigned form of these tags, so only their bits count.
        limits = (header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
        padding = [(each - low) % 2**bits + low for each in limits if isinstance(each, int)]
        return cls(
            slope=tag.number("RescaleSlope", group) or 1.0,
            intercept=intercept or 0.0,
            maps=maps,
            modality_lut=_modality_lut(header),
            stored_range=(low, low + 2**bits - 1),
            padding=(min(padding), max(padding)) if padding else None,
            is_hounsfield=is_hounsfield,
            is_inverted=header.get("PhotometricInterpretation") == "MONOCHROME1" and not is_measured,
        )

    def real(self, stored: np.ndarray) -> np.ndarray:
        """Apply the real-world value map, or else the modality transform."""
        if self.maps:
            values = _mapped(stored, self.maps[0])
            for piece in self.maps[1:]:
                first, last = _mapped_range(piece)
                values = np.where((stored >= first) & (stored <= last), _mapped(stored, piece), values)
            return values.astype(np.float32)
        if self.modality_lut:
            return apply_modality_lut(stored.astype(np.int64), self.modality_lut)
        if (self.slope, self.intercept) == (1, 0):
            return stored
        return (stored * self.slope + self.intercept).astype(np.float32)

    def real_range(self, stored: np.ndarray) -> np.ndarray:
        """Give the two ends of the values that the modality transform can yield."""
        if self.modality_lut:
            return np.array([0, 2 ** self.modality_lut.ModalityLUTSequence[0].LUTDescriptor[2] - 1])
        ends = (stored.min(), stored.max()) if stored.dtype.kind == "f" else self.stored_range
        return np.array(ends) * self.slope + self.intercept


def to_real(stored: Sequence[np.ndarray], transforms: Sequence[ValueTransform]) -> list[np.ndarray]:
    """Convert the grey frames of one scan to real units, with padding as air or as the darkest value."""
    pairs = list(zip(stored, transforms, strict=True))
    values = [transform.real(each) for each, transform in pairs]
    if any(transform.is_inverted for transform in transforms):
        ends = np.array([transform.real_range(each) for each, transform in pairs])
        mirror = float(ends.min() + ends.max())  # One for all frames, or their own slopes would shift them apart.
        values = [
            (mirror - each.astype(np.float64)).astype(each.dtype) if transform.is_inverted else each
            for each, transform in zip(values, transforms, strict=True)
        ]
    for index, (each, transform) in enumerate(pairs):
        if transform.padding:
            is_padding = (each >= transform.padding[0]) & (each <= transform.padding[1])
            values[index] = _without_padding(values[index], is_padding, is_hounsfield=transform.is_hounsfield)
    return values


def _without_padding(values: np.ndarray, is_padding: np.ndarray, *, is_hounsfield: bool) -> np.ndarray:
    """Darken padding that would pass for tissue. Only what touches the edge counts, as tissue may share its value."""
    darkest = AIR_HU if is_hounsfield else values[~is_padding].min() if not is_padding.all() else 0
    if not (is_bright := is_padding & (values > darkest)).any():
        return values
    edge = np.pad(np.zeros(np.maximum(np.array(values.shape) - 2, 0), bool), 1, constant_values=True)
    outside = ndimage.binary_propagation(is_padding & edge[: values.shape[0], : values.shape[1]], mask=is_padding)
    if is_hounsfield:
        return np.where(outside & is_bright, PADDING_HU, values.astype(np.float32))
    return np.where(outside & is_bright, darkest, values)


def map_unit(maps: Sequence[Dataset]) -> str:
    """Give the UCUM code of a real-world value map's unit, in lower case."""
    codes = maps[0].get("MeasurementUnitsCodeSequence") if maps else None
    return str(codes[0].get("CodeValue", "")).lower() if codes else ""


def _value_map(tag: FrameTags) -> tuple[Dataset, ...]:
    """Give the first real-world value map, and any further pieces of it: those in its unit, for other stored values."""
    items = tag.items("RealWorldValueMappingSequence")
    pieces: list[Dataset] = []
    for item in (each for each in items if each.get("RealWorldValueSlope") or each.get("RealWorldValueLUTData")):
        first, last = _mapped_range(item)
        is_apart = all(last < low or first > high for low, high in map(_mapped_range, pieces))
        if not pieces or (is_apart and map_unit([item]) == map_unit(pieces)):
            pieces.append(item)
    return tuple(pieces)


def _mapped_range(item: Dataset) -> tuple[float, float]:
    first, last = (
        item.get(f"RealWorldValue{end}ValueMapped", item.get(f"DoubleFloatRealWorldValue{end}ValueMapped"))
        for end in ("First", "Last")
    )
    return -np.inf if first is None else first, np.inf if last is None else last


def _mapped(stored: np.ndarray, item: Dataset) -> np.ndarray:
    if table := as_list(item.get("RealWorldValueLUTData")):
        return np.take(table, stored.astype(np.int64) - item.RealWorldValueFirstValueMapped, mode="clip")
    return stored * float(item.RealWorldValueSlope) + float(item.get("RealWorldValueIntercept") or 0)


def _modality_lut(header: Dataset) -> Dataset | None:
    """Copy out the lookup table, so that a cached frame does not hold its whole header."""
    if not header.get("ModalityLUTSequence"):
        return None
    table = Dataset()
    table.ModalityLUTSequence, table.file_meta = header.ModalityLUTSequence, header.file_meta
    table.set_original_encoding(*header.original_encoding)
    return table


def _is_screenshot(tag: FrameTags) -> bool:
    return "SECONDARY" in as_list(tag("ImageType"))
