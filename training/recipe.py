"""The defaults that depend on other settings, on the algorithm and on the data."""

# Recipe narrows the types of optional settings.
# pyright: reportIncompatibleVariableOverride=false, reportGeneralTypeIssues=false

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .algorithms.base import Algorithm
from .algorithms.registry import algorithm_of, name_for
from .errors import UserError
from .records import Method
from .settings.experiment import Experiment
from .settings.model import ModelSettings
from .settings.section import Section
from .settings.train import MuonSettings, TrainSettings, ValidationSettings

CHINCHILLA_TOKENS_PER_PARAMETER = 20
MIN_STEPS = 100
"""What a fine-tune of the default length gets, as Tinker's cookbook advises."""
DEFAULT_REPLAY = 0.25
_SIZED_DEFAULTS_EDITION = 4  # before it: one epoch, the algorithm's batch size and its fixed lr
_LARGE_DATA = 3200  # examples: one epoch of them is 200 steps of 16
_SMALL_BATCHES = ((32, 2), (200, 4), (800, 8))  # fewer examples than this: the batch size
# A classifier fits its rows long before it stops improving on new ones (docs/benchmarks.md).
_CLASSIFIER_EPOCHS, _EXAMPLES_PER_LABEL = 8, 64
_WORD_DROPOUT = 0.2
_MAX_EPOCHS = 20  # binds only on a handful of rows, or with a large batch that was given
_MIN_VALIDATION_PROMPTS = 32


class Recipe(TrainSettings):
    """Training settings with nothing left to a default."""

    objective: str
    batch_size: int
    lr: float
    betas: tuple[float, float]
    replay: float
    word_dropout: float

    @property
    def start(self) -> int:
        """The steps that an extension inherits."""
        return self.after.step if self.after else 0


class Span(NamedTuple):
    """A schedule begins after step `start`, warms up for `warmup` steps, and ends at `horizon`."""

    start: int
    warmup: int
    horizon: int


def settle(
    train: TrainSettings,
    model: ModelSettings | None,
    mean_length: float,
    data_has: str = "answers",
    algorithm: Algorithm | None = None,
    examples: int | None = None,
    labels: int = 0,
    has_images: bool = False,
) -> Recipe:
    """Fill in what the user left unset. `model` is None for one that the caller built, `data_has`
    is the token store's `learn_from`, and `algorithm` is given where a user's own is loaded. With
    no count of training `examples`, the data is taken to be large. `labels` is the number that a
    classifier has."""
    algorithm = algorithm or algorithm_of(train, data_has)
    defaults = algorithm.defaults(model)
    optimizer = train.optimizer or ("muon" if model and model.depth else "adamw")
    if optimizer != "muon" and train.muon != MuonSettings():
        raise UserError(f"train.muon does nothing for {optimizer}. Set train.optimizer: muon.")
    by_tokens = train.batch_tokens and max(1, round(train.batch_tokens / mean_length))
    if not (_has_sized_defaults(train, model) and model and not model.from_scratch):
        examples = None
    labels = labels if algorithm.is_cross_entropy else 0
    batch_size = train.batch_size or by_tokens or _batch_size(defaults["batch_size"], examples)
    if train.growth and train.growth.max_batch_size < batch_size:
        raise UserError(
            f"train.growth.max_batch_size is below the first batch of {batch_size}. Raise it."
        )
    defaults |= {
        "objective": name_for(train, data_has),
        "optimizer": optimizer,
        "batch_size": batch_size,
        "lr": {"muon": 0.02, "sgd": 0.1 * batch_size / 256}.get(optimizer, defaults["lr"]),
        "betas": (0.8, 0.95) if optimizer == "muon" else (0.9, 0.999),
        "replay": 0.0,
        "word_dropout": _WORD_DROPOUT if examples and labels and not has_images else 0.0,
        "schedule": "flat-decay" if optimizer == "muon" else "cosine",
    }
    if not train.has_length:
        if model and model.from_scratch and not algorithm.samples_answers:
            defaults["tokens_per_parameter"] = CHINCHILLA_TOKENS_PER_PARAMETER
        else:
            defaults["passes"] = _epochs(algorithm, examples, labels, batch_size)
    settled = _filled(train, defaults)
    settled["batch_tokens"] = None
    if searches_lr(train, model, algorithm):
        settled["lr"] = max(settled["lr"], train.final_lr)  # until the model's size is known
    if train.final_lr > (lr := settled["lr"]):
        raise UserError(f"train.final_lr is above the default train.lr of {lr:g}. Set train.lr.")
    # Not validated again: a caller that has not seen the data takes it for plain answers.
    return Recipe.model_construct(**settled).under(train.edition)


