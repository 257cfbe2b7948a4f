"""One clean row, whatever shape its record had."""

from dataclasses import dataclass, field
from typing import Any

from ..images.markers import keys_in


@dataclass(frozen=True, slots=True)
class Row:
    """A chat, or else a plain document."""

    where: str
    messages: list[dict[str, Any]] = field(default_factory=list)
    text: str = ""
    tools: list[dict[str, Any]] | None = None
    rejected: list[dict[str, Any]] | None = None
    """For a pair, the whole chat with the rejected answer. `messages` has the chosen one."""
    label: bool | None = None
    """Whether the last answer is good, where the source says."""
    columns: dict[str, Any] = field(default_factory=dict)
    """A chat's record, for metrics and rewards, without its lists of turns and its bulky values."""
    is_prompt: bool = False
    """Whether the model samples its own answer. Rewards read its columns, so all are kept."""

    @property
    def content(self) -> dict[str, Any]:
        if not self.messages:
            return {"text": self.text}
        more = {"tools": self.tools or None, "rejected": self.rejected, "label": self.label}
        more |= {"columns": self.columns, "is_prompt": True} if self.is_prompt else {}
        return {"messages": self.messages} | {k: v for k, v in more.items() if v is not None}

    @property
    def characters(self) -> int:
        return len(self.text) + sum(
            len(turn["content"]) + len(turn.get("reasoning_content", "")) for turn in self.messages
        )

    @property
    def images(self) -> list[str]:
        """The keys of its images, whose markers stand in the turns' text."""
        return keys_in(self.messages)

    @property
    def prompt(self) -> str | None:
        """The first thing that the user says."""
        return next((turn["content"] for turn in self.messages if turn["role"] == "user"), None)

    @property
    def answer(self) -> str | None:
        """The text of the answer that the chat ends with, if it ends with one."""
        is_answered = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1]["content"] if is_answered else None
