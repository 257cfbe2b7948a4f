"""Preference accuracy of the trained model and its base on held-out pairs or labels."""

from pathlib import Path

import numpy as np

from ...batching.examples import Preferences, subset
from ...data.splits.rows import read_rows, skipped_rows
from ...data.store import TokenStore
from ...settings.train import TrainSettings
from ..cached_model import CachedModel
from ..generation.cases import spell
from ..preference_accuracy import answer_log_probs, preference_scores
from ..results.answers import Agreement, Mistake
from ..results.metrics import PREFERENCE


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


def with_mistakes(found: Agreement, rows: Path, held_out: TokenStore, cap: int) -> Agreement:
    """Adds the rows that the model has wrong. `held_out` was made from the folder `rows`."""
    examples = subset(Preferences(held_out, held_out.learn_from), cap)
    samples = examples * (2 if held_out.learn_from == "pairs" else 1)
    wins = zip(samples, found.rows.values(), strict=True)
    lost = {int(held_out.rows[sample]): win for sample, win in wins if win < 0.5}
    skipped = skipped_rows(held_out.folder.parent)
    kept = (row for row in read_rows(rows, held_out.folder.name) if row.where not in skipped)
    mistakes = []
    for number, row in enumerate(kept):
        if number not in lost:
            continue
        if row.rejected:
            prompt, expected, answer = row.messages[:-1], row.answer, row.rejected[-1]["content"]
        else:
            prompt, expected, answer = (
                row.messages,
                *(("bad", "good") if row.label is False else ("good", "bad")),
            )
        mistakes.append(
            Mistake(
                where=row.where,
                prompt=spell(prompt),
                expected=expected,
                answer=answer,
                metric=PREFERENCE,
                score=lost[number],
            )
        )
    return found.model_copy(update={"mistakes": mistakes})
