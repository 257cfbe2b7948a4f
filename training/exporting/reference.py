"""The model's own loss, on the tokens that its exported files are then scored on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ..data.store import TokenStore
from ..evaluation.generation.results import Generations
from ..evaluation.generation.suite import GenerationSuite
from ..sample import Sample


@dataclass(frozen=True)
class ReferenceLoss:
    samples: list[Sample]
    losses: list[float]
    """One for each target."""

    @classmethod
    @torch.inference_mode()
    def of(
        cls, model: Any, tokenizer: Any, samples: Iterable[Sample], tokens: int
    ) -> "ReferenceLoss":
        chosen, losses = list(_first_tokens(samples, tokenizer, tokens)), []
        for sample in chosen:
            ids, targets = (torch.as_tensor(part, device=model.device) for part in sample)
            logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1][targets[1:]]
            losses += cross_entropy(logits.float(), ids[targets], reduction="none").tolist()
        return cls(chosen, losses)

    @property
    def loss(self) -> float | None:
        return fmean(self.losses) if self.losses else None


def good_answers(stores: Iterable[TokenStore]) -> Iterator[Sample] | None:
    """Those of the first store that has any. A store of prompts alone has none."""
    for store in stores:
        if len(found := np.flatnonzero(store.labels & (store.supervised > 0))):
            return (store.slice(index, 0, store.max_length) for index in found.tolist())
    return None


def own_answers(suite: GenerationSuite, generations: Generations) -> Iterator[Sample]:
    """What the model wrote in its generation tests."""
    for case, outcome in zip(suite.cases, generations.tests, strict=True):
        prompt = suite.prompt_ids(case)
        ids = prompt + suite.tokenizer.encode(outcome.tuned.text, add_special_tokens=False)
        yield Sample(np.array(ids), np.arange(len(ids)) >= len(prompt))


def _first_tokens(samples: Iterable[Sample], tokenizer: Any, room: int) -> Iterator[Sample]:
    """A prompt is never cut, however long. A token that is only part of a character is no target,
    since servers cannot report on one."""
    for sample in samples:
        end = int(sample.mask.argmax()) + room
        ids, mask = sample.ids[:end], sample.mask[:end].copy()
        mask[:1] = False
        mask[mask] = ["\ufffd" not in tokenizer.decode([token]) for token in ids[mask]]
        if mask.any():
            yield Sample(ids, mask)
        if (room := room - len(ids)) <= 0:
            return
