"""The objective that `train.objective` names."""

from typing import TypeVar

from ..data.store import LearnFrom
from ..errors import UserError
from ..recipe import Recipe, objective_name
from ..settings.train import LEARNS_FROM, TrainSettings
from ..user_code import load_user_code, source_of, user_code_errors
from .distill import Distill
from .dpo import DPO
from .grpo import GRPO
from .ipo import IPO
from .kto import KTO
from .orpo import ORPO
from .protocol import Objective
from .sft import SFT
from .simpo import SimPO

_T = TypeVar("_T")
_BY_NAME = {kind.name: kind for kind in (DPO, IPO, SimPO, ORPO, KTO, GRPO, Distill)}


def objective_of(recipe: Recipe) -> Objective:
    if misfit := recipe.misfit():
        raise UserError(f"train.{misfit}.")
    if kind := _BY_NAME.get(recipe.objective):
        return kind(recipe)
    if recipe.objective == SFT.name:
        return SFT()
    return instance_of(recipe.objective, Objective, "train.objective")


def learnt_from(
    train: TrainSettings, data_has: LearnFrom, own: Objective | None = None
) -> LearnFrom:
    """How the objective takes data that has answers, pairs or labels. `own` is a program's."""
    name = objective_name(train, "answers" if own else data_has)
    if not own and source_of(name):
        own = instance_of(name, Objective, "train.objective")
    if not own or name in LEARNS_FROM:
        return LEARNS_FROM.get(name, "answers")
    kind = type(own).__name__
    if own.learns_from not in (None, "answers", "pairs", "labels"):
        raise UserError(
            f'{kind}.learns_from is {own.learns_from!r}. Make it "answers", "pairs" or "labels".'
        )
    if own.needs_reference and own.learns_from not in ("pairs", "labels"):
        raise UserError(
            f'{kind}.needs_reference is for learns_from = "pairs" or "labels": set one.'
        )
    if own.learns_from is None and data_has in ("pairs", "labels"):
        raise UserError(
            f"The data has {data_has}, and the objective {kind} does not say which answers it "
            f'learns from. In its class, set learns_from = "{data_has}" to be given all of them, '
            'or learns_from = "answers" for the chosen or good ones alone.'
        )
    return own.learns_from or "answers"


def instance_of(name: str, kind: type[_T], setting: str) -> _T:
    """An instance of the user's class, which takes no arguments."""
    made = load_user_code(name, setting)
    if not (isinstance(made, type) and issubclass(made, kind)):
        raise UserError(f"{setting}: {name} must subclass fournee.training.{kind.__name__}.")
    with user_code_errors(f"{setting}: {name} cannot be made with no arguments"):
        return made()
