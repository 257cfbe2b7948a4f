"""The defaults that depend on other settings, and the length of a run in steps."""

# Recipe narrows the types of optional settings.
# pyright: reportIncompatibleVariableOverride=false, reportGeneralTypeIssues=false

import math
from dataclasses import replace
from typing import NamedTuple

from .errors import UserError
from .order import SampleOrder
from .settings.model import ModelSettings
from .settings.train import (
    GUIDED,
    LEARNS_FROM,
    LENGTHS,
    MuonSettings,
    TrainSettings,
    ValidationSettings,
)

CHINCHILLA_TOKENS_PER_PARAMETER = 20
_FEWEST_VALIDATION_PROMPTS = 32
_USUAL_FOR = {"simpo": {"beta": 2.5, "gamma": 1.375}, "orpo": {"sft_weight": 1.0}}


class Recipe(TrainSettings):
    """Training settings with nothing left to a default."""

    objective: str
    batch_size: int
    lr: float
    betas: tuple[float, float]

    @property
    def start(self) -> int:
        """The steps that an extension inherits."""
        return self.after.step if self.after else 0


class Span(NamedTuple):
    """A schedule begins after step `start`, warms up for `warmup` steps, and ends at `horizon`."""

    start: int
    warmup: int
    horizon: int


def objective_name(train: TrainSettings, data_has: str) -> str:
    return train.asked_objective or {"pairs": "dpo", "labels": "kto"}.get(data_has, "sft")


def settle(
    train: TrainSettings, model: ModelSettings | None, mean_length: float, data_has: str = "answers"
) -> Recipe:
    """Fill in what the user left open. `model` is None for one that the caller built, and
    `data_has` is the token store's `learn_from`."""
    objective = objective_name(train, data_has)
    new = bool(model and model.from_scratch)
    optimizer = train.optimizer or ("muon" if model and model.depth else "adamw")
    if optimizer != "muon" and train.muon != MuonSettings():
        raise UserError(f"train.muon does nothing for {optimizer}. Set train.optimizer: muon.")
    by_tokens = train.batch_tokens and max(1, round(train.batch_tokens / mean_length))
    batch_size = train.batch_size or by_tokens or (8 if objective == "grpo" else 16)
    if train.growth and train.growth.max_batch_size < batch_size:
        raise UserError(
            f"train.growth.max_batch_size is below the first batch of {batch_size}. Raise it."
        )
    adamw_lr = 1e-3 if new else 2e-4 if model and model.lora else 2e-5
    if objective in (*LEARNS_FROM, *GUIDED) and not (new and objective == "distill"):
        adamw_lr = 1e-5 if model and model.lora else 1e-6
    usual_lr = {"muon": 0.02, "sgd": 0.1 * batch_size / 256}.get(optimizer, adamw_lr)
    lr = usual_lr if train.lr is None else train.lr
    if train.final_lr > lr:
        raise UserError(f"train.final_lr is above the default train.lr of {lr:g}. Set train.lr.")
    settled = {
        "objective": objective,
        "optimizer": optimizer,
        "batch_size": batch_size,
        "batch_tokens": None,
        "lr": lr,
        "betas": train.betas or ((0.8, 0.95) if optimizer == "muon" else (0.9, 0.999)),
        "schedule": train.schedule or ("flat-decay" if optimizer == "muon" else "cosine"),
    }
    if all(getattr(train, key) is None for key in LENGTHS):
        length = {"tokens_per_parameter": CHINCHILLA_TOKENS_PER_PARAMETER} if new else {"passes": 1}
        settled |= {"passes": 1} if train.samples_answers else length
    if train.samples_answers and not train.sampling.group_size:
        usual_group = {"group_size": 8 if objective == "grpo" else 1}
        settled["sampling"] = train.sampling.model_copy(update=usual_group)
    if objective in LEARNS_FROM:
        usual = {"beta": 0.1, "sft_weight": 0.0} | _USUAL_FOR.get(objective, {})
        settled |= {key: value for key, value in usual.items() if getattr(train, key) is None}
    # Not checked again: a caller that has not seen the data takes the objective for sft.
    return Recipe.model_construct(**dict(train) | settled)


def order_of(recipe: Recipe, samples: int) -> SampleOrder:
    limit = max(1, round(recipe.passes * samples)) if recipe.passes else None
    inherited = recipe.start, round(recipe.after.passes * samples) if recipe.after else 0
    order = SampleOrder(samples, recipe.batch_size, recipe.seed, limit, inherited=inherited)
    if not (growth := recipe.growth):
        return order
    count = math.ceil(math.log2(growth.max_batch_size / recipe.batch_size))
    fixed = () if growth.on_plateau else tuple(growth.patience * (n + 1) for n in range(count))
    return replace(order, doublings=fixed, max_batch_size=growth.max_batch_size)


def span_of(recipe: Recipe, total_steps: int) -> Span:
    """An extension begins a new schedule over the added steps, unless the old one has more."""
    start, horizon = recipe.start, recipe.horizon or total_steps
    if not start or (recipe.horizon or 0) > start:
        warmup = recipe.warmup * horizon if recipe.warmup < 1 else recipe.warmup
        return Span(0, round(warmup), horizon)
    if recipe.schedule in ("constant", "plateau"):
        return Span(0, 0, total_steps)
    added = total_steps - start
    warmup = recipe.warmup * added if recipe.warmup < 1 else min(recipe.warmup, added / 10)
    return Span(start, round(warmup), total_steps)


def count_steps(recipe: Recipe, samples: int, tokens: int, parameters: int) -> int:
    """The steps of a run over data with this many `samples` and `tokens` in one pass."""
    if recipe.steps:
        return recipe.steps
    order = order_of(recipe, samples)
    if order.limit:
        return order.steps_for(order.limit)
    wanted = recipe.tokens or (recipe.tokens_per_parameter or 0) * parameters
    if not wanted:
        raise UserError(
            "A length in hours or dollars needs the pipeline's dry run. Give steps, passes or "
            "tokens here, or use `fournee run`."
        )
    return order.steps_for(math.ceil(wanted * samples / tokens))


def validation_tokens(
    validation: ValidationSettings, recipe: Recipe, steps: int, mean_length: float
) -> int:
    """At 4% of the run's tokens, six forward-only validations cost about 8% of training."""
    if validation.tokens:
        return validation.tokens
    batches = 2 if recipe.hours or recipe.dollars else 0.04 * steps
    samples = batches * recipe.batch_size
    if recipe.samples_answers:  # a held-out prompt gets one answer, and a reward is noisy
        samples = max(samples * (recipe.sampling.group_size or 1), _FEWEST_VALIDATION_PROMPTS)
    return int(min(max(samples * mean_length, 1024), 1_000_000))
