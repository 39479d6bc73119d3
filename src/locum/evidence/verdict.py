"""The verdict on whether the teacher helped, in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from locum.evidence.estimates import ALPHA, POWER, Figures


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["helped", "hurt", "no difference shown", "not tested"]
    headline: str
    explanation: str


def direction(difference: Mapping[str, Any] | None) -> int:
    """Return 1 for a significant gain, -1 for a significant loss, and 0 otherwise."""
    if difference is None or difference["p"] >= ALPHA:
        return 0
    return 1 if difference["value"] > 0 else -1


def judge(
    metric: str,
    over_baseline: Figures,
    over_control: Figures | None,
    *,
    needs_control: bool = True,
    helper: str = "teacher",
) -> Verdict:
    """Give the verdict from the student's difference from the baseline and, if one was trained, from the control.

    Set `needs_control` wherever something cheaper than the teacher could explain a gain.
    """
    metric = metric.lower() if " " in metric else metric  # Lower-case a phrase, but not a name such as Dice.
    text = f"The student's {metric} differs from the baseline's by {_format_difference(over_baseline)}."
    if over_control:
        text += f" It differs from the control's by {_format_difference(over_control)}."
    if over_baseline.get("detectable"):
        text += (
            f" The smallest gain that a cohort of this size could reliably show is about"
            f" {over_baseline['detectable']:.3f} ({POWER:.0%} power)."
        )
    if direction(over_baseline) < 0:
        return Verdict("hurt", f"The {helper} hurt", text)
    if direction(over_baseline) == 0:
        if not over_baseline["low"] <= 0 <= over_baseline["high"]:
            text += " The interval leaves out zero, but the difference does not hold up across folds."
        return Verdict("no difference shown", "No difference shown", text)
    if direction(over_control) > 0 or not needs_control:
        return Verdict("helped", f"The {helper} helped", text)
    caveat = "not the control, which has no teacher" if over_control else "no control was trained"
    text += f" The student beat the baseline, but {caveat}, so the gain cannot be credited to the teacher."
    return Verdict("no difference shown", "No difference shown that is due to the teacher", text)


def _format_difference(difference: Figures) -> str:
    p = "p < 0.001" if difference["p"] < 0.001 else f"p = {difference['p']:.3f}"
    return f"{difference['value']:+.3f} (95% interval {difference['low']:+.3f} to {difference['high']:+.3f}, {p})"
