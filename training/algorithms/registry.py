"""The built-in algorithms, and which one a run's settings and data select."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import UserError, did_you_mean
from ..user_code import instance_of, source_of
from .base import Algorithm, Loss, Objective, Scores
from .distill import Distill, DistillKeys, TeacherKeys
from .grpo import GRPO, GrpoKeys
from .on_policy import OnPolicy, RewardKeys, SamplingKeys, SamplingSettings
from .preference import DPO, IPO, KTO, ORPO, PairObjective, PreferenceKeys, SimPO
from .sft import SFT

if TYPE_CHECKING:
    from ..settings.train import TrainSettings

BUILT_IN: dict[str, type[Algorithm]] = {
    kind.name: kind for kind in (SFT, DPO, IPO, SimPO, ORPO, KTO, GRPO, Distill)
}
DEFAULT = SFT.name


class AlgorithmKeys(DistillKeys, GrpoKeys, SamplingKeys, TeacherKeys, RewardKeys, PreferenceKeys):
    """The keys that algorithms add to `train`. Put a new base first: the keys are listed from the
    last base on, and stored runs are found by their settings in that order."""


def requested_name(train: TrainSettings) -> str | None:
    """None leaves the choice to the data."""
    implied = (n for n, k in BUILT_IN.items() if k.implied_by and getattr(train, k.implied_by))
    return train.objective or next(implied, None)


def name_for(train: TrainSettings, data_has: str) -> str:
    default = (name for name, kind in BUILT_IN.items() if kind.default_for == data_has)
    return requested_name(train) or next(default, DEFAULT)


def algorithm_of(train: TrainSettings, data_has: str = "answers") -> Algorithm:
    """It runs no user code: a user's class is described by its settings alone."""
    if kind := BUILT_IN.get(name_for(train, data_has)):
        return kind.of(train)
    samples = train.rewards or train.sampling != SamplingSettings()
    return (_UnloadedOnPolicy if samples else _UnloadedObjective).of(train)


def load_algorithm(train: TrainSettings, data_has: str, own: Algorithm | None = None) -> Algorithm:
    """The one that trains, checked against its settings. `own` is a program's instance."""
    name = name_for(train, data_has)
    if not own and source_of(name):
        own = instance_of(name, Algorithm, "train.objective", "Objective or OnPolicy")
    algorithm = own.configure(train) if own else algorithm_of(train, data_has)
    if error := settings_error(algorithm):
        raise UserError(f"train.{error}.")
    if own:
        _check_user_class(own, data_has)
    return algorithm


def pair_ranker(recipe: TrainSettings) -> PairObjective:
    """What ranks held-out pairs: the run's own algorithm if it has a reward for them, else DPO."""
    algorithm = algorithm_of(recipe)
    if isinstance(algorithm, PairObjective):
        return algorithm
    return DPO().configure(recipe.model_copy(update={"beta": 1.0}))


def name_error(name: str) -> str | None:
    if name in BUILT_IN or ":" in name:
        return None
    hint = did_you_mean(name.lower(), BUILT_IN)
    return f"objective is {name!r}, not one of {', '.join(BUILT_IN)} or file.py:Class.{hint}"


def settings_error(algorithm: Algorithm) -> str | None:
    """A key that the algorithm would ignore, or its own objection."""
    train = algorithm.train
    for key in (*AlgorithmKeys.model_fields, *["replay"] * bool(train.replay)):
        is_set = getattr(train, key) != type(train).model_fields[key].default
        if is_set and key not in algorithm.train_keys:
            name = algorithm.name if algorithm.name in BUILT_IN else train.objective
            return f"{key} does nothing for {name}: drop it, or change the objective"
    return algorithm.settings_error()


def _check_user_class(own: Algorithm, data_has: str) -> None:
    kind = type(own).__name__
    if isinstance(own, OnPolicy):
        if not own.train.samples_answers:
            raise UserError(
                f"{kind} samples its own answers: set train.rewards or train.sampling.group_size."
            )
    elif own.learns_from not in (None, "answers", "pairs", "labels"):
        raise UserError(
            f'{kind}.learns_from is {own.learns_from!r}. Make it "answers", "pairs" or "labels". '
            "To learn from prompts, subclass OnPolicy."
        )
    elif own.learns_from is None and data_has in ("pairs", "labels"):
        raise UserError(
            f"The data has {data_has}, and the objective {kind} does not say which answers it "
            f'learns from. In its class, set learns_from = "{data_has}" to be given all of them, '
            'or learns_from = "answers" for the chosen or good ones alone.'
        )


class _Unloaded(Algorithm):
    """A user's class, as the settings, the planner and the doctor see it."""

    train_keys = tuple(AlgorithmKeys.model_fields)  # checked once the class is loaded

    def loss(self, scores: Scores) -> Loss:
        raise TypeError("Only what load_algorithm returns can train.")


class _UnloadedObjective(_Unloaded, Objective):
    pass


class _UnloadedOnPolicy(_Unloaded, OnPolicy):
    loss_shows_progress = False
