"""Settles which structures a study learns, from its masks, its options and any dataset.json."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from locum.cohort.datasets import declared_labels
from locum.errors import InputError, quoted_list, suggestion
from locum.images.masks import MAX_LABELS
from locum.images.structures import matches, structure_key
from locum.preprocessing.labels import BINARY, LACKING, Label, Labels, MaskContents, Missing, Structure, innermost
from locum.preprocessing.plan import Section
from locum.tasks.settings import split_commas


def _pairs(given: Any) -> list[tuple[str, Any]]:
    """Read a mapping, or entries such as `name=value` in a list or between commas."""
    if isinstance(given, Mapping):
        return [(str(key).strip(), value) for key, value in given.items()]
    if not isinstance(entries := split_commas(given), list | tuple):
        raise ValueError("give text, a list or a table")
    return [(key.strip(), value) for key, _, value in (str(entry).partition("=") for entry in entries)]


def _label_names(given: Any) -> dict[str, str] | None:
    names: dict[str, str] = {}
    for key, other in _pairs(given or {}):
        value, name = (key, str(other).strip()) if key.isdecimal() else (str(other).strip(), key)
        if not value.isdecimal() or not structure_key(name) or names.setdefault(str(int(value)), name) != name:
            raise ValueError("give each value one name, as in 1=liver,2=spleen")
    return {value: name for value, name in names.items() if value != "0"} or None


def _groups(given: Any) -> dict[str, list[str]] | None:
    groups: dict[str, list[str]] = {}
    for name, members in _pairs(given or {}):
        if not structure_key(name) or structure_key(name) in map(structure_key, groups):
            raise ValueError("give each a name of its own, as in whole=1+2+4,core=1+4")
        members = members if isinstance(members, list | tuple) else str(members).split("+")
        groups[name] = [str(each).strip() for each in members if str(each).strip()]
    return groups or None


LabelNames = Annotated[dict[str, str] | None, BeforeValidator(_label_names)]
Groups = Annotated[dict[str, list[str]] | None, BeforeValidator(_groups)]


class MaskOptions(Section):
    """What the user says of a table's masks. The fields are the options of the same names."""

    labels: LabelNames = None
    structures: Groups = None
    regions: Groups = None
    ignore_label: PositiveInt | None = None
    missing_structures: Missing | None = None


def choose_labels(masks: Sequence[MaskContents], options: MaskOptions, table: Path) -> Labels:
    """Find the labels in a cohort's masks, form the structures that the options ask for, and list their classes."""
    declared, chosen, regions = declared_labels(table), options.structures, options.regions
    names = declared.names | {int(value): name for value, name in (options.labels or {}).items()}
    ignore = options.ignore_label or declared.ignore
    found = _found_labels(masks, names, ignore)
    if declared.regions and not regions:  # Then --structures chooses among the data set's regions.
        regions = {name: list(map(str, values)) for name, values in declared.regions.items()}
        regions = _only(regions, chosen) if chosen else regions
        chosen = None
    labels = [label for entry in chosen.items() for label in _chosen_labels(*entry, found)] if chosen else found
    labels = _once_each(labels)
    _require_names(masks, found, labels if chosen else [], regions or ())
    structures = [Structure(name=label.name, labels=(label,)) for label in labels]
    if regions:
        structures = [_region(name, members or [name], labels) for name, members in regions.items()]

    def is_filled(structure: Structure) -> bool:
        return any(structure.holds(value, mask) for mask in masks for value in mask.values)

    filled = list(filter(is_filled, structures))
    if not filled and not any(set(mask.values) - {ignore} for mask in masks):
        raise InputError("every mask is empty, so there is nothing to learn. Check the column of masks.")
    if (options.structures or options.regions) and len(filled) < len(structures):
        empty = quoted_list(each.name for each in structures if each not in filled)
        raise InputError(f"{empty} is empty in every mask, so it cannot be learned. Leave it out.")
    used = {value for each in filled for label in each.labels for value in label.values}
    background = tuple(sorted({value for label in found for value in label.values} - used))
    draft = Labels(structures=tuple(filled), classes=(), values=(), background=background, ignore=ignore)
    _require_answer(masks, draft := draft.replace(missing=options.missing_structures))
    classes = sorted({within for mask in masks for within in draft.classes_in(mask).values()})
    if len(classes) > MAX_LABELS:
        raise InputError(
            f"the masks hold {len(classes)} labels or overlaps of labels, and the most is {MAX_LABELS}. Choose some"
            " with --structures."
        )
    draft = draft.replace(classes=tuple(classes))
    return draft.replace(values=_written_values(draft, masks))


