"""Everything that the evaluate stage measures of one model."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

from ..batching.examples import examples_of, subset
from ..data.store import TokenStore
from ..data.tokens.overlap import copied_prompts
from ..data.tokens.tokenizer import token_bytes
from ..disk.stored import Record
from ..scoring.reader import read_response
from ..settings.evaluation import EvaluateSettings
from .benchmarks.harness import harness_scores
from .benchmarks.scoring import score
from .benchmarks.tasks import Benchmark
from .cached_model import CachedModel
from .classification.cached_scores import calibrate, label_logprobs
from .classification.classifier import best_labels
from .held_out.baselines import Encode, FewShot
from .held_out.examples import EvalExample
from .held_out.withheld_images import with_blank_images
from .held_out_loss import held_out_losses
from .results.answers import Answers, ModelResults, Reply, ScoredTask
from .results.classification import ClassifierAnswers
from .results.intervals import LossPart
from .results.metrics import (
    FEW_SHOT,
    AnswerForm,
    Measures,
    Split,
    bits_per_byte,
    core_score,
    perplexity,
)

_LOSS_PARTS = 32  # enough for an interval, and few enough for each to fill a device


class _Losses(Record):
    parts: list[LossPart]


@dataclass(frozen=True)
class Evaluation:
    settings: EvaluateSettings
    benchmarks: list[Benchmark]
    examples: list[EvalExample]
    max_new_tokens: int
    chosen_metric: str | None
    answer_form: AnswerForm | None
    few_shot: FewShot | None
    labels: tuple[str, ...] = ()
    """A classifier's labels. Each model's answer to a row is then the label that it scores highest.
    """

    def measure(self, model: CachedModel, held_out: TokenStore) -> ModelResults:
        """The answers are not scored yet: that needs no device, and may fail."""
        losses, tasks = self._losses(model, held_out), self._benchmarks(model)
        nats, tokens, size = (sum(part[field] for part in losses) for field in range(3))
        scores = {name: task.score for name, task in tasks.items()}
        return ModelResults(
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
            replies=self._best_labels(model) if self.labels else self._generated(model),
        )

    def classifier_answers(
        self, model: CachedModel, validation: list[EvalExample]
    ) -> ClassifierAnswers | None:
        """What only a classifier has: calibrated confidences, and what it writes unaided."""
        if not (self.labels and self.examples):
            return None
        temperature = calibrate(model, self.labels, validation)
        logprobs = label_logprobs(model, self.labels, self.examples)
        return ClassifierAnswers(
            labels=list(self.labels),
            temperature=temperature,
            calibration_rows=len(validation),
            confidences=[one.confidence for one in best_labels(logprobs, self.labels, temperature)],
            unaided=[
                (reply.response.text if reply.response and reply.stopped else reply.text).strip()
                for reply in self._generated(model)
            ],
        )

    def prompted(self, base: CachedModel) -> list[Reply]:
        """The base's answers with a few training rows in its prompt."""
        return self._replies(base, self.few_shot_prompts(base.encode))

    def without_images(self, model: CachedModel) -> list[Reply]:
        """Its answers with every image blank. None if the rows have no image."""
        if not (examples := with_blank_images(self.examples)):
            return []
        blind = replace(self, examples=examples)
        return blind._best_labels(model) if self.labels else blind._generated(model)

    def few_shot_prompts(self, encode: Encode) -> list[list[int]]:
        shots = self.few_shot
        return [shots.ids(example, encode) for example in self.examples] if shots else []

    def pair(
        self,
        tuned: ModelResults,
        base: ModelResults,
        prompted: list[Reply],
        split: Split,
        rows: Path,
    ) -> Answers:
        """`rows` is the folder of the experiment's rows."""
        copied = copied_prompts(rows, [example.turns for example in self.examples])
        return Answers(
            split=split if tuned.losses else None,
            rows=[example.row for example in self.examples],
            max_new_tokens=self.max_new_tokens,
            chosen_metric=self.chosen_metric,
            base=base,
            tuned=tuned,
            baselines={FEW_SHOT: ModelResults(replies=prompted)} if prompted else {},
            shots=len(self.few_shot.shots) if self.few_shot else 0,
            near_copies=[example.row.key for example in compress(self.examples, copied)],
            answer_form=self.answer_form,
        )

    def _best_labels(self, model: CachedModel) -> list[Reply]:
        best = label_logprobs(model, self.labels, self.examples).argmax(1)
        return [Reply(text=self.labels[number], stopped=True) for number in best]

    def _generated(self, model: CachedModel) -> list[Reply]:
        return self._replies(model, [example.ids(model.encode) for example in self.examples])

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
