"""Lesion detection by comparing a scan with the healthy image that a generator expects (Yu et al., ISMRM 2023)."""

from locum.tasks.anomaly.config import AnomalyConfig, AnomalySettings
from locum.tasks.contract import Task, lazy

TASK = Task(
    summary="Find lesions, having learned only what healthy slices look like.",
    settings=AnomalySettings,
    read_data=lazy(__name__, "data.read_data"),
    make_plan=lazy(__name__, "plan.make_plan"),
    experiment=lazy(__name__, "method.experiment"),
    config=AnomalyConfig,
    network=lazy(__name__, "method.build_generator"),
    predictor=lazy(__name__, "predict.AnomalyPredictor"),
    scorer=lazy(__name__, "metrics.AnomalyScorer"),
    write_demo=lazy(__name__, "demo.write_demo"),
    helper="generator",
)
