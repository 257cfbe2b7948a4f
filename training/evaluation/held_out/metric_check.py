"""A metric must give the data's own answers full marks, and a plainly different answer less."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...data.templates.writer import Writer
from ...errors import UserError
from ...scoring.built_in import BUILT_IN
from ...scoring.metric import Metric, NoScore
from ...scoring.reader import read_response
from ...scoring.response import Response
from .examples import EvalExample

log = logging.getLogger(__name__)

_OWN_METRIC_ROWS = 3  # a user's function may be slow, or cost money
_TOLERATED = 0.05  # of the rows: a few odd or long answers cost every model alike, and only warn
_FULL_MARKS = 1 - 1e-9
_RESULT_ALONE = ("final_number", "multiple_choice")  # these need no worked solution
_NONSENSE = {"role": "assistant", "content": "ꙮ zqxj"}
_FUNCTION = {"name": "zqxj", "arguments": {"zq": "xj"}}
_NEEDLESS_CALL = _NONSENSE | {
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}]
}


class TokenLimit(NamedTuple):
    tokens: int
    setting: str


def check_metric(
    metric: Metric,
    setting: str,
    examples: list[EvalExample],
    tokenizer: Any,
    limit: TokenLimit | None = None,
) -> None:
    """A built-in metric that fails raises UserError. A user's has no known scale, so it warns."""
    probe = _MetricProbe(metric, tokenizer, Writer(tokenizer))
    if metric.name not in BUILT_IN:
        try:
            probe.own_metric(examples[:_OWN_METRIC_ROWS])
        except UserError as error:
            log.warning("%s: %s", setting, error)
        return
    try:
        faults = [fault for example in examples if (fault := probe.fault(example))]
    except UserError as error:
        raise UserError(f"{setting}: {error}") from None

    def report(count: int, problem: str) -> None:
        if count > _TOLERATED * len(examples):
            raise UserError(f"{setting}: {problem}")
        log.warning("%s: %s", setting, problem)

    if faults:
        report(
            len(faults),
            f"{faults[0]} It fails on {len(faults)} of {len(examples)} rows. Fix them, name "
            "another metric, or set data.template: chatml.",
        )
    if not limit:
        return
    needs = {each.row.where: probe.tokens_needed(each, limit.tokens) for each in examples}
    if cut := {where: tokens for where, tokens in needs.items() if tokens}:
        report(
            len(cut),
            f"{limit.setting} is {limit.tokens}, which cuts off {len(cut)} of the data's own "
            f"{len(examples)} answers (such as {next(iter(cut))}), so that {metric.name} cannot "
            f"give them full marks. Set it to {max(cut.values())} or more.",
        )


@dataclass(frozen=True)
class _MetricProbe:
    metric: Metric
    tokenizer: Any
    writer: Writer

    def fault(self, example: EvalExample) -> str | None:
        """Raises UserError if the expected answer cannot be read, as evaluation then would."""
        name, where = self.metric.name, example.row.where
        is_needless = name == "tool_call" and "tool_calls" not in example.answer
        other = self._response(
            replace(example, answer=_NEEDLESS_CALL if is_needless else _NONSENSE)
        )
        if self._score(example, other) >= _FULL_MARKS:
            return f"{where}: {name} gives full marks to the wrong answer {other.raw[:200]!r}."
        own = self._response(example) if example.answer else None
        if own and (marks := self._score(example, own)) < _FULL_MARKS:
            return (
                f"{where}: {name} gives {marks:.2g} to the data's own answer, which the chat "
                f"template writes as {own.raw[:200]!r}."
            )
        return None

    def tokens_needed(self, example: EvalExample, limit: int) -> int | None:
        """With the stop token, if `limit` costs the answer its full marks."""
        may_be_brief = example.is_prompt and self.metric.name in _RESULT_ALONE
        if may_be_brief or not example.answer:
            return None
        length = len(self._response(example).ids)
        if length <= limit or self._score(example, self._response(example, limit)) >= _FULL_MARKS:
            return None
        return length + 1

    def own_metric(self, examples: list[EvalExample]) -> None:
        gaps, marked = [], ""
        for example in examples:
            with suppress(NoScore):  # it may be meant for other rows, or refuse nonsense
                other = self._response(replace(example, answer=_NONSENSE))
                own = self._response(example) if example.answer else other
                marks = self._score(example, own)
                if example.answer and not example.is_prompt:
                    gaps.append(marks - self._score(example, other))
                    marked = own.raw if own.raw.strip() != own.text else marked
        if gaps and max(gaps) <= 0:
            advice = f" It is handed {marked[:200]!r}, of which `answer.text` is the text alone."
            raise UserError(
                f"{self.metric.name} scores the data's own answers no higher than nonsense."
                f"{advice * bool(marked)} Check it."
            )

    def _response(self, example: EvalExample, most: int | None = None) -> Response:
        """As the sampler would return it: decoded from its tokens, and without the stop token."""
        prompt, target = example.target(self.writer)
        ids = self.tokenizer.encode(target, add_special_tokens=False)[:-1][:most]
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return read_response(text, self.tokenizer, prompt, ids)

    def _score(self, example: EvalExample, response: Response) -> float:
        return self.metric.score(response, example.row.fields, example.row.where)
