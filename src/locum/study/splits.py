"""Decides who is trained on and who is tested in each fold. Stages get their cases from here and nowhere else."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from locum.cohort.folds import assign_folds, folds_by
from locum.cohort.patients import Case, Patients, dicom_id_problems, link_patients
from locum.cohort.split_file import folds_from_file
from locum.errors import InputError
from locum.tasks.contract import Cohorts, Experiment
from locum.tasks.settings import StudySettings
from locum.tasks.stages import Stage


@dataclass(frozen=True)
class Split:
    repeat: int
    fold: int


@dataclass(frozen=True)
class Splits:
    """The folds of every repeat of the cross-validation."""

    cohorts: Cohorts
    patients: Patients
    folds: int  # 1 with a test set.
    tests: bool  # Whether anyone is tested.
    fold_of: list[dict[int, int]]  # For each repeat, the fold of each patient who is scored.
    names: list[str]  # Of the folds, if a column gave them.

    @classmethod
    def of(cls, experiment: Experiment, settings: StudySettings) -> "Splits":
        """Assign the folds. They follow from the data and the seed alone, whichever arms are trained."""
        cohorts, has_test_set = experiment.data.cohorts, experiment.data.has_test_set
        everyone = list(dict.fromkeys(case for cohort in cohorts.values() for case in cohort))
        if problems := list(dicom_id_problems(everyone)):
            raise InputError(*problems)
        patients = link_patients(everyone, ids_span_tables=not settings.separate_patients)
        names = {arm.cohort for arm in experiment.arms if not arm.variant_of}
        scored = {name: cases for name, cases in cohorts.items() if name in names}
        values, placed = list[str](), dict[int, int]()
        folds, main = 1 if has_test_set else settings.folds, cohorts[experiment.main_arm.cohort]
        table = main[0].row.table
        if settings.splits:
            if has_test_set:
                raise InputError(f"This study has a test set in place of folds, so it cannot use {settings.splits}.")
            others = (case for case in everyone if case.row.table == table)
            folds, placed = folds_from_file(settings.splits, main, others, patients)
        elif settings.split_by:
            own = [case for cases in scored.values() for case in cases if case.row.table == table]
            values, placed = folds_by(settings.split_by, own, everyone, patients)
            folds = 1 if has_test_set else len(values)
        if (settings.fold or 0) >= folds:
            raise InputError(f"--fold {settings.fold} is not in this study, whose folds are 0 to {folds - 1}.")
        fold_of = [
            assign_folds(scored.values(), patients, folds, np.random.default_rng([settings.seed, repeat]), placed)
            for repeat in range(settings.repeats)
        ]
        splits = cls(cohorts, patients, folds, folds > 1 or has_test_set, fold_of, values)
        splits._require_enough(scored, settings.has_own_folds)
        return splits

    @property
    def all(self) -> list[Split]:
        return [Split(repeat, fold) for repeat in range(len(self.fold_of)) for fold in range(self.folds)]

    def fold(self, case: Case, repeat: int = 0) -> int | None:
        return self.fold_of[repeat].get(self.patients.of[case])

    def is_tested(self, case: Case, split: Split) -> bool:
        return self.tests and self.fold(case, split.repeat) == split.fold

    def test(self, cohort: str, split: Split) -> list[Case]:
        return [case for case in self.cohorts[cohort] if self.is_tested(case, split)]

    def training(self, stage: Stage, split: Split) -> Cohorts:
        def is_allowed(case: Case) -> bool:
            return self.fold(case) is None if stage.once else not self.is_tested(case, split)

        return {name: list(filter(is_allowed, self.cohorts[name])) for name in stage.cohorts}

    def used(self, stages: Iterable[Stage], folds: int | None = None) -> Cohorts:
        """Give the cases that these stages train on in any fold, or in the first so many folds."""
        used: dict[str, dict[Case, None]] = {}
        for stage in stages:
            for split in self.all[: folds or self.folds]:
                for name, cases in self.training(stage, split).items():
                    used.setdefault(name, {}).update(dict.fromkeys(cases))
        return {name: list(used[name]) for name in self.cohorts if used.get(name)}

    def require_cases(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            if not all(self.training(stage, split)[stage.cohorts[0]] for split in self.all):
                raise InputError(
                    f"No case is left for the stage '{stage.label}': each is too small, or is of a patient who is"
                    " tested (by id or by image). Give other patients' scans or, if equal ids are a coincidence,"
                    " --separate-patients."
                )

    def _require_enough(self, scored: Cohorts, are_given: bool) -> None:
        problems = []
        for title, cohort in scored.items():
            groups = defaultdict(list)
            for case in cohort:  # Every class needs patients in every fold.
                groups[title if case.label is None else case.stratum.name].append(case)
            for name, cases in groups.items():
                people = len({self.patients.of[case] for case in cases})
                reached = min(len({self.fold(case, repeat) for case in cases}) for repeat in range(len(self.fold_of)))
                if (people < self.folds and not are_given) or reached < min(2, self.folds):
                    problems.append(
                        f"{cohort[0].row.table}: '{name}' has {people} patient(s) in {reached} of the {self.folds}"
                        " folds, once cases with the same image count as one patient. Add patients, or use fewer folds."
                    )
        if problems:
            raise InputError(*problems)
