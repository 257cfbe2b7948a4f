"""How often a finished model agrees with held-out pairs or labels."""

from typing import Any

import numpy as np
import torch

from ..data.store import TokenStore
from ..display.progress import Progress
from ..distributed.world import World
from ..objectives.choice import objective_of
from ..objectives.dpo import DPO
from ..objectives.preference import Answers, PreferenceObjective, wins
from ..recipe import settle
from ..settings.train import TrainSettings
from .cutting import Limits
from .language import LanguageModelWithLoss
from .path_choice import choose_path
from .precision import Precision
from .preferences import Preferences
from .reference import summed_log_probs
from .validation import subset


def answer_log_probs(model: Any, store: TokenStore, max_tokens: int | None = None) -> np.ndarray:
    """For `preference_scores`. One model is enough at a time."""
    examples = Preferences(store, store.learn_from)
    indices = subset(examples, max_tokens)
    precision, world = Precision.choose("auto", model.device), World(model.device)
    module = LanguageModelWithLoss(model).train(model.training)
    choose_path(module, [examples.get(0).samples], precision)
    limits = Limits(tokens=1024 if model.device.type == "cpu" else 8192)
    with Progress("Held-out preferences", int(examples.sizes[indices].sum()), "tokens") as progress:
        return summed_log_probs(
            module, examples, indices, limits, precision, world, progress.advance
        )


def preference_scores(
    store: TokenStore,
    train: TrainSettings,
    tuned: np.ndarray,
    base: np.ndarray,
    max_tokens: int | None = None,
) -> tuple[np.ndarray, float | None]:
    """Each example's win by the run's own reward, and the accuracy of "the shorter one wins"."""
    examples = Preferences(store, store.learn_from)
    indices = subset(examples, max_tokens)
    if not examples.paired:
        moved, mismatched = torch.from_numpy(tuned - base).T
        lead = moved - mismatched.mean().clamp(min=0)
        return wins(lead * torch.from_numpy(2 * examples.good[indices] - 1)).numpy(), None
    objective = objective_of(settle(train, None, 1.0, "pairs"))
    if not isinstance(objective, PreferenceObjective):
        objective = DPO(settle(TrainSettings(), None, 1.0, "pairs"))
    lengths = store.supervised.reshape(-1, 2)[indices]
    chosen, rejected = objective.reward(Answers(*map(torch.from_numpy, (tuned, base, lengths)))).T
    shorter_by = torch.from_numpy(lengths[:, 1] - lengths[:, 0])
    return wins(chosen - rejected).numpy(), float(wins(shorter_by).mean())
