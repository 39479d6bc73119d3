"""The verdict on whether the teacher helped, in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from locum.evidence.differences import POWER
from locum.evidence.estimates import Figures
from locum.evidence.intervals import ALPHA


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["helped", "hurt", "no worse", "no difference shown", "not tested"]
    headline: str
    explanation: str


def direction(difference: Mapping[str, Any] | None) -> int:
    """Return 1 for a significant gain, -1 for a significant loss, and 0 otherwise."""
    if difference is None or difference["p"] >= ALPHA:
        return 0
    return 1 if difference["value"] > 0 else -1


def is_within(difference: Mapping[str, Any], margin: float | None) -> bool:
    """Say whether the interval rules out a loss as large as the margin, which is the test of non-inferiority."""
    return margin is not None and difference["low"] is not None and difference["low"] > -margin


def finding(difference: Mapping[str, Any], margin: float | None = None) -> str:
    """Say in a word or two what a comparison shows."""
    if direction(difference) < 0:
        return "worse, within the margin" if is_within(difference, margin) else "worse"
    return "better" if direction(difference) else "no worse" if is_within(difference, margin) else "not shown"


def judge(
    metric: str,
    over_baseline: Figures,
    over_control: Figures | None,
    *,
    needs_control: bool = True,
    helper: str = "teacher",
    margin: float | None = None,
) -> Verdict:
    """Give the verdict from the student's difference from the baseline and, if one was trained, from the control.

    Set `needs_control` wherever something cheaper than the teacher could explain a gain. A `margin` is the loss in
    the metric that would be acceptable.
    """
    metric = (
        metric[0].lower() + metric[1:] if " " in metric else metric
    )  # Lower-case a phrase, but not a name such as Dice.
    text = f"The student's {metric} differs from the baseline's by {describe_difference(over_baseline)}."
    if over_control and over_control["value"] is not None:
        text += f" It differs from the control's by {describe_difference(over_control)}."
    if direction(over_baseline) < 0:
        return Verdict("hurt", f"The {helper} hurt", text + describe_margin(over_baseline, margin))
    if direction(over_baseline) > 0:
        if direction(over_control) > 0 or not needs_control:
            return Verdict("helped", f"The {helper} helped", text)
        caveat = f"not the control, which has no {helper}" if over_control else "no control was trained"
        text += f" The student beat the baseline, but {caveat}, so the gain cannot be credited to the {helper}."
        text += _advice(over_control) if over_control and over_control["value"] > 0 else ""
        headline = f"No difference shown that is due to the {helper}"
    else:
        text += describe_margin(over_baseline, margin)
        if detectable := over_baseline.get("detectable"):
            text += f" A study like this one would show a gain of about {detectable:.3f} or more ({POWER:.0%} power)."
        text += "" if is_within(over_baseline, margin) else _advice(over_baseline)
        headline = "No difference shown"
    if is_within(over_baseline, margin):
        return Verdict("no worse", f"The student is no worse than the baseline, within {margin:g}", text)
    return Verdict("no difference shown", headline, text)


def describe_margin(difference: Figures, margin: float | None) -> str:
    """Give a sentence, with a space before it, on whether a loss as large as the margin is ruled out."""
    if margin is None:
        return ""
    return (
        f" A loss as large as the margin of {margin:g} is{'' if is_within(difference, margin) else ' not'} ruled out."
    )


def describe_difference(difference: Figures) -> str:
    if difference["low"] is None:
        return f"{difference['value']:+z.3f} (too few patients for an interval)"
    # More digits are given where three would round an end to zero, or p to 0.050, and so seem to belie the verdict.
    digits = 3 if min(abs(difference["low"]), abs(difference["high"])) >= 0.0005 else 5
    ends = " to ".join(f"{difference[end]:+.{digits}f}" for end in ("low", "high"))
    p = difference["p"]
    stated = "p < 0.001" if p < 0.001 else f"p = {p:.{4 if abs(p - ALPHA) < 0.0005 else 3}f}"
    return f"{difference['value']:+z.{digits}f} (95% interval {ends}, {stated})"


def figure_verdict(metric: str, arm: str, figure: Figures, cases: int, why: str) -> Verdict:
    """Head a report that tests no teacher with an arm's main metric. `why` says why none is tested."""
    if figure["value"] is None:
        return Verdict("not tested", f"No {metric} for these {cases} cases", "It needs cases of every kind.")
    has_interval = None not in (figure["low"], figure["high"])
    ends = f"Its 95% interval is {figure['low']:.3f} to {figure['high']:.3f}. " if has_interval else ""
    whose = f"This is the {arm} arm. " if arm else ""
    return Verdict("not tested", f"{metric} {figure['value']:.3f} on {cases} cases", f"{ends}{whose}{why}")


def _advice(difference: Figures) -> str:
    if repeats := difference.get("repeats_needed"):
        return (
            f" Only the randomness of training is in the way: if the difference holds, --repeats {repeats} would"
            " probably settle it."
        )
    return ""
