"""The default learning rate: an estimate from the model's size, corrected by short trials.

This decides which trials to run and what follows from them. `loop/lr_trials.py` runs one. Nothing
here reads a clock, so the same settings give the same trials under any load.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..algorithms.base import Algorithm
from ..optim.schedule import lr_factor
from ..recipe import MIN_STEPS, Recipe
from ..records import LrTrial, Method
from ..settings.model import LoraSettings, ModelSettings
from ..settings.train import TrainSettings

MAX_TRIALS = 4
VALIDATED_SHARE = 0.5  # of a trial's training tokens
MAX_SHARE = 0.04  # of a long run's steps; with a second load of the model, under 5% of its bill
_STEPS_PER_TRIAL_STEP = MAX_TRIALS * (1 + VALIDATED_SHARE / 2)  # a forward pass is half a step
_TRIAL_STEPS = range(16, 101)
_SHORT_SEARCH_SECONDS = 180  # a search this brief may exceed MAX_SHARE
_NOMINAL_FLOPS = {"cpu": 3e11, "cuda": 1.5e14}  # a second, at six FLOPs a parameter a token
_MIN_VALIDATION_EXAMPLES, _MIN_VALIDATION_TOKENS = 8, 4096  # either is enough

_SPACING = 3  # between the rates that are tried
_TIE = 0.01  # of the loss
_FIRST_TRIAL = 2  # times the estimate, which is for a long run
_HORIZON_EXPONENT = 0.32  # the best rate falls with this power of the length (arXiv 2409.19913)

# The estimate at this size. It falls with the fourth root of the size, which is within a third of
# Tinker's fit to its sweeps of Llama at 8 and 70 billion parameters.
_REFERENCE_PARAMETERS = 135e6
_FULL_LR, _LORA_LR, _FROM_SCRATCH_LR = 1e-4, 1e-3, 1e-3


def typical_lr_range(train: Recipe, model: ModelSettings, parameters: int) -> tuple[float, float]:
    """The range of peak learning rates in common use. Small models take higher ones."""
    if train.optimizer == "muon":
        return 1e-4, 0.1
    if train.optimizer == "sgd":
        return 1e-4, 1.0
    if is_untrained(model, parameters):
        return 1e-5, 1e-2
    if model.lora:
        return 1e-5, 2e-3
    return 5e-7, 1e-4 if parameters > 1e9 else 1e-3


def is_untrained(model: ModelSettings, parameters: int) -> bool:
    """A model of a few million parameters trains like a random one, even if pretrained."""
    return model.from_scratch or parameters < 1e7


def estimate_lr(recipe: Recipe, model: ModelSettings, parameters: int) -> float:
    """Before any trial. `recipe` has its fixed default, which stands for Muon and SGD."""
    lr = recipe.lr
    if recipe.optimizer not in ("muon", "sgd"):
        lr = _FROM_SCRATCH_LR if model.from_scratch else _FULL_LR
        if lora := model.lora:  # the adapter's update is proportional to alpha and to the lr
            alpha = lora.alpha * (math.sqrt(lora.rank) if lora.rslora else 1)
            lr = _LORA_LR * LoraSettings().alpha / alpha
        lr *= (_REFERENCE_PARAMETERS / parameters) ** 0.25
    return _within(lr, _bounds(recipe, model, parameters))


@dataclass(frozen=True)
class LrSearch:
    """Climbs from the estimate, a factor of three at a time, until the loss rises on both sides."""

    estimate: float
    bounds: tuple[float, float]
    trial_steps: int = 0
    transfer: float = 1.0  # the run's best peak rate over a trial's best rate
    skipped_because: str | None = None
    pinned: float | None = None  # the lr that the run began with

    def explain(self, trials: Sequence[LrTrial]) -> str:
        if self.pinned not in (None, replace(self, pinned=None).best_lr(trials)):
            return "with which the run began"
        if trials:
            return f"from {len(trials)} trials of {trials[0].steps} steps"
        if self.skipped_because:
            return f"estimated from the model's size, as {self.skipped_because}"
        if self.pinned:
            return "estimated from the model's size"
        return (
            f"estimated from the model's size; the dry run corrects it by up to {MAX_TRIALS} "
            f"trials of {self.trial_steps} steps"
        )

    def next_lr(self, trials: Sequence[LrTrial]) -> float | None:
        """The rate of the next trial, or None when the search is over."""
        if self.pinned or self.skipped_because or len(trials) >= MAX_TRIALS:
            return None
        if not trials:
            return _rounded(self.estimate * _FIRST_TRIAL)
        ordered, best = _ranked(trials)
        low, high = (bound / self.transfer for bound in self.bounds)
        if best == 0 and ordered[0].lr > low:
            return _rounded(ordered[0].lr / _SPACING)
        if best == len(ordered) - 1 and ordered[-1].lr < high:
            return _rounded(ordered[-1].lr * _SPACING)
        return None

    def best_lr(self, trials: Sequence[LrTrial]) -> float:
        """For the whole run."""
        if self.pinned or not trials:
            return self.pinned or self.estimate
        ordered, best = _ranked(trials)
        lr = ordered[best].lr
        if 0 < best < len(ordered) - 1 and _loss(ordered[best]) <= _loss(ordered[best + 1]):
            # The vertex of a parabola. Loss rises faster above the best rate than below it, which
            # moves the vertex to the safe side.
            below, middle, above = map(_loss, ordered[best - 1 : best + 2])
            offset = (below - above) / (2 * (below - 2 * middle + above))
            lr *= _SPACING ** (offset if math.isfinite(offset) else -0.5)
        return _within(lr * self.transfer, self.bounds)

    def max_seconds(self, trials: Sequence[LrTrial], step_seconds: float) -> float:
        """Of the trials that may still follow these."""
        left = 1 - len(trials) / MAX_TRIALS if self.next_lr(trials) else 0
        return left * _STEPS_PER_TRIAL_STEP * self.trial_steps * step_seconds


def plan_search(
    recipe: Recipe,
    model: ModelSettings,
    method: Method,
    steps: int,
    mean_size: float,
    held_out: tuple[float, float],
) -> LrSearch:
    """For a run of `steps`. `held_out` counts the validation split's examples and tokens."""
    estimate = estimate_lr(recipe, model, method.parameters)
    bounds = _bounds(recipe, model, method.parameters)
    affordable = int(MAX_SHARE * steps / _STEPS_PER_TRIAL_STEP)
    trial_steps = min(max(affordable, _TRIAL_STEPS[0]), _TRIAL_STEPS[-1])

    placement = method.placement
    flops = _NOMINAL_FLOPS[placement.device.partition(":")[0]] * placement.devices
    tokens = _STEPS_PER_TRIAL_STEP * trial_steps * recipe.batch_size * mean_size
    is_brief = 6 * method.parameters * tokens / flops <= _SHORT_SEARCH_SECONDS
    why = None
    if steps < MIN_STEPS:
        why = f"a run of under {MIN_STEPS} steps is too short for trials"
    elif held_out[0] < _MIN_VALIDATION_EXAMPLES and held_out[1] < _MIN_VALIDATION_TOKENS:
        why = f"trials need {_MIN_VALIDATION_EXAMPLES} validation rows"
    elif trial_steps > affordable and (recipe.hours or recipe.dollars or not is_brief):
        why = "trials would cost more than 5% of this run"
    if why:
        return LrSearch(estimate, bounds, skipped_because=why)
    transfer = (trial_steps / steps) ** _HORIZON_EXPONENT / _mean_lr_factor(recipe, steps)
    return LrSearch(estimate, bounds, trial_steps, transfer)


