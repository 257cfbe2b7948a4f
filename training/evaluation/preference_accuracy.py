"""How often a finished model agrees with held-out pairs or labels."""

from typing import Any

import numpy as np
import torch

from ..algorithms.registry import pair_ranker
from ..batching.examples import Preferences, subset
from ..data.store import TokenStore
from ..display.progress import Progress
from ..loop.forward_only import ForwardOnly
from ..recipe import settle
from ..settings.train import TrainSettings


def answer_log_probs(model: Any, store: TokenStore, max_tokens: int | None = None) -> np.ndarray:
    """The input of `preference_scores`, so that only one model is in memory at a time."""
    examples = Preferences(store, store.learn_from)
    indices = subset(examples, max_tokens)
    forward = ForwardOnly.of(model, examples.first_samples())
    with Progress("Held-out preferences", int(examples.sizes[indices].sum()), "tokens") as progress:
        return forward.summed_log_probs(examples, indices, progress.advance)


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
        log_ratios, mismatched = (tuned - base).T
        margins = log_ratios - max(mismatched.mean(), 0)
        return _wins(margins * (2 * examples.good[indices] - 1)), None
    lengths = store.supervised.reshape(-1, 2)[indices]
    ranker = pair_ranker(settle(train, None, 1.0, "pairs"))
    chosen, rejected = ranker.rewards_of(*map(torch.from_numpy, (tuned, base, lengths))).numpy().T
    return _wins(chosen - rejected), float(_wins(lengths[:, 1] - lengths[:, 0]).mean())


def _wins(margins: np.ndarray) -> np.ndarray:
    """A tie counts as a half."""
    return (np.sign(margins) + 1) / 2
