"""A plain-text summary of the verdict and each arm's main metric, overall and for each structure or class."""

from collections.abc import Mapping, Sequence
from typing import Any


def summary(findings: Mapping[str, Any]) -> str:
    main, arms = findings["main_metric"], findings["arms"]
    name, tested = findings["metric_names"][main], [arm for arm in arms if arms[arm][main]["value"] is not None]
    overall = [[arm, f"{name} {_figure(arms[arm][main])}"] for arm in tested]
    by_class = [
        [own, *(_figure(arms[arm][keys[main]]) for arm in tested)]
        for own, keys in findings.get("by_class", {}).items()
        if main in keys and tested
    ]
    by_class = [[f"{name} by {findings['class_noun']}", *tested], *by_class] if by_class else []
    verdict = f"{findings['verdict']['headline']}. {findings['verdict']['explanation']}"
    return "\n\n".join(filter(None, [verdict, _aligned(overall), _aligned(by_class), findings["notice"]]))


def _figure(figure: Mapping[str, float | None]) -> str:
    if figure["value"] is None:
        return "-"
    has_interval = None not in (figure["low"], figure["high"])
    return f"{figure['value']:.3f}" + (f" ({figure['low']:.3f} to {figure['high']:.3f})" if has_interval else "")


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    # A name from the user's files must not move the cursor, or break the line.
    rows = [["".join(each if each.isprintable() else " " for each in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)
