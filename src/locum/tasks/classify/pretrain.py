"""`locum train pretrain`: classify's masked auto-encoder, trained once for any number of later studies."""

from typing import Self

from pydantic import PositiveFloat, model_validator

from locum.preprocessing.plan import Plan, Preprocessing, choice
from locum.tasks.classify.config import (
    NETWORK_HELP,
    NETWORKS,
    WIDTH_HELP,
    Architecture,
    ClassifierNetwork,
    Masking,
    Size,
)
from locum.tasks.contract import ModelConfig, Task, lazy
from locum.tasks.settings import EncoderSettings, option
from locum.training.config import ScanAugmentation, Schedule


class PretrainSettings(EncoderSettings):
    folds: int = option(1, "K", "With more than 1, the reconstruction error is cross-validated.", "Study", ge=1)
    size: Size = option(None, "SLICES,ROWS,COLUMNS", "The grid that scans are resampled to.", "Preprocessing")
    network: Architecture | None = option(None, NETWORKS, NETWORK_HELP, "Networks")
    width: int | None = option(None, "N", WIDTH_HELP, "Networks", ge=4)
    depth: int = option(12, "N", "The number of blocks of a ViT.", "Networks", ge=1)

    @model_validator(mode="after")
    def _has_no_teacher(self) -> Self:
        if self.teacher_weights not in (None, "none"):
            raise ValueError("Pre-training has no teacher. Leave out --teacher-weights.")
        return self


class PretrainPlan(Plan):
    preprocessing: Preprocessing
    network: ClassifierNetwork
    augmentation: ScanAugmentation
    pretraining_spacing: PositiveFloat | None = choice(
        None, "spacing in mm of uncropped scans", "Each scan is resampled to the grid, as later studies do.", paper=1.0
    )
    masking: Masking
    schedule: Schedule


class PretrainConfig(ModelConfig):
    preprocessing: Preprocessing
    network: ClassifierNetwork
    masking: Masking
    spacing: PositiveFloat | None  # In mm. With one, the network sees a crop of the grid's shape at that spacing.


PACKAGE = "locum.tasks.classify"
TASK = Task(
    summary="Pre-train on scans with no labels, for later studies to start from with --init.",
    settings=PretrainSettings,
    read_data=lazy(PACKAGE, "autoencoding.read_data"),
    make_plan=lazy(PACKAGE, "autoencoding.make_plan"),
    experiment=lazy(PACKAGE, "autoencoding.experiment"),
    config=PretrainConfig,
    network=lazy(PACKAGE, "autoencoding.build_autoencoder"),
    predictor=lazy(PACKAGE, "autoencoding.PretrainPredictor"),
    scorer=lazy(PACKAGE, "autoencoding.PretrainScorer"),
    ensembles=False,
)
