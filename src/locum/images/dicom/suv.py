"""Conversion of PET values to standardised uptake values (SUV) by body weight."""

from contextlib import suppress

from pydicom import Dataset
from pydicom.valuerep import TM

from locum.images.dicom.acquisition import DAY

PHILIPS_SUV_FACTOR = 0x70531000


def suv_factor(header: Dataset) -> float | None:
    """Give the factor from a PET file's `Units` to SUV, or None if its header does not allow that."""
    units = header.get("Units")
    with suppress(AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):  # A tag is missing or empty.
        if units == "CNTS":
            return float(header[PHILIPS_SUV_FACTOR].value) or None
        if units == "BQML":
            return 1000 * float(header.PatientWeight) / _activity(header) or None
    return 1.0 if units == "GML" else None


def _activity(header: Dataset) -> float:
    """Give the injected activity in Bq, at the time that the pixels' decay was corrected to."""
    drug = header.RadiopharmaceuticalInformationSequence[0]
    if header.get("DecayCorrection") == "ADMIN":
        return float(drug.RadionuclideTotalDose)
    injected = _seconds(drug.get("RadiopharmaceuticalStartTime") or drug.RadiopharmaceuticalStartDateTime[8:14])
    # A series that was reconstructed later may carry that time, so the earlier of the two counts.
    times = (header.get(name) for name in ("SeriesTime", "AcquisitionTime"))
    waited = min((_seconds(time) - injected) % DAY for time in times if time)
    return float(drug.RadionuclideTotalDose) * 0.5 ** (waited / float(drug.RadionuclideHalfLife))


def _seconds(text: str) -> int:
    time = TM(text)
    return 3600 * time.hour + 60 * time.minute + time.second
