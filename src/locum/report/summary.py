"""A plain-text summary of the verdict and each arm's main metric."""

from collections.abc import Mapping
from typing import Any


def summary(findings: Mapping[str, Any]) -> str:
    main, width = findings["main_metric"], max(map(len, findings["arms"]), default=0)
    table = [
        f"  {arm:<{width}}  {findings['metric_names'][main]} {one['value']:.3f} ({one['low']:.3f} to {one['high']:.3f})"
        for arm, metrics in findings["arms"].items()
        if (one := metrics[main])["value"] is not None
    ]
    verdict = f"{findings['verdict']['headline']}. {findings['verdict']['explanation']}"
    return "\n\n".join(filter(None, [verdict, "\n".join(table), findings["notice"]]))
