"""What tells apart the frames at one position of a series: their time, their stack and their diffusion weighting."""

from contextlib import suppress
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from locum.images.dicom.tags import FrameTags, as_list

DAY = 86_400
# The start of the Manufacturer tag, and that maker's private tag for the b-value.
PRIVATE_B_VALUES = (("SIEMENS", 0x0019100C), ("GE", 0x00431039), ("PHILIPS", 0x20011003), ("UIH", 0x00651009))
GE_B_VALUE_OFFSET = 1_000_000_000  # Some of GE's software adds this.


@dataclass(frozen=True)
class Acquisition:
    """A frame's place among the volumes of its series. What a header does not give is 0 or empty."""

    time_point: float  # The scanner's own count of the time points.
    phase: tuple[float, ...]  # In the breathing or heart cycle, for a gated scan.
    reference_time: float  # PET's time since the start of the series, in ms.
    day: int
    seconds: float  # Since midnight.
    trigger: float  # The time since the R wave. It sorts a cine's phases, but it jitters in a perfusion series.
    number: float  # The AcquisitionNumber.
    stack: str
    direction: tuple[float, ...]  # Of the diffusion gradient.
    dimensions: tuple[int, ...]  # An enhanced file's own indices.

    @classmethod
    def of(cls, tag: FrameTags) -> "Acquisition":
        content, heart = "FrameContentSequence", "CardiacSynchronizationSequence"
        day, seconds = _clock(tag)
        gradients = tag("DiffusionGradientDirectionSequence", "MRDiffusionSequence") or [tag.header]
        return cls(
            time_point=tag.hint("TemporalPositionIndex", content) or tag.hint("TemporalPositionIdentifier"),
            phase=(
                tag.hint("NominalPercentageOfRespiratoryPhase", "RespiratorySynchronizationSequence"),
                tag.hint("NominalPercentageOfCardiacPhase", heart),
                tag.hint("NominalCardiacTriggerDelayTime", heart),
                tag.vector("RRIntervalVector"),
                tag.vector("TimeSlotVector"),
            ),
            reference_time=tag.hint("FrameReferenceTime"),
            day=day,
            seconds=seconds,
            trigger=tag.hint("TriggerTime"),
            number=tag.hint("FrameAcquisitionNumber", content) or tag.hint("AcquisitionNumber"),
            stack=str(tag("StackID", content) or "").strip(),
            direction=tuple(round(each, 3) for each in as_list(gradients[0].get("DiffusionGradientOrientation"))),
            dimensions=tuple(as_list(tag("DimensionIndexValues", content))),
        )


def _clock(tag: FrameTags) -> tuple[int, float]:
    """Give the ordinal of the day on which a frame was acquired, and the seconds since midnight."""
    day, time = 0, None
    with suppress(TypeError, ValueError):
        content = "FrameContentSequence"
        text = tag("FrameReferenceDateTime", content) or tag("FrameAcquisitionDateTime", content)
        if text := text or (not tag("AcquisitionTime") and tag("AcquisitionDateTime")):
            moment = DT(str(text))
            day, time = moment.toordinal(), moment.time()
        elif text := tag("AcquisitionTime"):
            time = TM(str(text).replace(":", ""))
            day = DA(str(date)).toordinal() if (date := tag("AcquisitionDate")) else 0
    return day, 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6 if time else 0.0


def b_value(tag: FrameTags) -> float | None:
    """Give a frame's b-value in s/mm², from the standard's tag or else from its maker's private one."""
    return tag.hint("DiffusionBValue", "MRDiffusionSequence") or _private_b_value(tag.header)


def _private_b_value(header: Dataset) -> float | None:
    maker = str(header.get("Manufacturer")).upper()
    for name, private in PRIVATE_B_VALUES:
        if maker.startswith(name) and private in header:
            with suppress(IndexError, TypeError, ValueError):
                value = header[private].value
                # Without its value representation, as in an anonymised file, a tag is plain bytes.
                first = value.strip(b"\0").split(b"\\")[0] if isinstance(value, bytes) else as_list(value)[0]
                return float(first) % GE_B_VALUE_OFFSET
    return None
