"""Builds the prompt of a new record as training built its own, with no need of the answer."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.row import Row
from ..data.shapes.advice import listed
from ..data.shapes.column_names import INSTRUCTIONS, USUAL_NAMES, candidates, named
from ..data.shapes.fields import (
    as_text,
    fill,
    find_column,
    is_blank,
    placeholders,
    split_path,
    value_at,
)
from ..data.shapes.image_columns import with_image_column
from ..data.shapes.images import ReadImage, column_images, image_column, place_images, with_markers
from ..data.shapes.shape import CLASSIFICATION, Shape
from ..data.shapes.turns import Message
from ..data.sources.records import RowError
from ..data.splits.rows import read_index, read_summary, rows_at
from ..data.store import Kind
from ..data.summary import ShapeSummary
from ..images.markers import MARKER, keys_in
from ..settings.data import ChatFormat, Columns, DataSettings, Source

log = logging.getLogger(__name__)

_SAMPLE_ROWS, _QUESTION_SAMPLE_ROWS = 50, 2_000
_OPTIONAL = ("context", "system", "history", "tools")
# Not `user`, `email` or `ticket`, which may as well hold a name, an address or a number.
_TEXT_NAMES = (
    "prompt question instruction query request problem input text content document body sentence "
    "review message tweet utterance"
)


class Prompt(NamedTuple):
    content: str | list[Message]
    """Text to continue, or a chat that awaits its answer."""
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class PromptFormat:
    """Which columns of one training source made its prompts, and how."""

    kind: Kind
    source: Source
    required: dict[str, str]
    """The column of each part, the main one first. A format string's places are parts too."""
    optional: dict[str, str] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    first_option: int | None = None
    is_pair: bool = False
    is_classification: bool = False
    answer: str | None = None
    """The column of the answer, where there was one."""
    training_columns: tuple[str, ...] = ()
    needs_image: bool = False
    """Whether every row of training had one."""
    instruction: str = ""
    """The prompt of rows that have only an image."""

    def locate(self, names: Sequence[str], given: Columns) -> dict[str, str] | None:
        """For each of training's columns, the one among `names`. None if a required one lacks."""
        found = {}
        parts = self.required | self.optional | {option: option for option in self.options}
        for number, (part, path) in enumerate(parts.items()):
            chosen = getattr(given, part, None) if part in Columns.model_fields else None
            if part == "image":
                chosen = chosen or image_column(names, self.source)
            elif number == 0 and part != "messages":
                chosen = chosen or given.prompt or given.text
            if chosen:
                column = chosen if split_path(names, chosen)[0] else None
            elif _has(names, path):
                column = path
            else:
                column = self._renamed(names, part)
            if column:
                found[path] = column
            elif chosen or part not in self.optional:
                return None
        return found

    def prompt(self, values: dict[str, Any]) -> Prompt:
        """`values` are under training's column names."""
        if self.kind == "text":
            return Prompt(self._beginning(values))
        if self.instruction:
            return Prompt([{"role": "user", "content": self.instruction}])
        columns = {p: path for p, path in (self.required | self.optional).items() if path in values}
        if self.is_pair and "chosen" not in columns:  # a pair's prompt may be a transcript
            columns |= {"chosen": "", "rejected": ""}
            values = values | {"": "-"}
        template = self.source.format
        if isinstance(template, ChatFormat):
            template = template.model_copy(update={"completion": ""})
        source = self.source.model_copy(update={"learn_from": "prompts", "format": template})
        shape = Shape("prompts", "chat", columns, source, (), (), self.options, self.first_option)
        row = shape.row(values, "")
        return Prompt(row.messages if row.answer is None else row.messages[:-1], row.tools)

    def _beginning(self, values: dict[str, Any]) -> str:
        if all(map(is_blank, values.values())):
            raise RowError("an empty prompt")
        if isinstance(self.source.format, str):
            return fill(_before_answer(self.source.format), values)
        return as_text(values[self.required["text"]], "the text")

    def _renamed(self, names: Sequence[str], part: str) -> str | None:
        """The only column with a usual name for this part, unless training had it for another."""
        is_text = part in ("prompt", "text") or (part[0] == "{" and len(self.required) == 1)
        usual = _TEXT_NAMES if is_text else USUAL_NAMES.get(part, "")
        others = () if list(names) == ["text"] else self.training_columns
        found = [name for name in named(names, usual) if not find_column(others, name)]
        return found[0] if len(found) == 1 else None


