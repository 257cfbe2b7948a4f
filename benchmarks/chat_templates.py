"""Checks what is learnt under each of TRL's chat templates, against an oracle of its own.

    python benchmarks/chat_templates.py [NAME...]

The oracle shares no code with the masker. It knows the chats' made-up words, the token that each
family stops on, and what transformers' `apply_chat_template` gives.
"""

import json
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from itertools import groupby, product
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fournee.training import load_tokens
from fournee.training.data.tokens.tokenizer import leave_torch_unloaded
from fournee.training.errors import UserError

Turn = dict[str, Any]
FOLDER = Path(str(distribution("trl").locate_file("trl/chat_templates")))
EOS = "</s>"
MARKERS = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}\]"
)
# By the start of a template's name, the longest first. The others stop on <|im_end|>.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm": [EOS],
    "gptoss": ["<|return|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "mistral": [EOS],
    "muse": ["<|eot|>"],
    "olmo3": [EOS],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
}
BLOCKS = [("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")]
SCHEMA = {"type": "object", "properties": {"item": {"type": "string", "description": "Which"}}}
TOOLS = [
    {"type": "function", "function": {"name": "stock", "description": "Left", "parameters": SCHEMA}}
]


def user(number: int) -> Turn:
    return {"role": "user", "content": f"Ask{number}x"}


def answer(number: int, reasoning: str = "") -> Turn:
    """`reasoning` says where it stands: in a `field`, or `inline`."""
    turn = {"role": "assistant", "content": f"Say{number}x"}
    if reasoning == "inline":
        turn["content"] = f"<think>\nMuse{number}x\n</think>\n\n{turn['content']}"
    return turn | ({"reasoning_content": f"Muse{number}x"} if reasoning == "field" else {})


