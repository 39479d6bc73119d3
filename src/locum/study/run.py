"""Runs a study, from its settings to its report."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from locum.cohort.cache import Cache
from locum.cohort.output import create, require_unused, write_json
from locum.errors import Problems
from locum.model.saved import Location
from locum.progress import Progress, duration
from locum.report.pages import write_report
from locum.study import folder
from locum.study.comparisons import choose_model, compare_arms, model_candidates
from locum.study.crossvalidation import cross_fit, final_decision, train_arms
from locum.study.findings import describe_study, reading_notices
from locum.study.planner import Plan, make_plan
from locum.study.splits import Splits
from locum.study.study import Study, choose_arms
from locum.tasks import find_task
from locum.tasks.contract import Json
from locum.tasks.settings import StudySettings
from locum.training.hardware import describe, find_device, make_fabric


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: Json

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def train(
    task: str,
    table: Location | None = None,
    *,
    config: Location | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Run:
    """Runs a study. The settings are those of `locum train TASK`, with underscores for hyphens."""
    gathered = find_task(task).settings.gather(settings | {"table": table}, Path(config) if config else None)
    return run_study(task, gathered, progress or Progress(), monotonic())


def run_study(task: str, settings: StudySettings, progress: Progress, started: float, note: str = "") -> Run:
    """`started` is when the budget began, by the monotonic clock. A `note` goes at the top of the report."""
    study = open_study(task, settings, progress)
    with _workspace(settings.out) as work:
        study.experiment.prepare(study.stages, Cache(work / "cache"), progress)
        plan = make_plan(study, started, progress)
        folder.write_plan(study, plan)
        _announce(study, plan, progress)

        networks = {arm: work / arm.name for arm in model_candidates(study.arms)}
        trained = train_arms(study, plan, networks, progress)

        progress.begin("Writing the model and the report", 2)
        outcomes = {arm: cross_fit(study, arm, trained) for arm in study.arms if study.splits.tests}
        folder.write_out_of_fold(study, outcomes)
        comparisons = compare_arms(study, outcomes)
        arm, reason = choose_model(study, comparisons)
        findings = describe_study(study, plan, trained, outcomes, comparisons)
        findings |= {
            "notice": f"{note} {study.experiment.notice}".strip(),
            "model": {"arm": arm.name, "networks": study.saved_networks, "reason": reason},
        }
        manifest = folder.write_model(study, arm, networks[arm], final_decision(study, arm, trained), findings)
        write_json(settings.out / "metrics.json", findings)
        write_report(settings.out)
        progress.advance()
        folder.write_gallery(study, manifest, trained, outcomes)
        progress.advance()
    return Run(settings.out, findings)


def open_study(task: str, settings: StudySettings, progress: Progress) -> Study:
    problems = Problems()
    with problems.gathering():
        require_unused(settings.out)
    with problems.gathering():
        find_device(settings.device)
    experiment = find_task(task).experiment(settings, problems, progress)
    with problems.gathering():
        arms = choose_arms(experiment.arms, settings.arms)
    with problems.gathering():
        splits = Splits.of(experiment, settings)
    problems.raise_any()
    study = Study(task, settings, experiment, arms, splits, make_fabric(settings.device, settings.precision))
    splits.require_cases(study.stages)
    return study


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    """Room for the cache, which holds patient data and so does not outlive the run. A refused run leaves nothing."""
    is_new = not out.exists()
    create(out)
    try:
        with TemporaryDirectory(prefix="work-", dir=out) as work:
            yield Path(work)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _announce(study: Study, plan: Plan, progress: Progress) -> None:
    for name, cases in study.splits.used(study.stages).items():
        patients = {study.splits.patients.of[case] for case in cases}
        progress.say(f"{name.capitalize()}: {len(cases)} cases of {len(patients)} patients.")
    if left_out := study.experiment.left_out:
        progress.say(f"Left out of a stage for an empty cell or their size: {len(left_out)} cases (see cases.html).")
    for notice, count in Counter(notice for *_, notice in reading_notices(study)).items():
        progress.say(f"Notice for {count} scan(s): {notice} (see cases.html).")
    estimate = f" It should take about {duration(plan.seconds)}." if plan.seconds else ""
    progress.say(f"Training {', '.join(arm.name for arm in study.arms)} on {describe(study.fabric)}.{estimate}")
