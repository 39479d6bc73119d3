"""plan.json: the first process to come writes it, and every later one is held to it."""

from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from locum import __version__
from locum.cohort.output import read_versioned, require_unused, write_json
from locum.errors import InputError
from locum.files import file_lock, partial_path
from locum.progress import Progress
from locum.report.pages import RUN_FORMAT
from locum.study.identity import require_same
from locum.study.planner import Plan, Scale, make_plan, scaled_plan
from locum.study.study import WORK, Study
from locum.tasks.arms import in_order
from locum.tasks.contract import Json
from locum.training.processes import describe_hardware, run_on_rank_zero

PLAN, LOCK = "plan.json", "plan.lock"
LIBRARIES = ("torch", "torchvision", "timm", "lightning-fabric", "monai", "numpy", "scipy", "scikit-image")


def earlier_plan(out: Path) -> Json | None:
    """That of the run in this folder. A folder that holds anything else is refused."""
    names = {path.relative_to(out) for path in out.glob("*")} | {
        path.relative_to(out) for path in out.glob(f"{WORK}/*")
    }
    if (out / PLAN).is_file():  # Looked for last: another job may be writing it now.
        plan = read_versioned(out / PLAN, RUN_FORMAT, "Choose another --out.")
        if "identity" in plan:
            return plan
    if out.is_file() or not names <= {Path(WORK), Path(WORK, LOCK), partial_path(Path(PLAN))}:
        require_unused(out)
    return None


def settle_plan(study: Study, identity: Json, started: float, progress: Progress) -> Plan:
    out = study.settings.out

    def write() -> None:
        is_new = not out.exists()
        try:
            with file_lock(study.work / LOCK, progress):
                if earlier := earlier_plan(out):
                    require_same(out, earlier["identity"], identity)
                plan = scaled_plan(study, Scale(**earlier["scale"])) if earlier else make_plan(study, started, progress)
                write_json(out / PLAN, _content(study, plan, identity, earlier or {}))
        except (InputError, KeyboardInterrupt):
            if not (out / PLAN).exists():  # A refused run leaves nothing.
                with suppress(OSError):
                    (study.work / LOCK).unlink(missing_ok=True)
                    for folder in (study.work, out)[: 1 + is_new]:
                        folder.rmdir()
            raise

    run_on_rank_zero(study.fabric, write)
    return scaled_plan(study, Scale(**read_versioned(out / PLAN, RUN_FORMAT, "")["scale"]))


def _content(study: Study, plan: Plan, identity: Json, earlier: Json) -> Json:
    splits, scored = study.splits, dict.fromkeys(arm.cohort for arm in study.arms)
    arms = {arm.name: [stage.name for stage in in_order([arm.stage])] for arm in study.arms}
    return {
        "format": RUN_FORMAT,
        "task": study.task,
        "settings": study.settings.model_dump(mode="json", by_alias=True),
        "choices": study.experiment.choices(study.stages),
        "arms": earlier.get("arms", {}) | arms,
        "steps": earlier.get("steps", {}) | {stage.name: count for stage, count in plan.steps.items()},
        "scale": asdict(plan.scale),
        "estimated_seconds": plan.seconds,
        "hardware": describe_hardware(study.fabric),
        "versions": {"locum": __version__} | {name: version(name) for name in LIBRARIES},
        "folds": [
            {name: {case.row.case: splits.fold(case, repeat) for case in splits.cohorts[name]} for name in scored}
            for repeat in range(study.settings.repeats)
        ],
        "fold_names": splits.names,
        "identity": identity,
    }
