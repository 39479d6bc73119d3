"""Classification, taught by another kind of scan (Zhang et al. 2023, arXiv 2307.02000)."""

from locum.tasks.classify.config import ClassifyConfig, ClassifySettings
from locum.tasks.contract import Task, lazy

TASK = Task(
    summary="Classify scans, taught by scans that the clinic lacks.",
    settings=ClassifySettings,
    read_data=lazy(__name__, "data.read_data"),
    make_plan=lazy(__name__, "plan.make_plan"),
    experiment=lazy(__name__, "method.experiment"),
    config=ClassifyConfig,
    network=lazy(__name__, "method.build_classifier"),
    predictor=lazy(__name__, "predict.ClassifyPredictor"),
    scorer=lazy(__name__, "metrics.ClassifyScorer"),
    score_external=lazy(__name__, "external.score_table"),
    write_demo=lazy(__name__, "demo.write_demo"),
)