def call(number: int, words: bool = False, reasoning: str = "") -> list[Turn]:
    function, identity = (
        {"name": "stock", "arguments": {"item": f"Arg{number}x"}},
        f"call{number:05}",
    )
    turn = answer(number, reasoning)
    turn["content"] = turn["content"] if words else turn["content"].removesuffix(f"Say{number}x")
    turn["tool_calls"] = [{"id": identity, "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": identity, "name": "stock", "content": f"Got{number}x"}
    return [turn, result]


CHATS = {
    "one turn": [user(1), answer(1)],
    "several turns": [user(1), answer(1), user(2), answer(2), user(3), answer(3)],
    "a system prompt": [
        {"role": "system", "content": "Rule0x"},
        *(user(1), answer(1), user(2), answer(2)),
    ],
    "a tool call": [user(1), *call(1), answer(2)],
    "words before a call": [user(1), *call(1, words=True), answer(2)],
    "calls in a row": [user(1), *call(1), *call(2), answer(3), user(4), answer(4)],
    **{
        f"{chat}, {place}": turns
        for place in ("field", "inline")
        for chat, turns in {
            "reasoning": [user(1), answer(1, place)],
            "reasoning in several turns": [user(1), answer(1, place), user(2), answer(2, place)],
            "reasoning before a call": [user(1), *call(1, False, place), answer(2, place)],
        }.items()
    },
}


def templates() -> dict[str, str]:
    files = (file for file in sorted(FOLDER.glob("*.jinja")) if "_training" not in file.name)
    return {file.stem: file.read_text("utf-8") for file in files}


def stops_of(name: str) -> tuple[str, ...]:
    family = max((start for start in STOPS if name.startswith(start)), key=len, default="")
    return tuple(STOPS.get(family, ["<|im_end|>"]))


def byte_tokenizer(template: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend: Any = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=EOS,
        extra_special_tokens=sorted(set(MARKERS.findall(template))),
        chat_template=template,
    )


def learnt(template: str, chats: list[list[Turn]]) -> tuple[Any, list[list[tuple[str, str]]]]:
    """The tokenizer that would be exported, and for each chat every target with its context."""
    tokenizer = byte_tokenizer(template)
    with tempfile.TemporaryDirectory() as folder:
        rows = (json.dumps({"messages": chat, "tools": _tools(chat)}) for chat in chats)
        (source := Path(folder, "chats.jsonl")).write_text("\n".join(rows))
        whole: dict[str, Any] = {"validation_size": 0, "test_size": 0, "max_length": 99_999}
        store = load_tokens(source, tokenizer, cache=folder, **whole).train
        found: list[list[tuple[str, str]]] = [[] for _ in chats]
        for row, (ids, mask) in zip(store.rows, store, strict=True):
            start = 0
            for is_target, run in groupby(mask):
                stop = start + len(list(run))
                if is_target:
                    found[row].append(tuple(map(tokenizer.decode, (ids[:start], ids[start:stop]))))
                start = stop
    return tokenizer, found


def faults(
    name: str, tokenizer: Any, chat: list[Turn], found: list[tuple[str, str]]
) -> Iterator[str]:
    stops = stops_of(name)
    numbers = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
    if len(found) != len(numbers):
        yield f"{len(found)} targets for {len(numbers)} answers"
        return
    for number, (context, target) in zip(numbers, found, strict=True):
        history, turn = chat[:number], chat[number]
        own = _words(turn)
        texts = _renderings(tokenizer, [*history, turn], _tools(chat), prompt=False)
        if (
            "tool_calls" in turn
            and texts
            and not any("Say" in "".join(_words(t[-400:])) for t in texts)
        ):
            own -= {word for word in own if word.startswith("Say") and word not in target}
        if sorted(re.findall(r"[A-Z][a-z]+\dx", target)) != sorted(own):
            yield f"turn {number + 1} should teach {sorted(own)} once, and teaches {target!r}"
        if not target.endswith(stops) or sum(map(target.count, stops)) != 1:
            yield f"turn {number + 1} does not end at its first stop token: {target!r}"
        if not _is_prompt(tokenizer, history, _tools(chat), context):
            yield f"turn {number + 1} has a context that no prompt gives: {context[-200:]!r}"
        if not _has_one_block(context[context.rfind("x") :] + target):
            yield f"turn {number + 1} has a wrong reasoning block: {context[-40:] + target!r}"
        rests = [text[len(context) :] for text in texts if text.startswith(context)]
        rests = [
            rest for rest in rests if _words(rest) >= own and _has_one_block(context[-30:] + rest)
        ]
        if rests and not any(rest.startswith(target) for rest in rests):
            yield f"turn {number + 1} teaches {target!r}, and the template writes {rests[0]!r}"


def _is_prompt(tokenizer: Any, history: list[Turn], tools: Any, context: str) -> bool:
    """Where the template cannot write a call, a result or the tools, only the end can be told."""
    needed = {word for word in _words(history) if word[:3] in ("Ask", "Rul")} | _words(history[-1])
    prompts = _renderings(tokenizer, history, tools, prompt=True)
    calls = {word for word in _words(history) if word.startswith("Arg")}
    whole = [p for p in prompts if _words(p) >= needed | calls and ("Left" in p or not tools)]
    if whole:
        return context in whole
    prompts += _renderings(tokenizer, [user(0)], None, prompt=True)
    endings = tuple(re.split(r"[A-Z][a-z]+\dx", prompt)[-1] for prompt in prompts)
    return context.endswith(endings) and _words(context) >= needed | calls


def _renderings(tokenizer: Any, turns: list[Turn], tools: Any, prompt: bool) -> list[str]:
    """By every way in which a client could spell these turns, with thinking on if they reason."""
    texts = []
    has_own_tags = any(tags[0] in tokenizer.chat_template for tags in BLOCKS[1:])
    switches = [{}, {"enable_thinking": True}, {"thinking": True}]
    for place, as_text, options in product(("given", "field", "inline"), (False, True), switches):
        spelt = [_respelt(turn, place, as_text) for turn in turns]
        if (place != "given" or as_text) and spelt == turns:
            continue
        try:
            texts.append(
                tokenizer.apply_chat_template(
                    spelt, tools=tools, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except Exception:  # the template refuses this spelling
            continue
    return [text for text in texts if not (has_own_tags and "<think>" in text)]


def _respelt(turn: Turn, place: str, as_text: bool) -> Turn:
    turn = json.loads(json.dumps(turn))
    for one in turn.get("tool_calls", []) if as_text else []:
        one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
    inline = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", turn["content"])
    if place == "field" and inline:
        turn["reasoning_content"], turn["content"] = inline.groups()
    if place == "inline" and "reasoning_content" in turn:
        turn["content"] = f"<think>\n{turn.pop('reasoning_content')}\n</think>\n{turn['content']}"
    return turn


def _has_one_block(text: str) -> bool:
    """At most one, and closed. Some templates write only the closing tag of an empty one."""
    opened, closed = (sum(text.count(tags[side]) for tags in BLOCKS) for side in (0, 1))
    return opened <= closed <= 1


def _words(value: object) -> set[str]:
    return set(re.findall(r"[A-Z][a-z]+\dx", str(value)))


def _tools(chat: list[Turn]) -> Any:
    return TOOLS if any("tool_calls" in turn for turn in chat) else None


def check(name: str, template: str) -> list[str]:
    """Raises UserError for a template that is refused."""
    tokenizer, found = learnt(template, list(CHATS.values()))
    return [
        f"{title}: {fault}"
        for (title, chat), targets in zip(CHATS.items(), found, strict=True)
        for fault in faults(name, tokenizer, chat, targets)
    ]


def report(names: list[str], faults_of: Callable[[str, str], list[str]], cases: str) -> None:
    """Print the faults of each named template, or of all, and exit with 1 if there are any."""
    logging.disable(logging.WARNING)
    chosen = {name: text for name, text in templates().items() if name in (names or [name])}
    wrong = refused = 0
    for name, template in chosen.items():
        try:
            found = faults_of(name, template)
        except UserError as error:
            refused += 1
            print(f"{name} is refused: {error}")
            continue
        wrong += bool(found)
        for fault in found:
            print(f"{name}, {fault}")
    print(f"{len(chosen)} templates, {cases} each: {wrong} wrong, {refused} refused")
    sys.exit(wrong > 0)


def main() -> None:
    leave_torch_unloaded()
    report(sys.argv[1:], check, f"{len(CHATS)} chats")


if __name__ == "__main__":
    main()