def _found_labels(masks: Sequence[MaskContents], names: Mapping[int, str], ignore: int | None) -> list[Label]:
    """List what the masks hold: numbered labels by value, and then named ones by name. Equal names are one label."""
    numbered = [set(mask.values) - {ignore or 0} for mask in masks if mask.names is None]
    spelled = Counter(name for mask in masks for name in mask.names or ())
    filled = {structure_key(name): name for mask in masks for name in sorted(mask.filled)}
    values = sorted(set(names).union(*numbered))
    by_value = {value: names.get(value, str(value)) for value in values}
    has_one = len(set(names.values()) or filled) <= 1 and all(len(each) <= 1 for each in numbered)
    if has_one and set(values) <= set(BINARY):
        only = next(iter([*names.values(), *filled.values(), *map(str, values)]), None)
        by_value = dict.fromkeys(sorted({*values, *BINARY} - {ignore or 0}), only) if only else {}
    titles = {structure_key(name): name for name, _ in reversed(spelled.most_common())}
    titles |= {structure_key(name): name for name in names.values()}
    labels = list[Label]()
    for key in dict.fromkeys([*map(structure_key, by_value.values()), *sorted(titles)]):
        own = tuple(value for value, name in by_value.items() if structure_key(name) == key)
        name = titles.get(key, key)
        if not any(label.is_among([name]) for label in labels):  # Predictions call an unnamed value 'Label 1'.
            numbers = dict.fromkeys([*map(str, own), *[name] * name.isdecimal()])
            labels.append(Label(name=name, values=own, spellings=(name, *(f"label {each}" for each in numbers))))
    return labels


def _find(option: str, patterns: Sequence[str], labels: Sequence[Label]) -> list[Label]:
    """Give the labels that fit any of these names or numbers."""

    def fits(label: Label, pattern: str) -> bool:
        return (pattern.isdecimal() and int(pattern) in label.values) or matches(label.name, pattern)

    found = [label for label in labels if any(fits(label, each) for each in patterns)]
    # A spelling may be meant for later masks, but a mistyped number would turn part of a structure into background.
    unknown = [each for each in patterns if each.isdecimal() and not any(fits(label, each) for label in found)]
    if unknown := unknown if found else list(patterns):
        known = suggestion(unknown[0], (label.name for label in labels))
        raise InputError(f"{option}: no mask has {quoted_list(unknown)}. {known}")
    return found


def _chosen_labels(name: str, spellings: Sequence[str], found: Sequence[Label]) -> list[Label]:
    """Give the labels of one entry of `--structures`: those that fit its name, or else its spellings merged."""
    fitting = _find("--structures", spellings or [name], found)
    if not spellings:
        is_exact = len(fitting) == 1 and structure_key(fitting[0].name) == structure_key(name)
        return [fitting[0].replace(name=name)] if is_exact else fitting
    is_taken = any(label.is_among([name]) for label in found)
    names = [each for label in fitting for each in label.spellings] + [name] * (not is_taken)
    patterns = tuple(each for each in spellings if not each.isdecimal())
    values = tuple(value for label in fitting for value in label.values)
    return [Label(name=name, values=values, spellings=tuple(dict.fromkeys(names)), patterns=patterns)]


def _once_each(labels: Sequence[Label]) -> list[Label]:
    by_key: dict[str, Label] = {}
    for label in labels:
        if by_key.setdefault(structure_key(label.name), label).spellings != label.spellings:
            raise InputError(f"--structures gives two meanings to '{label.name}'. Rename one.")
    return list(by_key.values())


def _region(name: str, members: Sequence[str], labels: Sequence[Label]) -> Structure:
    found = dict.fromkeys(label for member in members for label in _find("--regions", [member], labels))
    return Structure(name=name, labels=tuple(found))


def _only(regions: Mapping[str, list[str]], chosen: Mapping[str, list[str]]) -> dict[str, list[str]]:
    labels = [Label(name=name) for name in regions]
    if any(chosen.values()):
        raise InputError("dataset.json has regions, and --structures only chooses among them. Give --regions.")
    return {each.name: regions[each.name] for name in chosen for each in _find("--structures", [name], labels)}


def _require_names(
    masks: Sequence[MaskContents], found: Sequence[Label], chosen: Sequence[Label], regions: Iterable[str]
) -> None:
    """Refuse numbers without names beside named masks, since nothing says which structure each of them is."""
    merged = {value for label in chosen if not label.name.isdecimal() for value in label.values}
    unnamed = [each.name for each in found if each.name.isdecimal() and each.values and not merged]
    known = {*map(structure_key, regions), *(structure_key(each) for at in unnamed for each in (at, f"label {at}"))}
    names = sorted({name for mask in masks for name in mask.filled if structure_key(name) not in known})
    if unnamed and names:
        raise InputError(
            f"some masks name their structures ({quoted_list(names)}), and others only number them"
            f" ({', '.join(unnamed)}). Name the numbers, as in --labels {unnamed[0]}={names[0]}."
        )


def _require_answer(masks: Sequence[MaskContents], labels: Labels) -> None:
    if (lacking := _count_lacking(masks, labels)) and not labels.missing:
        raise InputError(f"of {len(masks)} masks, {lacking}. {LACKING} To learn only some, list them in --structures.")


