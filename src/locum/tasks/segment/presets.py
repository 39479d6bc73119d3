"""The two recipes: the paper's, and the one that did best in a few minutes on a CPU."""

from dataclasses import dataclass

from locum.tasks.segment.settings import Dimensions

TRANSFER_WEIGHT = 0.5
TRANSFERS: dict[str, str] = {
    "m1": "the output",
    "m2": "the encoder's levels and the output",
    "m3": "the deepest level, the decoder's levels and the output",
    "m4": "every level and the output",
    "m5": "every level but the first, and the output",
}


def transferred_layers(transfer: str, levels: int) -> tuple[int, ...]:
    """Which layers are matched besides the output. With five levels, these are the paper's variants of ten layers."""
    first, end = {"m1": (0, 0), "m2": (0, levels), "m3": (levels - 1, None), "m4": (0, None), "m5": (1, None)}[transfer]
    return tuple(range(2 * levels - 1)[first:end])


@dataclass(frozen=True)
class Preset:
    pretrained: bool  # A light U-Net on a timm encoder, or the paper's plain one and its fusing teacher.
    dimensions: Dimensions | None  # None follows the data and the device.
    transfer: str | None  # The student's. None matches the output, with stand-in sequences.
    learning_rates: dict[str, float]
    partial_teaching: bool  # Whether a case with only some of its sequences trains the teacher.


PRESETS = {
    "default": Preset(True, None, None, {"student": 2e-3, "teacher": 4e-3}, partial_teaching=True),
    "paper": Preset(False, "2d", "m5", {"student": 1e-3, "teacher": 1e-3}, partial_teaching=False),
}
