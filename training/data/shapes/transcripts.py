"""Chats that were saved as one text, with a well-known template already applied."""

import re

_ENDS = re.compile(r"(\s|</?s>|<[be]os>|<\|(begin_of_text|end_?of_?text)\|>)*")
_TURNS = [
    re.compile(pattern, re.S)
    for pattern in (
        r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>",
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n(.*?)<\|eot_id\|>",
        r"<start_of_turn>(\w+)\n(.*?)<end_of_turn>",
        r"<\|(system|user|assistant)\|>\n?(.*?)(?:<\|end\|>|</s>|<\|endoftext\|>)",
    )
]
_INSTRUCTION = re.compile(r"\[INST\]\s*(?:<<SYS>>(.*?)<</SYS>>)?(.*?)\[/INST\](.*?)</s>", re.S)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def turns_in(text: str) -> list[dict[str, str]] | None:
    """The turns of a text in ChatML, or as Llama, Mistral, Gemma, Phi or Zephyr write it."""
    for pattern in _TURNS:
        if found := _all_of(pattern, text):
            return [{"role": role, "content": content} for role, content in found]
    turns = [
        {"role": role, "content": content.strip()}
        for exchange in _all_of(_INSTRUCTION, text)
        for role, content in zip(("system", "user", "assistant"), exchange, strict=True)
        if content
    ]
    return turns or None


def spoken_turns(text: str) -> list[dict[str, str]] | None:
    """The turns of a `Human:` and `Assistant:` transcript, without an empty last one."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    turns = [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]
    return turns if turns[-1]["content"].strip() else turns[:-1]


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    """The matches that make up the whole of `text`, or none."""
    found, at = [], 0
    while (gap := _ENDS.match(text, at)) and gap.end() < len(text):
        if not (match := pattern.match(text, gap.end())):
            return []
        found.append(match.groups(""))
        at = match.end()
    return found
