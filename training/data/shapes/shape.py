"""A shape says which column holds what, and so makes a row of a record."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...settings.data import ChatFormat, Source
from ..row import Row
from ..sources.records import ClassNumber, RowError
from ..store import Kind
from ..summary import ShapeSummary
from .exchanges import exchange, prompt_of, sides_of_pair
from .fields import as_text, fill, placeholders, split_path, value_at
from .images import ReadImage, column_images, place_images, with_markers
from .labels import as_class, as_label
from .quizzes import options_of, with_options
from .turns import check_turns, is_turn, read_tools, read_turns, text_of

CLASSIFICATION, IMAGE_CLASSIFICATION = "text and label", "image and label"


@dataclass(frozen=True)
class Shape:
    name: str
    kind: Kind
    columns: dict[str, str]
    """The column for each part of a row."""
    source: Source
    names: tuple[str, ...]
    """All the columns that it was recognised among."""
    flags: tuple[str, ...] = ()
    """Columns by which the data set itself marks rows as bad."""
    options: tuple[str, ...] = ()
    """The columns of a quiz's options."""
    first_option: int | None = None
    """The number that the answers give the first option. None where they give letters."""
    classes: frozenset[str] = frozenset()
    """A classifier's labels in the first records, but for their misspellings."""
    image: str | None = None
    """The column of a chat's images."""
    instruction: str = ""
    """The prompt of rows that have only an image."""

    def __str__(self) -> str:
        return str(self.summary)

    @property
    def is_classification(self) -> bool:
        return self.name in (CLASSIFICATION, IMAGE_CLASSIFICATION)

    @property
    def summary(self) -> ShapeSummary:
        return ShapeSummary(name=self.name, columns=(*self.columns.values(), *self.options))

    def left_out(self, names: Iterable[str]) -> list[str]:
        """Those of these columns that are neither learnt nor filtered by."""
        return [name for name in names if name not in self._used]

    @cached_property
    def _used(self) -> set[str | None]:
        filters = (*self.flags, *self.source.keep_if, *(self.source.drop_if or ()))
        paths = (*self.columns.values(), *self.options, *filters, *filter(None, [self.image]))
        return {split_path(self.names, path)[0] for path in paths}

    def fits(self, fields: dict[str, Any]) -> bool:
        needed = map(self.columns.get, ("messages", "prompt", "completion", "text", "chosen"))
        return all(value_at(fields, column) is not None for column in needed if column)

    def row_with_images(self, fields: dict[str, Any], where: str, read: ReadImage) -> Row:
        if self.kind == "text":
            return self.row(fields, where)
        given = column_images(fields, self.image)
        if self.instruction and not given:
            raise RowError("no image")
        marked = {
            name: with_markers(value, read) if name in self._used else value
            for name, value in fields.items()
        }
        row = self.row(marked, where)
        messages = place_images(row.messages, list(map(read, given)), self.image is not None)
        return row if messages == row.messages else replace(row, messages=messages)

    def row(self, fields: dict[str, Any], where: str) -> Row:
        values = {part: value_at(fields, column) for part, column in self.columns.items()}
        values |= {"prompt": self.instruction} if self.instruction else {}
        if self.source.format is not None:
            values |= _formatted(
                self.source.format, fields, "text" if self.kind == "text" else "prompt"
            )
        if self.kind == "text":
            return Row(where, text=as_text(values["text"], "the text"))
        if isinstance(request := values.get("prompt"), dict) and "messages" in request:
            values |= {"messages": request["messages"], "tools": request.get("tools")}  # OpenAI's
        roles, is_prompt = self.source.roles, self.source.learn_from == "prompts"
        label = as_label(values["label"], self.source.label_values) if "label" in values else None
        if isinstance(answer := values.get("completion"), ClassNumber) and self.is_classification:
            values["completion"] = answer.name
        elif isinstance(answer, dict) and self.source.columns.completion and not is_prompt:
            values["completion"] = answer if is_turn(answer) else _as_json(answer)
        if self.classes and "completion" in values:
            values["completion"] = as_class(values["completion"], self.classes)
        if self.options and isinstance(question := values["prompt"], str) and question.strip():
            options = options_of(fields, self.options, self.first_option)
            values["prompt"] = with_options(question, options, values.get("completion"))
        if is_prompt:
            sides = [prompt_of(values, roles, label is not False)]
        elif "chosen" in values:
            sides = sides_of_pair(values, roles)
        elif "messages" in values and "completion" not in values:
            sides = [read_turns(values["messages"], roles)]
        else:
            sides = [exchange(values, roles)]
        system = text_of(values.get("system"), "the system prompt")
        for messages in sides:
            check_turns(messages, needs_answer=not is_prompt)
            if system.strip() and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
        if (reasoning := as_text(values.get("reasoning"), "the reasoning")).strip():
            last = next(turn for turn in reversed(sides[0]) if turn["role"] == "assistant")
            last.setdefault("reasoning_content", reasoning)
        turns = {self.columns.get(part) for part in ("messages", "tools", "history")}
        return Row(
            where,
            sides[0],
            tools=read_tools(values.get("tools")),
            rejected=sides[1] if len(sides) > 1 else None,
            label=None if is_prompt else label,
            columns={name: value for name, value in fields.items() if name not in turns},
            is_prompt=is_prompt,
        )


def _as_json(answer: dict[str, Any]) -> str:
    return json.dumps(answer, ensure_ascii=False, default=str)


def _formatted(format: str | ChatFormat, fields: dict[str, Any], lone: str) -> dict[str, Any]:
    """`lone` is the part that a single format string builds."""
    parts = {lone: format} if isinstance(format, str) else format.model_dump(exclude_none=True)
    for part, template in parts.items():
        paths = placeholders(template)
        if paths and part != "system" and all(value_at(fields, p) in (None, "") for p in paths):
            raise RowError(f"no value for {', '.join(paths)}")
    return {part: fill(template, fields) for part, template in parts.items()}
