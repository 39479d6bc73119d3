"""Finds what kind of scan a file holds: from its DICOM header, then its column's name, and then its values."""

import re
from dataclasses import dataclass

import numpy as np

from locum.errors import InputError
from locum.images.scan import Scan
from locum.preprocessing.normalisation import median_tissue
from locum.preprocessing.plan import MODALITY_NAMES, Input, Sector
from locum.preprocessing.sector import is_speckled_fan

HEADERS = {"CT": "ct", "MR": "mr", "PT": "pet", "US": "us", "IVUS": "us"}
HEADERS |= dict.fromkeys(["CR", "DX", "MG", "RF", "XA", "IO", "PX"], "xray") | dict.fromkeys(
    ["OP", "XC", "ES"], "photo"
)
NAMES = {
    "ct": "c?cta?|ctpa|nc?ct|cect|[hl][rd]ct|hu",
    "pet": "pet|suv(bw)?|fdg|psma",
    "mr": "mr[ia]?|t[12](w|c|ce|gd)?|flair|dwi|adc|swi|stir|dess|tse|mprage",
    "us": "(tv|tr|ce|poc|iv|b|l)?us|ultraso(und|nography)|sono(gram|graphy)?|b.?mode|doppler|echo(cardiogra(m|phy))?",
    "xray": "x.?ray|radiograph|cxr|mammo(gram|graphy)?|fluoro(scopy)?",
    "photo": "photo(graph)?|fundus|retina|dermoscopy|endoscopy",
}
MAPS = "adc|apparent.diffusion|t[12](.?star|\\*)?.?map(ping)?|ktrans|qsm|pdff"  # MRI in physical units.
GUESS = "Nothing says what it is. If this is wrong, train with --modality."
SAMPLES = 10**5
MAX_WITHOUT_AIR = 200  # In HU. Any CT that shows more than soft tissue also has fat or air, which are below 0.


@dataclass(frozen=True)
class Intensities:
    """A scan's values in brief. PET is in SUV where its header allows that."""

    low: float  # The 1st percentile.
    tissue: float  # The median of the brighter voxels.
    high: float  # The 99th percentile.
    soft_tissue: float  # The share of the values from 15 to 150, which in HU are soft tissue.
    is_8_bit: bool

    @classmethod
    def of(cls, scan: Scan, *, suv: bool = True) -> "Intensities":
        values = scan.array.ravel(order="K")[:: scan.array.size // SAMPLES | 1].astype(np.float32)
        values *= (suv and scan.suv_factor) or 1
        low, high = np.percentile(values, (1, 99)).tolist()
        soft_tissue = float(((values > 15) & (values < 150)).mean())
        return cls(low, median_tissue(values, low), high, soft_tissue, scan.array.dtype == np.uint8)

    @property
    def has_ct_air(self) -> bool:
        return self.low < -500 and self.high < 4000 and self.soft_tissue > 0.02

    @property
    def has_ct_fat(self) -> bool:
        return -500 <= self.low < -50 and 0 < self.tissue < 200 and self.soft_tissue > 0.25

    @property
    def may_be_hu(self) -> bool:
        """Say whether a scan that is known to be CT was not windowed to bytes, rescaled, or shifted by 1024."""
        return not self.is_8_bit and self.high - self.low > 10 and (self.low < 0 or self.tissue < 500)


@dataclass(frozen=True)
class Evidence:
    """What one scan says about its modality and its units."""

    modality: str
    reason: str
    header: str | None  # The modality in its DICOM header.
    is_map: bool  # Whether it is a parametric map, such as ADC.
    is_counts: bool  # Whether it is PET in counts, which mean nothing from one scan to the next.
    intensities: Intensities

    @classmethod
    def of(cls, scan: Scan, column: str) -> "Evidence":
        intensities, header = Intensities.of(scan), HEADERS.get(scan.modality)
        named = [modality for modality, pattern in NAMES.items() if _mentions(column, pattern)]
        if header:
            modality, reason = header, "The DICOM header says so."
        elif len(named) == 1 and not (scan.kind == "volume" and _mentions(column, "echo")):  # MRI has echoes too.
            modality, reason = named[0], "The column's name says so."
        elif intensities.has_ct_air or intensities.has_ct_fat:
            modality, reason = "ct", "The values look like Hounsfield units."
        elif is_speckled_fan(scan, Sector()):
            modality, reason = "us", "It shows a fan of speckle."
        else:
            modality, reason = "mr" if scan.kind == "volume" else "photo", GUESS
        described = " ".join(
            [column, scan.tag("SeriesDescription"), *(scan.frames[0].image_type if scan.frames else ())]
        )
        is_counts = scan.tag("Units") in ("CNTS", "CPS", "PROPCNTS", "PROPCPS", "NONE") and not scan.suv_factor
        return cls(modality, reason, header, _mentions(described, MAPS), is_counts, intensities)


def _mentions(text: str, pattern: str) -> bool:
    return bool(re.search(f"(?<![a-z])({pattern})(scan|image|img|vol|volume|file|path|map)?s?(?![a-z])", text.lower()))


def require_expected(scan: Scan, plan: Input) -> None:
    """Refuse a scan of another kind, modality or unit than the plan is for."""
    if scan.kind != plan.kind:
        raise InputError(f"this is a {scan.kind}. Give a {plan.kind}.")
    header, expected = HEADERS.get(scan.modality), MODALITY_NAMES[plan.modality]
    values, remedy = Intensities.of(scan, suv=plan.suv), f"and this column is for {expected}. Give that scan."
    if plan.accepts and header and header not in plan.accepts:
        raise InputError(f"its DICOM header says that it is {MODALITY_NAMES[header]}, {remedy}")
    if plan.accepts and not header and values.has_ct_air and "ct" not in plan.accepts:
        raise InputError(f"its values are the Hounsfield units of a CT, {remedy}")
    if plan.needs_negatives and not header and values.high > MAX_WITHOUT_AIR and scan.array.min() >= 0:
        raise InputError(f"it has no value below 0, so it is not in Hounsfield units, {remedy}")
    if plan.normalisation == "quantitative" and plan.tissue_value:
        ratio = (values.tissue - plan.floor_value) / (plan.tissue_value - plan.floor_value)
        if not 1 / plan.max_scale_factor < ratio < plan.max_scale_factor:
            needs = " PET in Bq/ml needs the patient's weight and the dose in its header." * plan.suv
            raise InputError(
                f"its tissue is at {values.tissue:.3g}, and that of the training scans at {plan.tissue_value:g}, so it"
                f" is in other units. Convert it.{needs}"
            )
