"""The settings of every study. The command line, the TOML file and `locum.train` all come from these classes."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from locum.cohort.datasets import SPLITS_JSON, find_dataset_json
from locum.cohort.table import normalised_name
from locum.errors import InputError, suggestion
from locum.preprocessing.plan import Modality


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _modalities(value: Any) -> Any:
    pairs = [pair.rpartition("=")[::2] for pair in split_commas(value)] if isinstance(value, str) else None
    if pairs is not None and not all(column for column, _ in pairs):
        raise ValueError("name each column, as in scan=ct,uptake=pet")
    if not isinstance(value := value if pairs is None else dict(pairs), Mapping):
        return value
    kinds = {column.strip(): re.sub(r"\W", "", str(kind).lower()) for column, kind in value.items()}
    return {column: {"mri": "mr", "ultrasound": "us"}.get(kind, kind) for column, kind in kinds.items()}


CommaSeparated = BeforeValidator(split_commas)
Names = Annotated[list[str], CommaSeparated]
Weights = Annotated[str | None, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


def option(default: Any, placeholder: str, description: str, group: str, **limits: Any) -> Any:
    """Declare a setting, with its placeholder, text and group in `--help`. A default of `...` makes it required."""
    return Field(default, title=placeholder, description=description, json_schema_extra={"group": group}, **limits)


def flag(name: object) -> str:
    return "TABLE" if name == "table" else f"--{str(name).replace('_', '-')}"


def _merged(tables: Any, newer: Any) -> Any:
    if not (isinstance(tables, dict) and isinstance(newer, dict)):
        return newer
    return tables | {name: _merged(tables.get(name), value) for name, value in newer.items()}


class StudySettings(BaseModel):
    """The settings of every task. One that is left at None follows the preset or the data."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)

    table: Path = option(..., "TABLE", "The cases: CSV, TSV, XLSX or an nnU-Net data set's folder.", "Data")
    out: Path = option(..., "RUN", "A new folder for the run.", "Study")
    dry_run: bool = option(False, "", "Train nothing. Print the plan, and write it to RUN/study.toml.", "Study")
    inputs: Names = option(..., "COLUMNS", "The columns of the scans that the clinic has.", "Data", min_length=1)
    subgroups: Names = option([], "COLUMNS", "Break the results down by these columns, such as site or age.", "Data")
    separate_patients: bool = option(False, "", "Equal patient ids in different tables are different people.", "Data")
    modality: Annotated[dict[str, Modality] | None, BeforeValidator(_modalities)] = option(
        None, "COLUMN=KIND,...", "What a column's scans are: ct, mr, pet, us, xray or photo.", "Preprocessing"
    )
    keep_surround: bool = option(False, "", "Keep the text around an ultrasound sector.", "Preprocessing")
    minutes: float | None = option(None, "N", "A wall-clock budget for the whole command.", "Study", gt=0)
    steps: int | None = option(None, "N", "Train every stage for this many steps.", "Study", gt=0)
    folds: int = option(5, "K", "Folds of cross-validation; 1 trains on every case and scores none.", "Study", ge=1)
    fold: int | None = option(None, "K", "Train only this fold, from 0, as one job of an array.", "Study", ge=0)
    split_by: str | None = option(None, "COLUMN", "Make a fold of each value in this column, such as a site.", "Study")
    splits: Path | None = option(None, "FILE", "Take the folds from nnU-Net's splits_final.json.", "Study")
    repeats: int = option(1, "R", "How often the cross-validation is repeated.", "Study", ge=1)
    margin: float | None = option(None, "X", "The loss in the main metric that would be acceptable.", "Study", gt=0)
    arms: Names = option([], "NAMES", "Train only these arms; 'all' adds every ablation.", "Study")
    preset: Literal["default", "paper"] = option(
        "default", "default|paper", "Locum's networks and schedule, or the paper's.", "Study"
    )
    seed: int = option(0, "N", "The seed of the folds and the training.", "Study", ge=0)
    device: str = option("auto", "NAME", "The device: auto, cpu, cuda, cuda:N or mps.", "Study")
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "bf16|fp32", "Auto uses bf16 if it is fast.", "Study")
    plan_for: Literal["cpu", "gpu"] | None = option(None, "cpu|gpu", "The device to size the plan for.", "Study")
    cache: Path | None = option(None, "DIR", "Preprocessed scans go here. Default: locum-cache, beside RUN.", "Study")
    weights: Weights = option(None, "NAME|FILE|none", "The initial weights. Only 'none' gives random ones.", "Networks")
    teacher_weights: Weights = option(None, "NAME|FILE|none", "The teacher's initial weights.", "Networks")
    learning_rate: float | None = option(None, "X", "The learning rate of every stage.", "Networks", gt=0)
    plan: dict[str, Any] = {}  # Overrides of the plan's fields, as nested tables. It has no option.

    @model_validator(mode="after")
    def _check_study(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("--minutes and --steps both set the length of training. Give one.")
        given = [
            name for name in ("split_by", "splits", "folds") if getattr(self, name) and name in self.model_fields_set
        ]
        if len(given) > 1:
            raise ValueError(f"{flag(given[0])} and {flag(given[1])} both set the folds. Give one.")
        dataset = find_dataset_json(self.table) if not given and self.folds > 1 else None
        if dataset and dataset.with_name(SPLITS_JSON).is_file():
            self.splits = dataset.with_name(SPLITS_JSON)
        if self.split_by and normalised_name(self.split_by) not in map(normalised_name, self.subgroups):
            self.subgroups = [*self.subgroups, self.split_by]
        if self.folds == 1 and self.repeats > 1:
            raise ValueError("--repeats needs --folds 2 or more.")
        return self

    @property
    def has_own_folds(self) -> bool:
        """Say whether the user's column or file sets the folds, in place of `folds`."""
        return bool(self.split_by or self.splits)

    @classmethod
    def gather(cls, given: Mapping[str, Any], config: Path | None = None) -> Self:
        """Read the settings of a TOML file, and override them with those given. A value of None counts as not given."""
        filed = cls._read(config) if config else {}
        values = filed | {name: value for name, value in given.items() if value is not None}
        if isinstance(filed.get("plan"), dict):
            if values.get("preset") != filed.get("preset", values.get("preset")):
                raise InputError(f"{config} spells out a plan, so --preset would not change it. Run --dry-run again.")
            values["plan"] = _merged(filed["plan"], values["plan"])
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(*(cls.explain(fault) for fault in error.errors())) from None

    @classmethod
    def _read(cls, config: Path) -> dict[str, Any]:
        try:
            written = tomllib.loads(config.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{config} cannot be read as TOML ({error}). Correct it, or its path.") from error
        values = {key.lower().replace("-", "_"): value for key, value in written.items()}
        for name, field in cls.model_fields.items():
            if isinstance(value := values.get(name), str):
                beside = config.parent / value
                if field.annotation in (Path, Path | None) or (name.endswith("weights") and beside.is_file()):
                    values[name] = beside
        for table in values["plan"].values() if isinstance(values.get("plan"), dict) else ():
            if isinstance(table, dict) and (beside := config.parent / str(table.get("weights"))).exists():
                table["weights"] = str(beside)
        return values

    @classmethod
    def explain(cls, fault: Mapping[str, Any]) -> str:
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            return message
        name = fault["loc"][0]
        if fault["type"] == "extra_forbidden":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            return f"There is no setting '{name}'. {suggestion(name, known)}"
        if fault["type"] == "missing" and len(fault["loc"]) == 1:
            return f"{flag(name)} is missing. {cls.model_fields[name].description}"
        return f"{flag(name)} {fault['input']!r}: {message}."


class EncoderSettings(StudySettings):
    """The settings of a task whose default network is built on a timm encoder."""

    encoder: str | None = option(None, "NAME", "The timm encoder, with its own weights unless --weights.", "Networks")
    init: Path | None = option(None, "MODEL", "Start from what 'locum train pretrain' made.", "Networks")

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.init and (self.weights or self.encoder):
            raise ValueError("--init sets the encoder and its initial weights. Leave out --weights and --encoder.")
        return self


class TeacherSettings(StudySettings):
    """The settings of a task with a teacher."""

    teacher_model: Path | None = option(None, "MODEL", "Use this model, of other patients, as the teacher.", "Teacher")

    def refuse_with_teacher_model(self, *names: str) -> None:
        if self.teacher_model and (given := [flag(name) for name in names if getattr(self, name)]):
            raise ValueError(f"--teacher-model is used as it was trained. Leave out {' and '.join(given)}.")
