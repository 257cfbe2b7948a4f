"""An answer parsed into its reasoning, its text and its tool calls."""

import json
from typing import Any

from pydantic import Field

from ..disk.stored import Record


class ToolCall(Record):
    name: str
    arguments: Any
    typed: bool = True
    """False where the template writes 7 and "7" alike, so that the types are a guess."""

    @property
    def function(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}


class Response(Record):
    raw: str
    """All that the model wrote."""
    reasoning: str = ""
    body: str = ""
    """What follows the reasoning, without the template's delimiters. Calls stand as written."""
    text: str = ""
    """The body without its calls."""
    tool_calls: list[ToolCall] = []
    has_broken_call: bool = False
    is_answer: bool = True
    """False when the reasoning never closes."""
    ids: list[int] = Field(default=[], exclude=True)

    @property
    def spelled(self) -> str:
        """The text and the calls in a canonical form, the same under every template."""
        return spell(self.text, [call.function for call in self.tool_calls])

    def as_message(self) -> dict[str, Any]:
        """The turn from which a chat template would write this response."""
        calls = [{"type": "function", "function": call.function} for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


def spell(text: str, functions: list[dict[str, Any]]) -> str:
    calls = (json.dumps(each, ensure_ascii=False, sort_keys=True) for each in functions)
    return "\n".join(filter(None, [text, *calls]))