class PromptBuilder:
    """Gives each record the first of an experiment's formats whose columns it has."""

    def __init__(
        self, formats: list[PromptFormat], given: Columns, takes_images: bool = False
    ) -> None:
        self.formats, self._given, self._takes_images = formats, given, takes_images
        self._named = given  # by the user
        self._match = lru_cache(maxsize=256)(self._first_match)
        self._told: set[tuple[str, str]] = set()

    def is_header(self, names: Sequence[str]) -> bool:
        """A position fits any row, so it proves nothing."""
        named_only = Columns(**{k: v for k, v in self._given if v and not v.isdecimal()})
        words = [name for name in names if not name.isdecimal()]
        return any(one.locate(words, named_only) for one in self.formats)

    def find_images(self, head: Sequence[dict[str, Any]], name: str) -> None:
        """Look for their column among the first records of the file `name`."""
        trained = self.formats[0].source
        if self._takes_images and not any(trained.columns.image in fields for fields in head):
            source = trained.model_copy(update={"columns": self._named})
            source = with_image_column(head, name, source)
            image = image_column([column for fields in head for column in fields], source)
            self._given = self._named.model_copy(update={"image": image})
            self._match.cache_clear()

    def fits(self, fields: dict[str, Any]) -> bool:
        return self._match(tuple(fields)) is not None

    def prompt(self, fields: dict[str, Any], read_image: ReadImage) -> Prompt:
        if not (match := self._match(tuple(fields))):
            raise RowError(f"no column {self.expected}")
        prompt_format, columns = match
        values = {path: value_at(fields, at) for path, at in columns.items()}
        if not self._takes_images:
            return prompt_format.prompt(values)
        turns, tools = prompt_format.prompt(
            {k: with_markers(v, read_image) for k, v in values.items()}
        )
        assert not isinstance(turns, str)
        column = self._given.image or image_column(list(fields), self.formats[0].source)
        keys = list(map(read_image, column_images(fields, column)))
        turns = place_images(turns, keys, has_column=column is not None)
        if prompt_format.needs_image and not keys_in(turns):
            raise RowError("no image (--set data.columns.image=COLUMN names their column)")
        return Prompt(turns, tools)

    @property
    def expected(self) -> str:
        first = self.formats[0]
        given = [column for part, column in self._named if column and part != "image"]
        return listed(given or [*first.required.values(), *first.options])

    def _first_match(self, names: tuple[str, ...]) -> tuple[PromptFormat, dict[str, str]] | None:
        names_text = self._given.prompt or self._given.text
        for one in self.formats:
            if names_text if "messages" in one.required else self._given.messages:
                continue
            if columns := one.locate(names, self._given):
                for path, column in columns.items() - self._told:
                    if path != column and one.training_columns:
                        log.info("The column %r stands in for training's %r.", column, path)
                self._told |= columns.items()
                return one, columns
        return None


def prompt_formats(rows: Path, settings: DataSettings) -> list[PromptFormat]:
    """Those of the training sources in the folder `rows`, and then what any such model takes."""
    summary, index = read_summary(rows), read_index(rows, "train")
    formats = []
    for number, (split, source) in enumerate(settings.sources()):
        if split == "train" and number < len(summary.sources):
            sample = list(rows_at(rows, index[index["source"] == number][:_SAMPLE_ROWS]))
            trained = _trained(summary.kind, source, summary.sources[number].shape, sample)
            needs_image = bool(sample) and all(row.images for row in sample)
            formats.append(replace(trained, needs_image=needs_image))
    plain = Source(source="-", roles=settings.roles)
    if summary.kind == "text":
        return [*formats, PromptFormat("text", plain, {"text": "text"})]
    optional = {"system": "system", "tools": "tools"}
    general = [PromptFormat("chat", plain, {"messages": "messages"}, optional)]
    if any({"messages", "chosen"} & one.required.keys() for one in formats):
        general.append(PromptFormat("chat", plain, {"prompt": "prompt"}, optional))
    if summary.has_images and (question := _only_question(rows, index)):
        general.append(
            PromptFormat("chat", plain, {"image": "image"}, needs_image=True, instruction=question)
        )
    return [*formats, *general]


