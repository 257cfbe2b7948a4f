"""Checks that each of TRL's chat templates has its own training targets read back right.

    python -m benchmarks.template_scores [--declared] [NAME...]

The targets come from the token store, as a model would write them. `--declared` gives each
tokenizer TRL's `response_template`, where it has one, so that transformers' parser reads them.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from benchmarks.chat_templates import Turn, byte_tokenizer, learnt, report
from fournee.training import score
from fournee.training.data.tokens.tokenizer import leave_torch_unloaded
from fournee.training.errors import UserError
from fournee.training.scoring.reader import read_response

ODD = {
    "item": 'l\'épi "doré", (frais)',
    "note": "two\nlines: {a} <b> \\n",
    "zip": "75001",
    "count": 3,
    "price": -1.5,
    "fresh": True,
    "sizes": [1, {"name": "it's big", "sliced": False}],
}


def calls(*arguments: dict[str, Any]) -> Turn:
    functions = [{"name": f"shop.stock_{n}", "arguments": a} for n, a in enumerate(arguments)]
    made = [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"tool_calls": made}


THOUGHT = {"reasoning_content": "Is it 63? No."}
ANSWERS: dict[str, Turn] = {
    "text": {"content": "[rye], 54"},
    "reasoning": {"content": "[rye], 54"} | THOUGHT,
    "inline reasoning": {"content": "<think>\nIs it 63? No.\n</think>\n\n[rye], 54"},
    "a call": calls({"item": "rye"}),
    "no arguments": calls({}),
    "odd arguments": calls(ODD),
    "words and a call": calls({"item": "rye"}) | {"content": "One moment."},
    "reasoning and a call": calls({"item": "rye"}) | THOUGHT,
    "two calls": calls({"item": "rye"}, {"count": 2}),
}


def faults(turn: Turn, tokenizer: Any, prompt: str, target: str) -> Iterator[str]:
    unstopped = tokenizer.decode(tokenizer.encode(target, add_special_tokens=False)[:-1])
    row = {"completion": turn["content"], "tool_calls": turn.get("tool_calls")}
    names = ["tool_call", "exact_match", *([] if row["tool_calls"] else ["final_number"])]
    other = json.loads(json.dumps(row).replace("54", "63").replace("stock_0", "stock_9"))
    for written in (target, unstopped):
        for name in names:
            if score(name, written, row, tokenizer) != 1:
                yield f"{name} fails {written!r}"
        if score(names[-1], written, other, tokenizer) != 0:
            yield f"{names[-1]} takes {written!r} for another answer"
        read = read_response(written, tokenizer, prompt)
        if read.text not in ("[rye], 54", "One moment.", ""):
            yield f"the text of {written!r} is {read.text!r}"
        if ("63" in written) != read.reasoning.startswith(THOUGHT["reasoning_content"]):
            yield f"the reasoning of {written!r} is {read.reasoning!r}"
    if "63" in target and read_response(target.partition("? No")[0], tokenizer, prompt).is_answer:
        yield f"reasoning that never closes is an answer in {target!r}"


def check(template: str, declared: bool = False) -> list[str]:
    """Raises UserError for a template that is refused."""
    turns = {title: {"role": "assistant", "content": ""} | turn for title, turn in ANSWERS.items()}

    def learn() -> tuple[Any, list[list[tuple[str, str]]]]:
        return learnt(template, [[{"role": "user", "content": t}, turns[t]] for t in turns])

    try:
        tokenizer, found = learn()
    except UserError:  # some templates take one call a turn
        del turns["two calls"]
        tokenizer, found = learn()
    if declared:
        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):  # TRL has none for it
            tokenizer.response_template = add_response_schema(
                byte_tokenizer(template)
            ).response_template
    return [
        f"{title}: {fault}"
        for (title, turn), targets in zip(turns.items(), found, strict=True)
        for prompt, target in targets
        for fault in list(faults(turn, tokenizer, prompt, target))[:1]
    ]


def main() -> None:
    declared = "--declared" in sys.argv
    if not declared:
        leave_torch_unloaded()
    names = [name for name in sys.argv[1:] if name != "--declared"]
    report(names, lambda _, template: check(template, declared), f"{len(ANSWERS)} answers")


if __name__ == "__main__":
    main()
