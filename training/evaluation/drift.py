"""How far a model has moved from its base on general prompts.

The base answers each prompt. At each token of that answer, drift is the KL divergence from the
base's prediction to the trained model's. Only one model is in memory at a time, so the base's
predictions are kept as its top-k tokens, and all other tokens count as one.
"""

from dataclasses import dataclass

import torch

from ..data.store import Kind
from ..disk.stored import Record
from ..sampling.sampler import context_length, generate
from .cached_model import CachedModel
from .likelihood import Continuation, predictions
from .results.answers import GeneralAnswer

ANSWER_TOKENS = 48
SHOWN = 3
_TOP_K = 16


class BaseAnswer(Record):
    place: int  # of its prompt
    text: str
    ids: list[int]  # with the stop token, if it came
    likeliest: list[list[int]]  # for each of those ids
    probabilities: list[list[float]]


@dataclass(frozen=True)
class DriftProbe:
    kind: Kind
    prompts: list[str]
    ids: list[list[int]]
    answer_tokens: int = ANSWER_TOKENS

    def ask_base(self, base: CachedModel) -> list[BaseAnswer]:
        question = ["drift", self.ids, self.answer_tokens]
        return base.cached(list[BaseAnswer], question, lambda: self._answers_of(base))

    def measure(self, tuned: CachedModel, answers: list[BaseAnswer]) -> list[GeneralAnswer]:
        """Those that moved most come first, and have the trained model's own answer."""

        def work() -> list[GeneralAnswer]:
            requests = [Continuation(self.ids[a.place] + a.ids, len(a.ids)) for a in answers]
            drifts = {
                place: _divergence(answers[place], logits)
                for place, logits in predictions(tuned.model, requests)
            }
            ranked = sorted(drifts, key=lambda place: -drifts[place])
            shown = [self.ids[answers[place].place] for place in ranked[:SHOWN]]
            written = iter(generate(tuned.model, tuned.tokenizer, shown, self.answer_tokens))
            return [
                GeneralAnswer(
                    prompt=self.prompts[answers[place].place],
                    drift=drifts[place],
                    base=answers[place].text,
                    tuned=next(written).text if rank < SHOWN else None,
                )
                for rank, place in enumerate(ranked)
            ]

        return tuned.cached(list[GeneralAnswer], ["drift", self.ids, answers], work)

    def _answers_of(self, base: CachedModel) -> list[BaseAnswer]:
        limit = context_length(base.model)
        places = [n for n, ids in enumerate(self.ids) if not limit or len(ids) < limit]
        answers = base.answers([self.ids[place] for place in places], self.answer_tokens)
        written = [a.ids + [base.tokenizer.eos_token_id] * a.stopped for a in answers]
        requests = [
            Continuation(self.ids[p] + ids, len(ids))
            for p, ids in zip(places, written, strict=True)
        ]
        found = []
        for n, logits in predictions(base.model, requests):
            probabilities, likeliest = logits.softmax(-1).topk(min(_TOP_K, logits.shape[-1]))
            found.append(
                BaseAnswer(
                    place=places[n],
                    text=answers[n].text,
                    ids=written[n],
                    likeliest=likeliest.tolist(),
                    probabilities=probabilities.tolist(),
                )
            )
        return found


def _divergence(base: BaseAnswer, logits: torch.Tensor) -> float:
    likeliest = torch.tensor(base.likeliest, device=logits.device)
    theirs = torch.tensor(base.probabilities, device=logits.device)
    theirs = torch.cat([theirs, (1 - theirs.sum(-1, keepdim=True)).clamp(min=0)], -1)
    logs = logits.log_softmax(-1)
    rest = logs.scatter(-1, likeliest, -100).logsumexp(-1, keepdim=True)
    ours = torch.cat([logs.gather(-1, likeliest), rest], -1)
    return (torch.xlogy(theirs, theirs) - theirs * ours).sum(-1).mean().clamp(min=0).item()