def _only_question(rows: Path, index: np.ndarray) -> str | None:
    """What was asked of every image, in a sample from all over the rows, so that it can be asked
    of a folder of new ones."""
    sample = rows_at(rows, index[:: 1 + len(index) // _QUESTION_SAMPLE_ROWS])
    chats = (row.messages[:-1] for row in sample if row.images)
    asked = {MARKER.sub("", turns[0]["content"]) if len(turns) == 1 else None for turns in chats}
    return asked.pop() if len(asked) == 1 else None


def _trained(kind: Kind, source: Source, shape: ShapeSummary, sample: list[Row]) -> PromptFormat:
    names = tuple(dict.fromkeys(name for row in sample for name in row.columns))
    if source.format is not None:
        paths = _prompt_places(source.format, kind)
        return PromptFormat(kind, source, {f"{{{p}}}": p for p in paths}, training_columns=names)
    name, used = shape.name, shape.columns
    if kind == "text":
        return PromptFormat(kind, source, {"text": used[0]})

    if name in INSTRUCTIONS:
        return PromptFormat(kind, source, {"image": used[0]}, instruction=INSTRUCTIONS[name])

    def by_name(path: str) -> str:
        """A position means another column once the answer's is gone."""
        return (find_column(names, path) or path) if path.isdecimal() else path

    is_classification = name == CLASSIFICATION
    found = candidates(used, source)
    if name in ("messages", "ShareGPT") or used[0] in found["messages"]:
        required = {"messages": used[0]}
    elif name == "pairs" and used[0] not in found["prompt"]:  # both sides hold the prompt
        required = {"chosen": used[-2], "rejected": used[-1]}
    else:
        required = {"prompt": by_name(used[0])}
    answer = used[1] if is_classification else next(iter(found["completion"]), None)
    optional = {
        part: by_name(found[part][0])
        for part in _OPTIONAL
        if found[part] and found[part][0] not in (used[0], answer)
    }
    if "messages" in required:  # only some of the source's records may have had these
        optional = {"system": "system", "tools": "tools"} | optional
        optional = {p: c for p, c in optional.items() if not find_column(source.ignore_columns, c)}
    context = optional.get("context")
    if context and not any(is_blank(value_at(row.columns, context)) for row in sample):
        required["context"] = optional.pop("context")
    trained = PromptFormat(
        kind,
        source,
        required,
        optional,
        options=() if is_classification else tuple(found["options"]),
        is_pair=name == "pairs",
        is_classification=is_classification,
        answer=answer and by_name(answer),
        training_columns=names,
    )
    return _with_numbering(trained, sample[0]) if trained.options and sample else trained


def _with_numbering(quiz: PromptFormat, row: Row) -> PromptFormat:
    """Options were marked by letters, or by numbers from 0 or 1: a training row shows which."""
    for first in (0, 1):
        numbered = replace(quiz, first_option=first)
        with suppress(RowError):
            if numbered.prompt(row.columns).content[-1] in row.messages:
                return numbered
    return quiz


def _prompt_places(template: str | ChatFormat, kind: Kind) -> list[str]:
    if isinstance(template, ChatFormat):
        return placeholders(f"{template.prompt} {template.system or ''}")
    return placeholders(_before_answer(template) if kind == "text" else template)


def _before_answer(template: str) -> str:
    """Of a document's format string: up to its last place, or through its only one."""
    paths = placeholders(template)
    before, place, _ = template.rpartition(f"{{{paths[-1]}}}")
    # A space belongs to the token that follows it.
    return before.rstrip(" ") if len(paths) > 1 else before + place


def _has(names: Sequence[str], path: str) -> bool:
    """A column without a header is never taken for one that has a name."""
    return path in names if path.isdecimal() else split_path(names, path)[0] is not None