def recipe_of(settings: Experiment, method: Method, mean_length: float) -> Recipe:
    """The recipe of a run that has been measured, whose `method` records the defaults it took."""
    train = settings.train
    chosen = {
        "objective": method.objective,
        "lr": method.lr if train.lr is None else train.lr,
        "batch_size": method.batch_size or train.batch_size,
        "replay": train.replay or method.replay,
        "word_dropout": method.word_dropout,
    }
    if not train.has_length:
        chosen["passes"] = method.passes
    return settle(train.model_copy(update=chosen), settings.model, mean_length)


def searches_lr(train: TrainSettings, model: ModelSettings | None, algorithm: Algorithm) -> bool:
    """Whether the pipeline chooses the lr, from the model's size and from trials."""
    return train.lr is None and _has_sized_defaults(train, model) and not algorithm.fixed_lr_reason


def chooses_replay(train: TrainSettings, model: ModelSettings | None, algorithm: Algorithm) -> bool:
    """Whether the pipeline may add replay. A user who gives the lr has a recipe of their own."""
    takes_replay = train.replay is None and "replay" in algorithm.train_keys
    return takes_replay and searches_lr(train, model, algorithm)


def _has_sized_defaults(train: TrainSettings, model: ModelSettings | None) -> bool:
    """`Trainer` has no dry run, and its folders have no edition: it keeps fixed defaults."""
    return model is not None and train.edition >= _SIZED_DEFAULTS_EDITION


def _batch_size(default: int, examples: int | None) -> int:
    """It does not depend on the length, so an extension keeps it."""
    smaller = (size for limit, size in _SMALL_BATCHES if examples and examples < limit)
    return min([default, *smaller])


def _epochs(algorithm: Algorithm, examples: int | None, labels: int, batch_size: int) -> int:
    if not examples:
        return 1
    most, enough = algorithm.useful_epochs, _LARGE_DATA
    if labels:
        most, enough = _CLASSIFIER_EPOCHS, max(enough, _EXAMPLES_PER_LABEL * labels)
    useful = min(most, math.ceil(enough / examples))
    return min(_MAX_EPOCHS, max(useful, math.ceil(MIN_STEPS * batch_size / examples)))


def _filled(section: Section, defaults: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(section)
    for key, default in defaults.items():
        if isinstance(given := values[key], Section):
            values[key] = given.model_copy(update=_filled(given, default))
        elif given is None:
            values[key] = default
    return values


def span_of(recipe: Recipe, total_steps: int) -> Span:
    """An extension begins a new schedule over the added steps, unless the old one has more."""
    start, horizon = recipe.start, recipe.horizon or total_steps
    if not start or (recipe.horizon or 0) > start:
        warmup = recipe.warmup * horizon if recipe.warmup < 1 else recipe.warmup
        return Span(0, math.ceil(warmup) if recipe.warmup_from_zero else round(warmup), horizon)
    if recipe.schedule in ("constant", "plateau"):
        return Span(0, 0, total_steps)
    added = total_steps - start
    warmup = recipe.warmup * added if recipe.warmup < 1 else min(recipe.warmup, added / 10)
    return Span(start, round(warmup), total_steps)


def validation_tokens(
    validation: ValidationSettings, recipe: Recipe, steps: int, mean_length: float
) -> int:
    """At 4% of the run's tokens, six forward-only validations cost about 8% of training."""
    if validation.tokens:
        return validation.tokens
    batches = 2 if recipe.hours or recipe.dollars else 0.04 * steps
    samples = batches * recipe.batch_size
    if recipe.samples_answers:  # a held-out prompt gets one answer, and a reward is noisy
        samples = max(samples * (recipe.sampling.group_size or 1), _MIN_VALIDATION_PROMPTS)
    return int(min(max(samples * mean_length, 1024), 1_000_000))
