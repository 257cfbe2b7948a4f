"""All that the evaluate stage measures of one model."""

from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path

from ..data.store import TokenStore
from ..data.tokens.overlap import copied_prompts
from ..data.tokens.tokenizer import token_bytes
from ..disk.stored import Record
from ..engine.examples import examples_of
from ..engine.validation import held_out_losses, subset
from ..scoring.reader import read_response
from ..settings.evaluation import EvaluateSettings
from .answers import Answers, Findings, Reply, ScoredTask
from .baselines import Encode, FewShot
from .benchmarks import score
from .cached_model import CachedModel
from .harness import harness_scores
from .held_out import Exercise
from .intervals import LossPart
from .metrics import FEW_SHOT, AnswerForm, Measures, Split, bits_per_byte, core_score, perplexity
from .questions import Benchmark

_LOSS_PARTS = 32  # enough for an interval, and few enough for each to fill a device


class _Losses(Record):
    parts: list[LossPart]


@dataclass(frozen=True)
class Evaluation:
    settings: EvaluateSettings
    benchmarks: list[Benchmark]
    exercises: list[Exercise]
    max_new_tokens: int
    chosen_metric: str | None
    answer_form: AnswerForm | None
    few_shot: FewShot | None

    def measure(self, model: CachedModel, held_out: TokenStore) -> Findings:
        """The answers are not scored yet: that needs no device, and may fail."""
        losses, tasks = self._losses(model, held_out), self._benchmarks(model)
        nats, tokens, size = (sum(part[field] for part in losses) for field in range(3))
        scores = {name: task.score for name, task in tasks.items()}
        prompts = [exercise.ids(model.encode) for exercise in self.exercises]
        return Findings(
            measures=Measures(
                loss=nats / tokens if tokens else None,
                perplexity=perplexity(nats / tokens) if tokens else None,
                bits_per_byte=bits_per_byte(nats, int(size)),
                tokens=int(tokens),
                core=core_score(scores),
                scores=scores,
            ),
            samples=len(subset(examples_of(held_out), self.settings.tokens)),
            losses=losses,
            benchmarks={name: task.rows for name, task in tasks.items()},
            replies=self._replies(model, prompts),
        )

    def prompted(self, base: CachedModel) -> list[Reply]:
        """The base's answers with a few training rows in its prompt."""
        return self._replies(base, self.few_shot_prompts(base.encode))

    def few_shot_prompts(self, encode: Encode) -> list[list[int]]:
        shots = self.few_shot
        return [shots.ids(exercise, encode) for exercise in self.exercises] if shots else []

    def pair(
        self, tuned: Findings, base: Findings, prompted: list[Reply], split: Split, rows: Path
    ) -> Answers:
        """`rows` is the folder of the experiment's rows."""
        copied = copied_prompts(rows, [exercise.turns for exercise in self.exercises])
        return Answers(
            split=split if tuned.losses else None,
            rows=[exercise.row for exercise in self.exercises],
            max_new_tokens=self.max_new_tokens,
            chosen_metric=self.chosen_metric,
            base=base,
            tuned=tuned,
            baselines={FEW_SHOT: Findings(replies=prompted)} if prompted else {},
            shots=len(self.few_shot.shots) if self.few_shot else 0,
            near_copies=[exercise.row.key for exercise in compress(self.exercises, copied)],
            answer_form=self.answer_form,
        )

    def _replies(self, model: CachedModel, prompts: list[list[int]]) -> list[Reply]:
        answers = model.answers(prompts, self.max_new_tokens)
        return [
            Reply(**dict(answer), response=read_response(answer.text, model.tokenizer, prompt))
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def _losses(self, model: CachedModel, held_out: TokenStore) -> list[LossPart]:
        cap = self.settings.tokens
        if held_out.learn_from == "prompts":
            return []

        def work() -> _Losses:
            sizes = token_bytes(model.tokenizer)
            parts = held_out_losses(model.model, held_out, cap, sizes, _LOSS_PARTS)
            return _Losses(parts=[LossPart(p.nats, p.tokens, p.bytes) for p in parts])

        return model.cached(_Losses, ["loss", held_out.digest, cap], work).parts

    def _benchmarks(self, model: CachedModel) -> dict[str, ScoredTask]:
        caps = (self.settings.items, self.settings.tokens)

        def work(benchmark: Benchmark) -> ScoredTask:
            return score(model.model, model.tokenizer, benchmark, *caps)

        tasks = {
            task.name: model.cached(ScoredTask, [repr(task), *caps], partial(work, task))
            for task in self.benchmarks
        }
        if self.settings.harness:
            tasks |= harness_scores(model.model, model.tokenizer, self.settings)
        return tasks
