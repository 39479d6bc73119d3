"""Runs a study, from its settings to its report. The same call resumes one that was stopped."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from locum.cohort.cache import Cache
from locum.cohort.output import create_folder, require_unused, write_json
from locum.cohort.patients import describe_ids
from locum.cohort.table import normalised_name
from locum.errors import InputError, Problems, suggestion
from locum.files import file_lock, write_bytes
from locum.model.manifest import Location
from locum.preprocessing.plan import MODALITY_NAMES, Entry, Plan
from locum.preprocessing.planner import Planner, flattened
from locum.progress import Progress, duration
from locum.report.pages import write_report
from locum.report.summary import summary
from locum.study import folder, out_of_fold
from locum.study.budget import Budget, Scale, describe_cut, scaled_budget
from locum.study.comparisons import choose_model, compare_arms, require_usable_margin
from locum.study.crossvalidation import Trained, collect, cross_fit, final_operating_point, train_arms
from locum.study.findings import describe_study, left_out, reading_notices
from locum.study.identity import identify_data, identify_settings, read_contents, require_same
from locum.study.plan_file import STUDY_FILE, earlier_plan, settle_budget
from locum.study.plan_text import explain_plan, plan_table, study_toml
from locum.study.saved_models import open_teacher, require_unseen, with_inherited_settings
from locum.study.splits import Splits
from locum.study.study import Study, choose_arms
from locum.tasks import find_task
from locum.tasks.contract import Json
from locum.tasks.settings import StudySettings
from locum.tasks.stages import in_order
from locum.training.hardware import find_device, handle_oom
from locum.training.processes import describe_hardware, handle_lost_process, is_rank_zero, make_fabric

CACHE = "locum-cache"


@dataclass(frozen=True)
class Run:
    """The result of `locum.train`."""

    folder: Path
    metrics: Json  # It is empty after a dry run, while other folds are unfinished, and in all processes but the first.
    plan: str = ""  # After a dry run, every choice with its reason.

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def __repr__(self) -> str:
        """Show the verdict or the plan in a notebook, in place of every curve's points."""
        unfinished = self.plan or f"Unfinished: {self.folder}"
        return f"{summary(self.metrics)}\n\nReport: {self.report}" if self.metrics else unfinished


