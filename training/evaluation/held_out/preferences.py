"""How often the trained model and its base agree with held-out pairs or labels."""

import numpy as np

from ...data.store import TokenStore
from ...engine.preference_accuracy import answer_log_probs, preference_scores
from ...settings.train import TrainSettings
from ..cached_model import CachedModel
from ..results.answers import Agreement


def log_probs(model: CachedModel, held_out: TokenStore, cap: int) -> np.ndarray | None:
    """None unless the held-out data has preferences."""
    if held_out.learn_from not in ("pairs", "labels") or not len(held_out):
        return None

    def work() -> list[list[float]]:
        return answer_log_probs(model.model, held_out, cap).tolist()

    return np.array(model.cached(list[list[float]], ["log probs", held_out.digest, cap], work))


def agreement(
    held_out: TokenStore, train: TrainSettings, ours: np.ndarray, base: np.ndarray, cap: int
) -> Agreement:
    """A reward that is measured from the base gives the base itself a tie on every row."""
    wins, shorter_wins = preference_scores(held_out, train, ours, base, cap)
    rows = {f"{held_out.digest[:12]} {cap} {n}": float(win) for n, win in enumerate(wins)}
    return Agreement(rows=rows, shorter_wins=shorter_wins)
