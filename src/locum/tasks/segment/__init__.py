"""Segmentation from the sequences that a clinic has, taught by a network that read more (Li et al., ISMRM 2020)."""

from locum.tasks.contract import Task, lazy
from locum.tasks.segment.config import SegmentConfig, SegmentSettings

TASK = Task(
    summary="Segment from one sequence, taught by several.",
    settings=SegmentSettings,
    read_data=lazy(__name__, "data.read_data"),
    make_plan=lazy(__name__, "plan.make_plan"),
    experiment=lazy(__name__, "method.experiment"),
    config=SegmentConfig,
    network=lazy(__name__, "method.build_segmenter"),
    predictor=lazy(__name__, "predict.SegmentPredictor"),
    scorer=lazy(__name__, "metrics.SegmentScorer"),
    score_external=lazy(__name__, "external.score_masks"),
    write_demo=lazy(__name__, "demo.write_demo"),
)
