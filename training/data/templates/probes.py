"""Made-up turns, whose words can be found again in whatever a template writes."""

from typing import Any

from ..shapes.turns import Message

ASK, ANSWER, AGAIN, LAST, ASIDE, NAME = (f"Zq{word}qz" for word in "abcdef")
USER, USER_AGAIN = ({"role": "user", "content": text} for text in (ASK, AGAIN))
REPLY, LAST_REPLY = ({"role": "assistant", "content": text} for text in (ANSWER, LAST))
SYSTEM = {"role": "system", "content": ASIDE}
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters
RESULT = {"role": "tool", "content": AGAIN, "tool_call_id": _CALL_ID, "name": "f"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": ASIDE, "parameters": _SCHEMA}}
]


def calling(arguments: Any) -> Message:
    function = {"name": NAME, "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def between(text: str, first: str, second: str | None = None) -> str:
    """What follows `first`, up to `second`. Empty if either is missing."""
    after = text.partition(first)[2]
    if second is None:
        return after
    return after.partition(second)[0] if second in after else ""
