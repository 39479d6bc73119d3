"""Selection of a mask's structures by `path#structure=GTV+CTV*`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from locum.errors import InputError, quoted_list
from locum.images.choices import Choice, format_choice, split_choice
from locum.images.structures import Mask, matches

KEY = "structure"
NOT_FINDINGS = ("body*", "external*", "outercontour", "patient", "patientoutline", "skin", "couch*", "table")


@dataclass(frozen=True)
class Selection:
    """A mask's path, taken apart."""

    path: Path
    choice: Choice  # Any other keys, such as `volume`.
    structures: str | None

    @classmethod
    def of(cls, given: Path) -> "Selection":
        path, choice = split_choice(given)
        return cls(path, {key: value for key, value in choice.items() if key != KEY}, choice.get(KEY))

    @property
    def as_scan(self) -> Path:
        """Give the path with the keys that a scan's reader knows."""
        return Path(f"{self.path}{format_choice(self.choice)}")

    def require_no_choice(self) -> None:
        if self.choice:
            raise InputError(
                f"{self.path} names its structures, so {format_choice(self.choice)} chooses nothing. Write"
                f" #{KEY}=NAME instead."
            )

    def among(self, names: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
        """Give the chosen ones of a file's names in its order, and a notice if only some patterns fit."""
        names, text = list(dict.fromkeys(names)), self.structures
        if text is None or text == "*":
            return names, ()
        is_one_name = any(matches(name, text) for name in names)  # As in "PTV+5mm".
        patterns = [text] if is_one_name else [each.strip() for each in text.split("+")]
        chosen = [name for name in names if any(matches(name, pattern) for pattern in patterns)]
        if not chosen:
            held = f"It has {quoted_list(names, 120)}" if names else "It has none at all"
            raise InputError(f"{self.path} has no structure '{text}'. {held}. Correct the name after #{KEY}=.")
        lacking = [pattern for pattern in patterns if not any(matches(name, pattern) for name in names)]
        return chosen, (f"it has no structure {quoted_list(lacking)}",) * bool(lacking)


def one_region_notices(path: Path, mask: Mask, *, is_finding: bool) -> tuple[str, ...]:
    """Check a mask that will be used as one yes/no region. Several structures are united only if the path says so."""
    if mask.names is None or Selection.of(path).structures is not None:
        return ()
    present = frozenset[str]().union(*mask.members.values())
    filled = [name for name in mask.names if name in present]
    if len(filled) > 1:
        raise InputError(
            f"the mask has {len(filled)} structures ({quoted_list(filled, 120)}), and one region is needed. End its"
            f" path with #{KEY}=NAME. Join several names with +, or take them all with #{KEY}=*."
        )
    if filled and is_finding and any(matches(filled[0], pattern) for pattern in NOT_FINDINGS):
        raise InputError(
            f"the mask's only structure in this scan is '{filled[0]}', which does not seem to be a finding. End its"
            f" path with #{KEY}=NAME to say which is meant."
        )
    return (f"'{filled[0]}' was used, since its other structures are empty",) if filled and mask.names[1:] else ()