def _count_lacking(masks: Sequence[MaskContents], labels: Labels) -> str:
    lacking = Counter(
        name
        for mask in masks
        for name in dict.fromkeys(name for each in labels.structures for name in each.lacking(mask, labels.missing))
    )
    return ", ".join(f"{number} lack{'s' * (number == 1)} '{name}'" for name, number in lacking.most_common())


def _written_values(labels: Labels, masks: Sequence[MaskContents]) -> tuple[int, ...]:
    """Give each class the lowest value that is read as it, or else the value of its innermost structure."""
    known = {value for each in labels.structures for label in each.labels for value in label.values}
    occurring = {value for mask in masks if mask.names is None for value in mask.values}
    by_value = labels.classes_in(
        MaskContents(sorted(known, key=lambda value: (value not in occurring, value)), None, {})
    )
    exact = {within: value for value, within in reversed(by_value.items())}
    free = (value for value in count(1) if value not in {*known, *labels.background, labels.ignore})
    own = [
        next((value for label in each.labels for value in label.values), 0) or next(free) for each in labels.structures
    ]
    tops = innermost(labels.members)
    return tuple(exact.get(within, own[top]) for within, top in zip(labels.classes, tops, strict=True))


def describe_labels(masks: Sequence[MaskContents], labels: Labels) -> Iterator[str]:
    """Say what is learned, and what was made of the masks that lack a structure."""
    if labels.by_name:
        values: list[dict[int, None]] = [{} for _ in labels.structures]
        for value, within in sorted(zip(labels.values, labels.classes, strict=True)):
            for index in within:
                values[index][value] = None
        listed = (
            f"{each.title} ({', '.join(map(str, own))})" for each, own in zip(labels.structures, values, strict=True)
        )
        yield f"Structures, with their values in a predicted mask: {'; '.join(listed)}."
    if labels.members.sum(axis=1).max() > 1:
        yield "Structures overlap, and each is trained and scored as a whole."
    if labels.ignore:
        yield f"Voxels of value {labels.ignore} are unlabelled, and count in neither training nor scoring."
    if lacking := _count_lacking(masks, labels):
        meaning = "absent" if labels.missing == "absent" else "not drawn, and is neither trained on nor scored there"
        yield f"Of {len(masks)} masks, {lacking}. Each such structure counts as {meaning}."
    own = [label for each in labels.structures for label in each.labels]
    if empty := sum(
        any(label.is_among(mask.names or ()) > label.is_among(mask.filled) for label in own) for mask in masks
    ):
        yield f"{empty} mask(s) name a structure and leave it empty, which counts as absent."


def for_references(labels: Labels, options: MaskOptions, table: Path) -> Labels:
    """Adapt a model's labels to the masks of an external table, which may number or spell them in another way."""
    declared = declared_labels(table)
    own = [label for each in labels.structures for label in each.labels]
    given = {int(value): name for value, name in (options.labels or {}).items()}
    # A region may be spelled as a whole, unless one of its labels has its name.
    known = [*own, *(Label(name=each.name, spellings=(each.name,)) for each in labels.structures if each.is_region)]
    spellings = {label: more for name, more in (options.structures or {}).items() for label in _named(name, known)}
    regions = {} if given else declared.regions
    # A dataset.json lists all its labels. Only a model that has no names to compare them with goes by its numbers.
    has_names = bool(spellings) or not all(label.name.isdecimal() for label in own)
    has_regions = any(structure_key(each.name) in map(structure_key, regions) for each in labels.structures)
    is_declared = has_regions or (has_names and not all(name.isdecimal() for name in declared.names.values()))
    names = (declared.names if is_declared else {}) | given

    def adapted(label: Label) -> Label:
        label = label.replace(patterns=(*label.patterns, *spellings.get(label, ())))
        values = tuple(value for value, name in names.items() if label.is_among([name]))
        usual = () if is_declared else label.values or (BINARY if len(own) == 1 else ())
        return label.replace(values=values or tuple(value for value in usual if value not in names))

    def parts(structure: Structure) -> tuple[Label, ...]:
        whole = Label(name=structure.name, spellings=(structure.name,))
        whole = whole.replace(patterns=tuple(spellings.get(whole, ())))
        if values := [value for name, each in regions.items() if whole.is_among([name]) for value in each if value]:
            return (whole.replace(values=tuple(values)),)
        found = tuple(map(adapted, structure.labels))
        if not whole.patterns:
            return found
        values = [value for label in found for value in label.values] if all(each.values for each in found) else []
        return (whole.replace(values=tuple([at for at, name in names.items() if whole.is_among([name])] or values)),)

    return labels.replace(
        structures=tuple(each.replace(labels=parts(each)) for each in labels.structures),
        background=tuple({*labels.background, *names}),
        ignore=options.ignore_label or declared.ignore or (None if labels.ignore in names else labels.ignore),
        missing=options.missing_structures,
    )


def _named(name: str, labels: Sequence[Label]) -> list[Label]:
    if not (found := [label for label in labels if matches(label.name, name)]):
        raise InputError(f"--structures: the model has no '{name}'. {suggestion(name, (each.name for each in labels))}")
    return found
