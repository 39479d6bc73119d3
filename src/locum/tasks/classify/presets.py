"""The two recipes: the paper's, and the one that did best with about a hundred patients."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from locum.images.scan import Kind
from locum.tasks.classify.settings import NetworkName


@dataclass(frozen=True)
class Schedule:
    name: str
    epochs: int
    batch: int
    learning_rate: float
    weight_decay: float = 0.05
    anneal: bool = True


@dataclass(frozen=True)
class GridLimits:
    slices: int
    side: int
    exact: bool = False  # Whether smaller scans are enlarged to this.


@dataclass(frozen=True)
class Preset:
    network: NetworkName
    teacher_network: NetworkName
    projected: int | None
    grids: Mapping[Kind, GridLimits]
    clahe: bool
    augments: bool
    pretrains: bool  # Whether the student and its baseline start from masked pre-training.
    pretraining_spacing: float | None  # In mm, for a separate table. None prepares it like the labelled scans.
    pretrain: Schedule
    teacher: Schedule
    finetune: Schedule
    distil: Schedule
    supervised_epochs: int  # Of the arms that only fine-tune.
    teacher_keeps_up: bool  # Whether a teacher with a small cohort still sees as many scans as fine-tuning does.

    def schedule(self, kind: str) -> Schedule:
        """The baseline's and the control's last stages stand in for distillation, so they share its schedule."""
        supervised = replace(self.finetune, name="supervised", epochs=self.supervised_epochs)
        own = {schedule.name: schedule for schedule in (self.pretrain, self.teacher, self.finetune, supervised)}
        return own.get(kind, self.distil)


PRESETS = {
    "default": Preset(
        network="slices",
        teacher_network="slices",
        projected=None,
        grids={"volume": GridLimits(16, 128), "clip": GridLimits(8, 128), "photograph": GridLimits(1, 224)},
        clahe=False,
        augments=True,
        pretrains=False,
        pretraining_spacing=None,
        pretrain=Schedule("pretrain", epochs=20, batch=8, learning_rate=1e-3),
        teacher=Schedule("teacher", epochs=12, batch=16, learning_rate=2e-3),
        finetune=Schedule("finetune", epochs=60, batch=8, learning_rate=4e-3, weight_decay=0.5),
        distil=Schedule("distil", epochs=25, batch=8, learning_rate=2e-3, weight_decay=0.5),
        supervised_epochs=85,
        teacher_keeps_up=True,
    ),
    "paper": Preset(
        network="vit",
        teacher_network="video",
        projected=512,
        # The paper drops volumes with a side under 65 voxels, which points to 64. Kinetics clips are 16 × 112².
        grids={"volume": GridLimits(64, 64, exact=True), "clip": GridLimits(16, 112), "photograph": GridLimits(1, 224)},
        clahe=True,
        augments=False,  # The paper names none.
        pretrains=True,
        pretraining_spacing=1.0,
        pretrain=Schedule("pretrain", epochs=200, batch=3, learning_rate=1e-3, anneal=False),
        teacher=Schedule("teacher", epochs=30, batch=30, learning_rate=1e-5, weight_decay=0, anneal=False),
        # The paper gives no optimiser for fine-tuning. Its tenth epoch goes on to distillation.
        finetune=Schedule("finetune", epochs=10, batch=7, learning_rate=1e-4, anneal=False),
        distil=Schedule("distil", epochs=10, batch=7, learning_rate=1e-3, anneal=False),
        supervised_epochs=25,
        teacher_keeps_up=False,
    ),
}
