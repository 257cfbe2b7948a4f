"""The objective that `train.objective` names."""

from typing import TypeVar

from ..errors import UserError
from ..recipe import Recipe
from ..user_code import explaining, load_user_code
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


def instance_of(name: str, kind: type[_T], setting: str) -> _T:
    """An instance of the user's class, which takes no arguments."""
    made = load_user_code(name, setting)
    if not (isinstance(made, type) and issubclass(made, kind)):
        raise UserError(f"{setting}: {name} must subclass fournee.training.{kind.__name__}.")
    with explaining(f"{setting}: {name} cannot be made with no arguments"):
        return made()
