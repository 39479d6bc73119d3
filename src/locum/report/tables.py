"""The report's tables as rows for CSV files. They come from metrics.json alone, so no row is a patient's."""

from collections.abc import Iterator, Mapping
from typing import Any

from locum.evidence.verdict import finding
from locum.tasks.contract import Json


def overall_metrics(findings: Mapping[str, Any]) -> dict[str, str]:
    """Give the names of the metrics that are of no single structure or class."""
    own = {key for keys in findings.get("by_class", {}).values() for key in keys.values()}
    return {key: name for key, name in findings["metric_names"].items() if key not in own}


def class_metrics(findings: Mapping[str, Any]) -> dict[str, str]:
    """Give the names of the overall metrics that structures or classes have their own figures for."""
    keys = dict.fromkeys(key for keys in findings.get("by_class", {}).values() for key in keys)
    return {key: findings["metric_names"].get(key, key) for key in keys}


def make_tables(findings: Json) -> dict[str, list[Json]]:
    """Give the rows of every table by the name of its file. A table that does not apply has none."""
    tables = {
        "results": _results,
        "by-class": _by_class,
        "differences": _differences,
        "subgroups": _subgroups,
        "cohort": _cohort,
        "confusion-matrix": _confusion,
        "predictive-values": _predictive_values,
        "volume-agreement": _agreement,
    }
    return {name: list(rows(findings)) for name, rows in tables.items()}


def _cells(figure: Json, *more: str) -> Json:
    return {key: figure.get(key) for key in ("value", "low", "high", *more)}


def _results(findings: Json) -> Iterator[Json]:
    for arm, figures in findings["arms"].items():
        for key, name in overall_metrics(findings).items():
            about = {"arm": arm, "cases": findings["arm_details"][arm]["cases"], "metric": key, "name": name}
            yield about | _cells(figures[key], "fold_mean", "fold_sd")


def _by_class(findings: Json) -> Iterator[Json]:
    for name, keys in findings["by_class"].items():
        for arm, figures in findings["arms"].items():
            for metric, key in keys.items():
                yield {findings["class_noun"]: name, "arm": arm, "metric": metric} | _cells(figures[key])


def _differences(findings: Json) -> Iterator[Json]:
    for comparison, figures in findings["comparisons"].items():
        for key, name in findings["metric_names"].items():
            row = {"comparison": comparison, "metric": key, "name": name} | _cells(figures[key], "p", "p_unadjusted")
            # Only of the main metric is it known that more is better.
            found = finding(figures[key], findings["margin"]) if key == findings["main_metric"] else ""
            yield row | {"confidence": figures[key].get("confidence", 0.95), "finding": found}


def _subgroups(findings: Json) -> Iterator[Json]:
    metrics = overall_metrics(findings)
    for column, groups in findings["subgroups"].items():
        for name, group in groups.items():
            about = {"column": column, "group": name, "cases": group["cases"], "patients": group["patients"]}
            for arm, figures in group["arms"].items():
                yield from (about | {"arm": arm, "metric": key} | _cells(figures[key]) for key in metrics)


def _cohort(findings: Json) -> Iterator[Json]:
    table = findings["characteristics"] or {"rows": []}
    for row in table["rows"]:
        columns = ["all", *(f"stratum: {name}" for name in table["columns"][1:])]
        yield {"characteristic": row["name"]} | dict(zip(columns, row["cells"], strict=True))


def _confusion(findings: Json) -> Iterator[Json]:
    for arm, confusion in findings["confusion"].items():
        for truth, counts in zip(confusion["classes"], confusion["counts"], strict=True):
            for predicted, count in zip(confusion["classes"], counts, strict=True):
                yield {"arm": arm, "reference": truth, "predicted": predicted, "cases": f"{count:.10g}"}


def _predictive_values(findings: Json) -> Iterator[Json]:
    for arm, confusion in findings["confusion"].items():
        for name, figures in confusion["predictive_values"].items():
            yield from ({"arm": arm, "class": name, "metric": key} | _cells(each) for key, each in figures.items())


def _agreement(findings: Json) -> Iterator[Json]:
    for each in findings["agreement"]:
        about = {"structure": each["structure"] or "(all)", "arm": each["arm"], "cases": each["cases"]}
        for key, name in (("bias", "bias_ml"), ("lower", "lower_limit_ml"), ("upper", "upper_limit_ml")):
            yield about | {"metric": name} | _cells(each[key])
