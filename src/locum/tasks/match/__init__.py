"""Registration of retinal photographs by learned keypoints, where a small CNN teaches a transformer (Nasser et al.)."""

from locum.tasks.contract import Task, lazy
from locum.tasks.match.config import MatchConfig, MatchSettings

TASK = Task(
    summary="Learn keypoints that register two photographs of a retina.",
    settings=MatchSettings,
    read_data=lazy(__name__, "data.read_data"),
    make_plan=lazy(__name__, "method.make_plan"),
    experiment=lazy(__name__, "method.experiment"),
    config=MatchConfig,
    network=lazy(__name__, "method.build_network"),
    predictor=lazy(__name__, "predict.MatchPredictor"),
    scorer=lazy(__name__, "metrics.MatchScorer"),
    write_demo=lazy(__name__, "demo.write_demo"),
    ensembles=False,  # The descriptors of different networks cannot be averaged.
)