def train(
    task: str,
    table: Location | None = None,
    *,
    config: Location | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Run:
    """Run a study, or resume it, and give a run with `metrics` and the paths `folder`, `model` and `report`.

    Args:
        task: `classify`, `segment`, `anomaly`, `match`, `pretrain`, or a task of your own.
        table: The table of cases.
        config: A TOML file of settings, such as the study.toml of a dry run.
        progress: `locum.Lines()` prints progress. By default nothing is printed.
        settings: The options of `locum train TASK`, with underscores. `plan` overrides the plan, as nested dicts.
    """
    gathered = find_task(task).settings.gather(settings | {"table": table}, Path(config) if config else None)
    return run_study(task, gathered, progress or Progress(), monotonic())


def run_study(task: str, settings: StudySettings, progress: Progress, started: float, note: str = "") -> Run:
    """Run a study whose `--minutes` count from the monotonic time `started`. A `note` goes at the top of the report."""
    progress = progress if is_rank_zero() else Progress()
    with handle_lost_process(), handle_oom():
        study = open_study(task, settings, progress)
        if settings.dry_run:
            return _dry_run(study, progress)
        budget = prepare_study(study, started, progress)
        _announce(study, progress)
        estimate = f" It should take about {duration(budget.seconds)}." if budget.seconds else ""
        estimate += " --minutes sets a limit." * ((budget.seconds or 0) > 3600 and not settings.minutes)
        arms = ", ".join(arm.name for arm in study.arms)
        progress.say(f"Training {arms} on {describe_hardware(study.fabric)}.{estimate}")
        if cut := describe_cut(study, budget):
            progress.say(cut)
        train_arms(study, budget, progress)
        if not study.fabric.is_global_zero:
            return Run(settings.out, {})
        with file_lock(study.work / "report.lock", progress):
            trained, unfinished = collect(study)
            if unfinished:
                progress.say(f"Still to finish: fold {', '.join(map(str, unfinished))}. The last writes the report.")
            return Run(settings.out, {} if unfinished else _conclude(study, budget, trained, note, progress))


def open_study(name: str, settings: StudySettings, progress: Progress) -> Study:
    """Read and check the data, make the plan, and assign the folds. Nothing is written."""
    task, problems, earlier = find_task(name), Problems(), None
    settings, teacher = open_teacher(name, with_inherited_settings(settings))
    with problems.collecting():
        require_unused(settings.out) if settings.dry_run else (earlier := earlier_plan(settings.out))
    with problems.collecting():
        hardware = "gpu" if find_device(settings.device).type == "cuda" else "cpu"
        planned_for = earlier["settings"]["plan_for"] if earlier else hardware
        settings = settings.model_copy(update={"plan_for": settings.plan_for or planned_for})
    if earlier:
        require_same(settings.out, earlier["identity"], {"settings": identify_settings(name, settings)})
        if settings.repeats < (done := earlier["settings"]["repeats"]):
            raise InputError(
                f"{settings.out} has {done} repeats, and its report must count them all. Give --repeats {done}."
            )
    data = task.read_data(settings, teacher, problems, progress)

    options = settings.model_dump(by_alias=True, exclude_unset=True)
    planner = Planner(settings.preset == "paper", options, dict(flattened(settings.plan)))
    plan = task.make_plan(settings, data, planner)
    planner.require_known_overrides(plan)
    read = [normalised_name(entry.path[-2]) for entry in _modalities(plan)]
    if unknown := [column for column in settings.modality or () if normalised_name(column) not in read]:
        raise InputError(f"--modality: this study has no such input as '{unknown[0]}'. {suggestion(unknown[0], read)}")
    experiment = task.experiment(settings, data, plan)
    with problems.collecting():
        arms = choose_arms(experiment.arms, settings.arms, earlier["arms"] if earlier else ())
    with problems.collecting():
        splits = Splits.of(experiment, settings)
    problems.raise_any()

    stages = in_order(arm.stage for arm in arms)
    splits.require_cases(stages)
    # Cases that are only scored are preprocessed too, so that their faults show before training.
    needed = dict.fromkeys([*(name for stage in stages for name in stage.cohorts), *(arm.cohort for arm in arms)])
    recipes = {case: recipe for name in needed for case in splits.cohorts[name] if (recipe := experiment.recipe(case))}
    cache_folder = settings.cache or settings.out.absolute().parent / CACHE
    cache = Cache(cache_folder, read_contents(experiment.data, progress), recipes)
    fabric = make_fabric(settings.device, settings.precision)
    study = Study(name, task, settings, plan, planner, experiment, arms, splits, cache, fabric)
    require_unseen(study)
    require_usable_margin(study.scorer(), settings.margin)
    return study


def prepare_study(study: Study, started: float, progress: Progress) -> Budget:
    """Fetch the initial weights, fill the cache, fix each stage's steps, and write plan.json."""
    settings, problems = study.settings, Problems()
    identity = {"settings": identify_settings(study.task_name, settings), "data": identify_data(study)}
    if earlier := earlier_plan(settings.out):
        require_same(settings.out, earlier["identity"], identity)
    progress.say(f"Preprocessed scans are kept in {study.cache.folder}. They are patient data; see 'locum prune'.")
    for network in dict.fromkeys(stage.network for stage in study.stages):
        with problems.collecting():
            network()
    with problems.collecting():
        study.cache.fill(progress)
    problems.raise_any()
    return settle_budget(study, identity, started, progress)


def _dry_run(study: Study, progress: Progress) -> Run:
    _announce(study, progress)
    create_folder(out := study.settings.out)
    write_bytes(out / STUDY_FILE, study_toml(study).encode())
    return Run(out, {}, explain_plan(study, scaled_budget(study, Scale(1, {}, 0)).steps))


def _conclude(study: Study, budget: Budget, trained: Trained, note: str, progress: Progress) -> Json:
    out_of_fold.write_masks(study, trained, progress)
    progress.begin("Writing the model and the report", 2)
    outcomes = {arm: cross_fit(study, arm, trained) for arm in study.arms if study.splits.tests}
    out_of_fold.write_results(study, outcomes)
    comparisons = compare_arms(study, outcomes)
    arm, reason = choose_model(study, comparisons)
    findings = describe_study(study, budget, trained, outcomes, comparisons)
    findings["notice"] = f"{note} {study.experiment.data.notice}".strip()
    by_arm = {}
    for each in study.arms:
        point = final_operating_point(study, each.variant_of or each, trained)
        chosen = plan_table(point).get("general")
        by_arm[each] = findings | {
            "model": {"arm": each.name, "networks": study.saved_networks(each), "reason": reason * (each is arm)},
            "plan": plan_table(study.plan) | ({"operating point of the saved model": chosen} if chosen else {}),
        }
        folder.describe_arm(study, each, each.config.replace(operating_point=point), by_arm[each])
    findings = by_arm[arm]
    folder.write_model(study, arm, progress)
    progress.advance()
    folder.write_gallery(study, arm, trained, outcomes)
    write_json(study.settings.out / "metrics.json", findings, public=True)
    write_report(study.settings.out)
    progress.advance()
    return findings


def _modalities(plan: Plan) -> list[Entry]:
    return [entry for entry in plan.entries() if entry.path[-1] == "modality"]


def _announce(study: Study, progress: Progress) -> None:
    stated = {each.path[-2]: (MODALITY_NAMES[each.value], each.path) for each in _modalities(study.plan)}
    for column, (name, path) in stated.items():
        progress.say(f"Modality of '{column}': {name}. {study.planner.reasons[path]}")
    for line in study.experiment.data.summary:
        progress.say(line)
    for name, cases in study.splits.used(study.stages).items():
        patients = {study.splits.patients.of[case] for case in cases}
        progress.say(f"{name.capitalize()}: {len(cases)} cases of {len(patients)} patients.")
    progress.say(describe_ids(study.splits.patients.of))
    if study.splits.names:
        folds = ", ".join(f"{number} tests '{name}'" for number, name in enumerate(study.splits.names))
        progress.say(f"Folds by {study.settings.split_by}: {folds}.")
    if study.settings.splits:
        progress.say(f"The {study.splits.folds} folds are those of {study.settings.splits}.")
    for (table, reason), count in Counter((each.table, each.reason) for each in left_out(study)).items():
        progress.say(f"Left out of {table}: {count} case(s) ({reason}).")
    for notice, count in Counter(notice for *_, notice in reading_notices(study)).items():
        progress.say(f"Notice for {count} scan(s): {notice} (see cases.html).")
