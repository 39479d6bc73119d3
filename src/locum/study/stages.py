"""Trains each stage exactly once and stores its network, even if jobs are killed or share the run folder."""

import json
import signal
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

import torch
from safetensors.torch import load
from torch import Tensor, nn

from locum.errors import StorageError, error_location
from locum.files import file_lock, partial_path, read_checksummed, write_checksummed
from locum.inference.sliding_window import Network
from locum.interruption import Stopped, defer_signals
from locum.networks.arrays import as_function
from locum.progress import Progress
from locum.study.budget import Budget
from locum.study.splits import Split
from locum.study.study import Study
from locum.tasks.stages import Arm, SavedNetwork, Stage
from locum.training.hardware import handle_oom, to_device
from locum.training.loop import Trainer
from locum.training.processes import any_process, run_on_rank_zero
from locum.training.weights import safetensors_bytes

CHECKPOINT_SECONDS = 30.0
RECORD = "/record"  # No tensor of a network has such a name.


@dataclass(frozen=True)
class Record:
    """How a stage's training went. It is stored beside the weights."""

    losses: list[float]
    seconds: float
    notes: list[str]


def stage_file(study: Study, stage: Stage, split: Split, ending: str = "network") -> Path:
    place = "all" if stage.once else f"{split.repeat}-{split.fold}"
    return study.work / f"{place}-{stage.name}.{ending}"


def read_stage(path: Path) -> tuple[dict[str, Tensor], Record] | None:
    if (content := read_checksummed(path)) is None:
        return None
    tensors = load(content)
    return tensors, Record(**json.loads(tensors.pop(RECORD).numpy().tobytes()))


def _write_stage(path: Path, tensors: Mapping[str, Tensor], record: Record) -> None:
    encoded = torch.frombuffer(bytearray(json.dumps(asdict(record)).encode()), dtype=torch.uint8)
    write_checksummed(path, safetensors_bytes({**tensors, RECORD: encoded}))


class Networks(dict[Stage | SavedNetwork, nn.Module]):
    """One split's finished networks. They are always read from their files, so a resumed run gets the same ones."""

    def __init__(self, study: Study, split: Split) -> None:
        self._study, self._split = study, split

    def __missing__(self, stage: Stage | SavedNetwork) -> nn.Module:
        network = stage.network()
        if isinstance(stage, Stage):
            if not (stored := read_stage(path := stage_file(self._study, stage, self._split))):
                raise StorageError(f"{path} was damaged or removed just now. Run the same command again, to mend it.")
            network.load_state_dict(stored[0])
        self[stage] = to_device(network, self._study.fabric.device)
        return network

    def of(self, arm: Arm) -> list[Network]:
        """Give what the arm's predictor runs: its network in fp32, or none."""
        return [as_function(self[arm.stage])] if arm.stage else []


def finish_stage(study: Study, stage: Stage, split: Split, budget: Budget, progress: Progress) -> None:
    """Train a stage unless an intact result is stored. Another job that wants the same stage waits for it."""
    path, fabric = stage_file(study, stage, split), study.fabric
    checkpoint = stage_file(study, stage, split, "checkpoint")
    with file_lock(stage_file(study, stage, split, "lock"), progress) if fabric.is_global_zero else nullcontext():
        if any_process(fabric, fabric.is_global_zero and read_checksummed(path) is None)[0]:
            if path.exists():
                progress.say(f"{path} is damaged, so that stage is trained again.")
            with error_location(f"Stage '{stage.label}', fold {split.fold}"), handle_oom():
                _train(study, stage, split, budget, progress)
        if fabric.is_global_zero:
            for leftover in (checkpoint, partial_path(checkpoint)):
                leftover.unlink(missing_ok=True)


def _train(study: Study, stage: Stage, split: Split, budget: Budget, progress: Progress) -> None:
    steps, fabric = budget.steps[stage], study.fabric
    trainer = study.begin(stage, split, steps, Networks(study, split))
    checkpoint, began = stage_file(study, stage, split, "checkpoint"), monotonic()
    label = stage.label if stage.once or len(study.splits.all) == 1 else f"{stage.label}, fold {split.fold}"
    began -= _resume(trainer, checkpoint, label, progress)
    worth = budget.step_seconds[stage] * steps / max(steps - len(trainer.losses), 1)

    def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
        parts = trainer.micro_batches
        split_up = [f"To fit the memory, batches of '{stage.label}' were taken in {parts} parts."] * (parts > 1)
        record = Record(trainer.losses, monotonic() - began, [*trainer.spec.notes, *split_up])
        run_on_rank_zero(fabric, lambda: _write_stage(path, tensors, record))

    saved = monotonic()
    with defer_signals() as signals:
        for _ in trainer:
            progress.advance(worth, f"Training: {label}")
            must_stop, is_due = any_process(fabric, bool(signals), monotonic() - saved >= CHECKPOINT_SECONDS)
            if must_stop or is_due:
                save(checkpoint, trainer.state())
                saved = monotonic()
            if must_stop:
                progress.say(f"Saved stage {label} at step {len(trainer.losses):,} of {steps:,}.")
                raise Stopped(signals[0] if signals else signal.SIGTERM)
        save(stage_file(study, stage, split), trainer.spec.result.state_dict())


def _resume(trainer: Trainer, checkpoint: Path, label: str, progress: Progress) -> float:
    """Restore an intact checkpoint, and give the seconds of training that it holds."""
    if stored := read_stage(checkpoint):
        trainer.restore(stored[0])
        progress.say(f"Resuming stage {label} from step {len(trainer.losses):,} of {trainer.steps:,}.")
        return stored[1].seconds
    if checkpoint.exists():
        progress.say(f"{checkpoint} is damaged, so stage {label} starts again from step 0.")
    return 0.0
