"""Requests on which an engine is compared with training: rows of every kind that the data has."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..data.shapes.turns import UNLEARNT, Message
from ..data.splits.rows import Row, read_index, rows_at
from ..data.templates.reasoning import split_inline
from ..data.templates.special_tokens import any_of, reserved_tokens
from ..errors import UserError
from ..evaluation.generation.cases import Prompt, spell
from ..images.markers import as_parts, keys_in

Tools = list[dict[str, Any]] | None

_ROWS_PER_SPLIT = 1000
_MAX_SETUPS = 48
# The data may hold only single questions, which leave most of a template unused.
_QUESTION = "What's in 12 crème brûlées?\n\n1. Eggs,  2. sugar (40%)"
_CHAT = [
    {"role": "user", "content": "What do 12 rolls cost?"},
    {"role": "assistant", "content": "It's $4.50."},
    {"role": "user", "content": _QUESTION},
]


@dataclass(frozen=True)
class Exchange:
    prompt: Prompt
    tools: Tools
    ids: list[int]
    """The prompt as training writes it."""
    answer: Message | None = None
    """The data's own."""

    @property
    def messages(self) -> list[Message]:
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    @property
    def label(self) -> str:
        return f"{spell(self.messages[-1:])[:40]!r}{' with its tools' if self.tools else ''}"


def sample_exchanges(
    rows: Iterable[Row], tokenizer: Any, encode: Callable[..., list[int]], max_length: int
) -> list[Exchange]:
    """The first chat with each sequence of turns, and with each system prompt and set of tools."""
    found = [Exchange(_QUESTION, None, encode(_QUESTION))]
    seen, setups = set[object](), set[str]()
    reserved = any_of(reserved_tokens(tokenizer))
    for messages, tools, answer in _requests(rows):
        kinds = _kinds(messages, tools, answer)
        setup = json.dumps([tools, [turn for turn in messages if turn["role"] == "system"]])
        if kinds <= seen and (setup in setups or len(setups) >= _MAX_SETUPS):
            continue
        # Training keeps a special token in a row's text as text, which no server does.
        if reserved.search(json.dumps([messages, tools], ensure_ascii=False)):
            continue
        try:
            ids = encode(messages, tools=tools)
        except UserError:  # the tokenize stage has reported this row
            continue
        if len(ids) < max_length:
            if keys_in(messages):  # a template gets parts, and the processor then expands them
                messages = list(map(as_parts, messages))
                how = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
                ids = tokenizer.apply_chat_template(messages, **how)
            found.append(Exchange(messages, tools, ids, answer))
            seen |= kinds
            setups.add(setup)
    return found


def rows_to_sample(folder: Path) -> Iterator[Row]:
    """Held-out rows first. A rare kind may be in the training split alone."""
    for split in ("test", "validation", "train"):
        index = read_index(folder, split)
        yield from rows_at(folder, index[np.argsort(index["content"])[:_ROWS_PER_SPLIT]])


def answers_with(key: str, exchanges: Iterable[Exchange]) -> bool:
    return any(key in exchange.answer for exchange in exchanges if exchange.answer)


def difference(served: Sequence[Any], trained: Sequence[Any]) -> tuple[int, Any, Any]:
    """Where two texts or lists of tokens part, and how each goes on."""
    pairs = enumerate(zip([*served, None], [*trained, None], strict=False))
    at = next(index for index, (one, other) in pairs if one != other)
    length = 40 if isinstance(served, str) else 4
    return at, served[at : at + length], trained[at : at + length]


def text_fault(exchange: Exchange, served: str, trained: str) -> str | None:
    if served == trained:
        return None
    _, theirs, ours = difference(served, trained)
    return f"for {exchange.label} it writes {theirs!r} where training wrote {ours!r}"


def id_faults(
    exchanges: Iterable[Exchange], tokenizer: Any, prompt_ids: Callable[[Exchange], list[int]]
) -> list[str]:
    """The first exchange for which an engine's `prompt_ids` are not training's."""
    for exchange in exchanges:
        if (served := prompt_ids(exchange)) != exchange.ids:
            at, *tokens = difference(served, exchange.ids)
            theirs, ours = map(tokenizer.convert_ids_to_tokens, tokens)
            return [
                f"it turns {exchange.label} into other ids than training did: "
                f"token {at} on is {theirs}, and should be {ours}"
            ]
    return []


def _requests(rows: Iterable[Row]) -> Iterator[tuple[list[Message], Tools, Message | None]]:
    is_chat = False
    for row in rows:
        turns, tools = (
            list(map(_as_a_client_sends, _rounded(row.messages))),
            _rounded(row.tools or None),
        )
        if not turns:
            return
        is_chat = True
        if "tool_calls" in turns[-1]:  # its client will come back with the results
            turns += map(_result_of, turns[-1]["tool_calls"])
        for end, (last, answer) in enumerate(pairwise([*turns, None]), 1):
            is_due = answer is None or answer["role"] == "assistant"
            if is_due and last and last["role"] in ("user", "tool"):
                yield turns[:end], tools, answer
    if is_chat:
        yield _CHAT, None, None


def _as_a_client_sends(turn: Message) -> Message:
    """A server hands back reasoning in a field of its own, and so gets it again."""
    turn = {key: value for key, value in turn.items() if key != UNLEARNT}
    inline, answer = split_inline(turn["content"])
    if turn["role"] != "assistant" or inline is None:
        return turn
    return ({"reasoning_content": inline} if inline.strip() else {}) | turn | {"content": answer}


def _rounded(value: Any) -> Any:
    """llama.cpp writes the numbers of a request to six digits, and 2.0 as 2, under any template."""
    return json.loads(
        json.dumps(value), parse_float=lambda text: _number(float(f"{float(text):.6g}"))
    )


def _number(value: float) -> float:
    return int(value) if value.is_integer() else value


def _result_of(call: dict[str, Any]) -> Message:
    identity = {"tool_call_id": call["id"]} if "id" in call else {}
    return {"role": "tool", "content": '{"status": "ok"}'} | identity


def _kinds(messages: list[Message], tools: Tools, answer: Message | None) -> set[object]:
    """Each pair of neighbouring turns, by all that a template may treat differently."""

    def kind(turn: Message) -> object:
        content, calls = turn["content"], len(turn.get("tool_calls", ()))
        is_padded = content != content.strip()
        return turn["role"], bool(content), is_padded, min(calls, 2), "reasoning_content" in turn

    turns = ["start", *map(kind, messages), ("answer", answer and kind(answer))]
    return {(bool(tools), *pair) for pair in pairwise(turns)}
