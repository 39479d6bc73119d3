"""Runs a study, from its settings to its report. The same call resumes one that was stopped."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from locum.cohort.cache import Cache
from locum.cohort.output import write_json
from locum.errors import Problems
from locum.files import file_lock
from locum.model.manifest import Location
from locum.progress import Progress, duration
from locum.report.pages import write_report
from locum.report.summary import summary
from locum.study import folder
from locum.study.comparisons import choose_model, compare_arms
from locum.study.crossvalidation import Trained, collect, cross_fit, final_decision, train_arms
from locum.study.findings import describe_study, reading_notices
from locum.study.identity import identify_data, identify_settings, read_contents, require_same
from locum.study.initial import require_unseen, with_initial_settings
from locum.study.planner import Plan
from locum.study.plans import earlier_plan, settle_plan
from locum.study.splits import Splits
from locum.study.study import Study, choose_arms
from locum.tasks import find_task
from locum.tasks.contract import Json
from locum.tasks.settings import StudySettings
from locum.training.hardware import find_device, handle_oom
from locum.training.processes import describe_hardware, handle_lost_process, is_rank_zero, make_fabric

CACHE = "locum-cache"


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: Json  # Empty while other folds are unfinished, and in all processes of a job but the first.

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def __repr__(self) -> str:
        """What a notebook shows, in place of every curve's points."""
        return f"{summary(self.metrics)}\n\nReport: {self.report}" if self.metrics else f"Unfinished: {self.folder}"


def train(
    task: str,
    table: Location | None = None,
    *,
    config: Location | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Run:
    """Runs a study. The settings are those of `locum train TASK`, with underscores for hyphens.

    It gives a run with `metrics`, and the paths `folder`, `model` and `report`.
    """
    gathered = find_task(task).settings.gather(settings | {"table": table}, Path(config) if config else None)
    return run_study(task, gathered, progress or Progress(), monotonic())


def run_study(task: str, settings: StudySettings, progress: Progress, started: float, note: str = "") -> Run:
    """`started` is when the budget began, by the monotonic clock. A `note` goes at the top of the report."""
    progress = progress if is_rank_zero() else Progress()
    with handle_lost_process(), handle_oom():
        study = open_study(task, settings, progress)
        plan = prepare_study(study, started, progress)
        _announce(study, plan, progress)
        train_arms(study, plan, progress)
        if not study.fabric.is_global_zero:
            return Run(settings.out, {})
        with file_lock(study.work / "report.lock", progress):
            trained, unfinished = collect(study)
            if unfinished:
                progress.say(f"Still to finish: fold {', '.join(map(str, unfinished))}. The last writes the report.")
            return Run(settings.out, {} if unfinished else _conclude(study, plan, trained, note, progress))


def open_study(task: str, settings: StudySettings, progress: Progress) -> Study:
    problems, earlier = Problems(), None
    settings = with_initial_settings(task, settings)
    with problems.collecting():
        earlier = earlier_plan(settings.out)
    with problems.collecting():
        hardware = "gpu" if find_device(settings.device).type == "cuda" else "cpu"
        planned_for = earlier["settings"]["plan_for"] if earlier else hardware
        settings = settings.model_copy(update={"plan_for": settings.plan_for or planned_for})
    if earlier:
        require_same(settings.out, earlier["identity"], {"settings": identify_settings(task, settings)})
    experiment = find_task(task).experiment(settings, problems, progress)
    with problems.collecting():
        arms = choose_arms(experiment.arms, settings.arms, earlier["arms"] if earlier else ())
    with problems.collecting():
        splits = Splits.of(experiment, settings)
    problems.raise_any()
    study = Study(task, settings, experiment, arms, splits, make_fabric(settings.device, settings.precision))
    splits.require_cases(study.stages)
    require_unseen(study)
    return study


def prepare_study(study: Study, started: float, progress: Progress) -> Plan:
    settings, contents = study.settings, read_contents(study.experiment, progress)
    identity = {"settings": identify_settings(study.task, settings), "data": identify_data(study, contents)}
    if earlier := earlier_plan(settings.out):
        require_same(settings.out, earlier["identity"], identity)
    cache = Cache(settings.cache or settings.out.absolute().parent / CACHE, contents)
    progress.say(f"Prepared scans are kept in {cache.folder}, for other studies too. They are patient data.")
    study.experiment.prepare(study.stages, cache, progress)
    return settle_plan(study, identity, started, progress)


def _conclude(study: Study, plan: Plan, trained: Trained, note: str, progress: Progress) -> Json:
    progress.begin("Writing the model and the report", 2)
    outcomes = {arm: cross_fit(study, arm, trained) for arm in study.arms if study.splits.tests}
    folder.write_out_of_fold(study, outcomes)
    comparisons = compare_arms(study, outcomes)
    arm, reason = choose_model(study, comparisons)
    findings = describe_study(study, plan, trained, outcomes, comparisons) | {
        "notice": f"{note} {study.experiment.notice}".strip(),
        "model": {"arm": arm.name, "networks": study.saved_networks, "reason": reason},
    }
    manifest = folder.write_model(study, arm, final_decision(study, arm, trained), findings, progress)
    progress.advance()
    folder.write_gallery(study, manifest, trained, outcomes)
    write_json(study.settings.out / "metrics.json", findings)
    write_report(study.settings.out)
    progress.advance()
    return findings


def _announce(study: Study, plan: Plan, progress: Progress) -> None:
    for name, cases in study.splits.used(study.stages).items():
        patients = {study.splits.patients.of[case] for case in cases}
        progress.say(f"{name.capitalize()}: {len(cases)} cases of {len(patients)} patients.")
    if study.splits.names:
        folds = ", ".join(f"{number} tests '{name}'" for number, name in enumerate(study.splits.names))
        progress.say(f"Folds by {study.settings.split_by}: {folds}.")
    if left_out := study.experiment.left_out:
        progress.say(f"Left out of a stage for an empty cell or their size: {len(left_out)} cases (see cases.html).")
    for notice, count in Counter(notice for *_, notice in reading_notices(study)).items():
        progress.say(f"Notice for {count} scan(s): {notice} (see cases.html).")
    estimate = f" It should take about {duration(plan.seconds)}." if plan.seconds else ""
    progress.say(
        f"Training {', '.join(arm.name for arm in study.arms)} on {describe_hardware(study.fabric)}.{estimate}"
    )
