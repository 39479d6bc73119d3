"""Trains each stage once, whatever is killed and however many jobs share the run, and keeps its network."""

import json
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

import torch
from safetensors.torch import load
from torch import Tensor, nn

from locum.errors import StorageError, error_location
from locum.files import file_lock, partial_path, read_checksummed, write_checksummed
from locum.interruption import Stopped, defer_signals
from locum.progress import Progress
from locum.study.planner import Plan
from locum.study.splits import Split
from locum.study.study import Study
from locum.tasks.arms import Stage
from locum.training.hardware import handle_oom, to_device
from locum.training.loop import Trainer
from locum.training.processes import any_process, run_on_rank_zero
from locum.training.weights import safetensors_bytes

CHECKPOINT_SECONDS = 30.0
RECORD = "/record"  # No tensor of a network has such a name.


@dataclass(frozen=True)
class Record:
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


class Networks(dict[Stage, nn.Module]):
    """One split's finished networks. They are always read from their files, so a resumed run gets the very same."""

    def __init__(self, study: Study, split: Split) -> None:
        self._study, self._split = study, split

    def __missing__(self, stage: Stage) -> nn.Module:
        path = stage_file(self._study, stage, self._split)
        if not (stored := read_stage(path)):
            raise StorageError(f"{path} was damaged or removed just now. Run the same command again, to mend it.")
        network = self._study.experiment.network(stage)
        network.load_state_dict(stored[0])
        self[stage] = to_device(network, self._study.fabric.device)
        return network


def finish_stage(study: Study, stage: Stage, split: Split, plan: Plan, progress: Progress) -> None:
    path, fabric = stage_file(study, stage, split), study.fabric
    checkpoint = stage_file(study, stage, split, "checkpoint")
    with file_lock(stage_file(study, stage, split, "lock"), progress) if fabric.is_global_zero else nullcontext():
        if any_process(fabric, fabric.is_global_zero and read_checksummed(path) is None)[0]:
            if path.exists():
                progress.say(f"{path} is damaged, so that stage is trained again.")
            with _in_stage(stage, split):
                _train(study, stage, split, plan, progress)
        if fabric.is_global_zero:
            for leftover in (checkpoint, partial_path(checkpoint)):
                leftover.unlink(missing_ok=True)


@contextmanager
def _in_stage(stage: Stage, split: Split) -> Iterator[None]:
    with error_location(f"Stage '{stage.name}', fold {split.fold}"), handle_oom():
        yield


def _train(study: Study, stage: Stage, split: Split, plan: Plan, progress: Progress) -> None:
    networks, steps, fabric = Networks(study, split), plan.steps[stage], study.fabric
    training = study.begin(stage, split, steps, {need: networks[need] for need in stage.needs})
    checkpoint, began = stage_file(study, stage, split, "checkpoint"), monotonic()
    label = stage.name if stage.once or len(study.splits.all) == 1 else f"{stage.name}, fold {split.fold}"
    began -= _resume(training, checkpoint, label, progress)
    worth = plan.step_seconds[stage] * steps / max(steps - len(training.losses), 1)

    def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
        parted = [f"To fit the memory, batches of '{stage.name}' were taken in {training.parts} parts."]
        record = Record(training.losses, monotonic() - began, [*training.lesson.notes, *parted * (training.parts > 1)])
        run_on_rank_zero(fabric, lambda: _write_stage(path, tensors, record))

    saved = monotonic()
    with defer_signals() as signals:
        for _ in training:
            progress.advance(worth, f"Training {label}")
            must_stop, is_due = any_process(fabric, bool(signals), monotonic() - saved >= CHECKPOINT_SECONDS)
            if must_stop or is_due:
                save(checkpoint, training.state())
                saved = monotonic()
            if must_stop:
                progress.say(f"Saved stage {label} at step {len(training.losses):,} of {steps:,}.")
                raise Stopped(signals[0] if signals else signal.SIGTERM)
        save(stage_file(study, stage, split), training.lesson.result.state_dict())


def _resume(training: Trainer, checkpoint: Path, label: str, progress: Progress) -> float:
    """Gives the seconds that were spent before."""
    if stored := read_stage(checkpoint):
        training.restore(stored[0])
        progress.say(f"Resuming stage {label} from step {len(training.losses):,} of {training.steps:,}.")
        return stored[1].seconds
    if checkpoint.exists():
        progress.say(f"{checkpoint} is damaged, so stage {label} starts again from step 0.")
    return 0.0
