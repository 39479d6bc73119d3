"""Writes plan.json. The first process to arrive fixes the steps, and every later one is held to them."""

from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from locum import __version__
from locum.cohort.output import create_folder, read_versioned, require_unused, write_json
from locum.errors import InputError
from locum.files import file_lock, partial_path
from locum.progress import Progress
from locum.report.pages import RUN_FORMAT
from locum.study.budget import Budget, Scale, make_budget, scaled_budget
from locum.study.identity import require_same
from locum.study.study import WORK, Study
from locum.tasks.contract import Json
from locum.tasks.stages import in_order
from locum.training.processes import describe_hardware, run_on_rank_zero

PLAN, LOCK, STUDY_FILE = "plan.json", "plan.lock", "study.toml"
LIBRARIES = ("torch", "torchvision", "timm", "lightning-fabric", "monai", "numpy", "scipy", "scikit-image")


def earlier_plan(out: Path) -> Json | None:
    """Read plan.json if the folder holds a run. Refuse a folder that holds anything else, except a dry run's file."""
    names = {path.relative_to(out) for pattern in ("*", f"{WORK}/*") for path in out.glob(pattern)}
    if (out / PLAN).is_file():  # This is checked last, since another job may be writing it now.
        plan = read_versioned(out / PLAN, RUN_FORMAT, "Choose another --out.")
        if "identity" in plan:
            return plan
    if out.is_file() or not names <= {Path(WORK), Path(WORK, LOCK), partial_path(Path(PLAN)), Path(STUDY_FILE)}:
        require_unused(out)
    return None


def settle_budget(study: Study, identity: Json, started: float, progress: Progress) -> Budget:
    """Give the run's budget: that of plan.json, which is made first if no process has made it yet."""
    out = study.settings.out

    def write() -> None:
        is_new = not out.exists()
        try:
            create_folder(study.work, private=True)
            with file_lock(study.work / LOCK, progress):
                if earlier := earlier_plan(out):
                    require_same(out, earlier["identity"], identity)
                    budget = scaled_budget(study, Scale(**earlier["scale"]))
                else:
                    budget = make_budget(study, started, progress)
                write_json(out / PLAN, _content(study, budget, identity, earlier or {}))
        except (InputError, KeyboardInterrupt):
            if not (out / PLAN).exists():  # A refused run leaves nothing behind.
                with suppress(OSError):
                    (study.work / LOCK).unlink(missing_ok=True)
                    for folder in (study.work, out)[: 1 + is_new]:
                        folder.rmdir()
            raise

    run_on_rank_zero(study.fabric, write)
    return scaled_budget(study, Scale(**read_versioned(out / PLAN, RUN_FORMAT, "")["scale"]))


def _content(study: Study, budget: Budget, identity: Json, earlier: Json) -> Json:
    splits, scored = study.splits, dict.fromkeys(arm.cohort for arm in study.arms)
    arms = {arm.name: [stage.name for stage in in_order([arm.stage])] for arm in study.arms}
    return {
        "format": RUN_FORMAT,
        "task": study.task_name,
        "settings": study.settings.model_dump(mode="json", by_alias=True),
        "choices": {".".join(entry.path): entry.value for entry in study.plan.entries()},
        "reasons": {".".join(path): reason for path, reason in study.planner.reasons.items()},
        "arms": earlier.get("arms", {}) | arms,
        "steps": earlier.get("steps", {}) | {stage.name: count for stage, count in budget.steps.items()},
        "scale": asdict(budget.scale),
        "estimated_seconds": budget.seconds,
        "hardware": describe_hardware(study.fabric),
        "versions": {"locum": __version__} | {name: version(name) for name in LIBRARIES},
        "folds": [
            {name: {case.row.case: splits.fold(case, repeat) for case in splits.cohorts[name]} for name in scored}
            for repeat in range(study.settings.repeats)
        ],
        "fold_names": splits.names,
        "identity": identity,
    }
