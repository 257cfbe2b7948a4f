"""Predicts rows a chunk at a time. Each chunk is saved, so a killed run resumes after the last."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

from ..data.store import Kind
from ..disk.stored import Record
from ..errors import UserError
from ..evaluation.cached_model import CachedModel
from ..evaluation.classification.classifier import Classifier
from ..records import Answer
from ..sampling.sampler import context_length, generate
from ..scoring.reader import read_response
from .inputs import InputRow, InputTable

Advance = Callable[[int], None]
_CLASSIFIER_BATCH = 32  # rows between two reports of progress


class RowResult(Record):
    """What is added to a row."""

    prediction: str | None = None
    confidence: float | None = None
    reasoning: str | None = None
    error: str | None = None


@dataclass
class Predictor:
    model: CachedModel
    """Its folder holds the saved chunks, and is named after the model and the inputs."""
    kind: Kind
    load_classifier: Callable[[Any], Classifier | None]
    max_new_tokens: int
    temperature: float
    chunk_rows: int

    def predict(
        self, inputs: InputTable, advance: Advance = lambda count: None
    ) -> Iterator[tuple[InputRow, RowResult]]:
        """Every row in order. The model is loaded only if a chunk has not been saved."""
        rows, start = iter(inputs), 0
        while chunk := list(islice(rows, self.chunk_rows)):
            reported = 0

            def report(count: int) -> None:
                nonlocal reported
                reported += count
                advance(count)

            key = ["predict", start, len(chunk), self.max_new_tokens, self.temperature]
            work = partial(self._predict_chunk, chunk, start, report)
            results = self.model.cached(list[RowResult], key, work)
            advance(len(chunk) - reported)
            for row, result in zip(chunk, results, strict=True):
                yield row, RowResult(error=row.error) if row.error else result
            start += len(chunk)

    @cached_property
    def _classifier(self) -> Classifier | None:
        return self.load_classifier(self.model.model)

    def _predict_chunk(self, rows: list[InputRow], seed: int, advance: Advance) -> list[RowResult]:
        results, prompts = [RowResult()] * len(rows), {}
        for index, row in enumerate(rows):
            if row.prompt:
                try:
                    ids = self.model.encode(row.prompt.content, tools=row.prompt.tools)
                    prompts[index] = self._within_context(ids)
                except UserError as error:
                    results[index] = RowResult(error=str(error.__cause__ or error))
        if prompts:
            answered = self._answer(list(prompts.values()), seed, advance)
            for index, result in zip(prompts, answered, strict=True):
                results[index] = result
        return results

    def _within_context(self, ids: list[int]) -> list[int]:
        room = self._classifier.max_label_tokens if self._classifier else 1
        if (limit := context_length(self.model.model)) and len(ids) + room > limit:
            raise UserError(
                f"a prompt of {len(ids):,} tokens, and the model reads at most {limit - room:,}"
            )
        return ids

    def _answer(self, prompts: list[list[int]], seed: int, advance: Advance) -> Sequence[RowResult]:
        if self._classifier:
            found = []
            for start in range(0, len(prompts), _CLASSIFIER_BATCH):
                found += self._classifier.predict(batch := prompts[start:][:_CLASSIFIER_BATCH])
                advance(len(batch))
            return [RowResult(prediction=label, confidence=p) for label, p in found]
        model, tokenizer = self.model.model, self.model.tokenizer
        how = self.max_new_tokens, self.temperature, seed
        answers = generate(model, tokenizer, prompts, *how, on_batch=advance)
        return list(map(self._read, answers, prompts))

    def _read(self, answer: Answer, prompt: list[int]) -> RowResult:
        if self.kind == "text":  # a document need not end
            return RowResult(prediction=answer.text)
        response, error = read_response(answer.text, self.model.tokenizer, prompt), None
        if not answer.stopped:
            has_room = len(answer.ids) >= self.max_new_tokens
            cause = "raise --max-new-tokens" if has_room else "the model's context is full"
            error = f"the answer is cut off at {len(answer.ids):,} tokens ({cause})"
        elif response.has_broken_call:
            error = "the answer holds a tool call that cannot be parsed"
        text = response.body if response.has_broken_call else response.spelled
        return RowResult(prediction=text, reasoning=response.reasoning or None, error=error)