def explain_fixed_lr(train: TrainSettings, algorithm: Algorithm) -> str:
    """For a run whose lr is not searched."""
    if train.lr is not None:
        return "from train.lr"
    reason = algorithm.fixed_lr_reason
    return f"the default of {algorithm.name}: {reason}" if reason else "the default when it began"


def _mean_lr_factor(recipe: Recipe, steps: int) -> float:
    """A trial holds its rate, so a schedule that decays can peak higher: at most twice as high."""
    start = recipe.start  # an extension's schedule begins there
    sampled = (start + (steps - start) * (part + 0.5) / 100 for part in range(100))
    factors = (lr_factor(recipe, step, steps, []) for step in sampled)
    return max(0.5, fmean(factors))


def _bounds(recipe: Recipe, model: ModelSettings, parameters: int) -> tuple[float, float]:
    low, high = typical_lr_range(recipe, model, parameters)
    return max(low, recipe.final_lr), max(high, recipe.final_lr)


def _ranked(trials: Sequence[LrTrial]) -> tuple[list[LrTrial], int]:
    """The trials by rate, and the index of the best. The lower rate wins a near tie, as it
    moves the model less."""
    ordered, least = sorted(trials, key=lambda trial: trial.lr), min(map(_loss, trials))
    return ordered, [_loss(trial) <= least + _TIE * abs(least) for trial in ordered].index(True)


def _loss(trial: LrTrial) -> float:
    return trial.loss if math.isfinite(trial.loss) else math.inf


def _within(lr: float, bounds: tuple[float, float]) -> float:
    return min(max(_rounded(lr), bounds[0]), bounds[1])


def _rounded(lr: float) -> float:
    return float(f"{lr:.1e}")
