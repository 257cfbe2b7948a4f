"""A sweep's stored Optuna study. A kill at any moment changes none of its trials."""

import warnings
from itertools import product
from pathlib import Path

import optuna
from optuna.trial import TrialState

from ..tasks.commands.sweep_design import Design, takes_whole_numbers
from ..training.diagnosis.search_space import Dimension
from ..training.diagnosis.sweep_results import SweepTrial

_RANDOM_TRIALS_FIRST = 4  # before the Bayesian search trusts its model
FINISHED_BEFORE_STOPPING = 2  # a median needs this many


class Study:
    def __init__(self, folder: Path, design: Design) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._design = design
        location = str(folder / "study.db").replace("%", "%25").replace("?", "%3F")
        self._storage = optuna.storages.RDBStorage(f"sqlite:///{location}")
        self._study = optuna.create_study(
            storage=self._storage,
            study_name="sweep",
            pruner=optuna.pruners.MedianPruner(FINISHED_BEFORE_STOPPING),
            load_if_exists=True,
        )

    def done(self) -> list[SweepTrial]:
        return [
            SweepTrial.model_validate_json(trial.user_attrs["trial"])
            for trial in self._study.trials
            if trial.state.is_finished()
        ]

    def next(self) -> tuple[optuna.Trial, dict[str, str]]:
        """The trial that a kill cut short, or else a new one, with its values."""
        number = len(self.done())
        self._study.sampler = self._sampler(number)
        if number < len(self._study.trials):
            study_id = self._storage.get_study_id_from_name("sweep")
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
            trial = optuna.Trial(self._study, trial_id)
        else:
            trial = self._study.ask()
        return trial, {one.key: _suggest(trial, one) for one in self._design.space}

    def tell(self, trial: optuna.Trial, result: SweepTrial) -> None:
        trial.set_user_attr("trial", result.model_dump_json())
        if result.state == "finished":
            self._study.tell(trial, result.score)
        else:
            failed = result.state == "failed"
            self._study.tell(trial, state=TrialState.FAIL if failed else TrialState.PRUNED)

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Seeded by the trial's number, so that a resumed sweep draws what an unbroken one does."""
        if self._design.search == "bayes":
            return optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS_FIRST, seed=number)
        if self._design.search == "random":
            return optuna.samplers.RandomSampler(seed=number)
        # Optuna's own grid is shuffled, and wants to drive the loop itself.
        space = self._design.space
        point = list(product(*(dimension.values for dimension in space)))[number]
        fixed = dict(zip((dimension.key for dimension in space), point, strict=True))
        with warnings.catch_warnings(action="ignore"):  # Optuna calls this sampler experimental
            return optuna.samplers.PartialFixedSampler(fixed, optuna.samplers.RandomSampler())


def _suggest(trial: optuna.Trial, dimension: Dimension) -> str:
    key = dimension.key
    if not dimension.is_range:
        return str(trial.suggest_categorical(key, dimension.values))
    low, high = map(float, dimension.values)
    if takes_whole_numbers(dimension):
        return str(trial.suggest_int(key, int(low), int(high), log=dimension.is_logarithmic))
    value = trial.suggest_float(key, low, high, log=dimension.is_logarithmic)
    return f"{value:.3g}" if low <= float(f"{value:.3g}") <= high else repr(value)
